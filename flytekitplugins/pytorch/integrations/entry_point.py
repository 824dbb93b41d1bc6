"""The callback factory that Lightning loads in every program of this Python environment, so it must import quickly."""

import os
from typing import Any

from ..env_vars import IN_RANK


def create_lightning_callbacks() -> list[Any]:
    if IN_RANK not in os.environ:
        return []
    from .lightning import guard_new_trainer

    return guard_new_trainer()
