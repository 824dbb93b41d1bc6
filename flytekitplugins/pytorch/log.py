"""The plugin's logger."""

import logging

log = logging.getLogger("flytekitplugins.pytorch")
