"""The Flyte 2 front end: `PyTorch` and `Elastic` as the `plugin_config` of a `flyte.TaskEnvironment`.

They are imported on first use, because a pod's first process must fork before it imports `flyte`.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Elastic", "PyTorch"]

if TYPE_CHECKING:
    from .config import Elastic, PyTorch
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(".task", __name__), name)  # That module registers the plugin.
        except ModuleNotFoundError as error:
            if error.name == "flyte":
                error.msg = "Flyte 2's SDK is not installed. Install flytekitplugins-pytorch with the extra [flyte2]."
            raise
