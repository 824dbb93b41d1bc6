"""The flytekit front end: config types, registration, value conversion and result files."""

from . import task as task  # Registers the task plugin for the config types.
