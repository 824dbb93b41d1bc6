"""`Checkpoints`, `FolderCheckpoints` and `load_weights`. Importing this package imports torch."""

from .checkpoints import Checkpoints
from .folder_checkpoints import FolderCheckpoints
from .warm_start import load_weights

__all__ = ["Checkpoints", "FolderCheckpoints", "load_weights"]
