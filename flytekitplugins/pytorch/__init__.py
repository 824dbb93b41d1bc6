"""Run distributed PyTorch as a Flyte task: locally, in a plain pod or as a Kubeflow PyTorchJob.

Each name is imported on first use, so a program that uses no config type does not import flytekit. The config types for
Flyte 2 are in `flytekitplugins.pytorch.flyte2`.
"""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.log_metrics import log_metrics as log_metrics
    from .api.output_folder import output_folder as output_folder
    from .api.persistent_directory import get_persistent_directory as get_persistent_directory
    from .api.process_group import process_group as process_group
    from .api.run_script import run_script as run_script
    from .api.should_stop import should_stop as should_stop
    from .api.world import get_world as get_world
    from .api.world import rank_zero_only as rank_zero_only
    from .errors import JobFailedError as JobFailedError
    from .flyte.config import CleanPodPolicy as CleanPodPolicy
    from .flyte.config import Elastic as Elastic
    from .flyte.config import Master as Master
    from .flyte.config import PyTorch as PyTorch
    from .flyte.config import RestartPolicy as RestartPolicy
    from .flyte.config import RunPolicy as RunPolicy
    from .flyte.config import Worker as Worker
    from .flyte.task import with_config as with_config
    from .integrations.lightning import lightning_args as lightning_args
    from .integrations.lightning import one_model_per_rank as one_model_per_rank
    from .integrations.resumable import resumable as resumable
    from .world import World as World

_MODULE_BY_NAME = {
    "CleanPodPolicy": ".flyte.config",
    "Elastic": ".flyte.config",
    "JobFailedError": ".errors",
    "Master": ".flyte.config",
    "PyTorch": ".flyte.config",
    "RestartPolicy": ".flyte.config",
    "RunPolicy": ".flyte.config",
    "Worker": ".flyte.config",
    "World": ".world",
    "get_persistent_directory": ".api.persistent_directory",
    "get_world": ".api.world",
    "lightning_args": ".integrations.lightning",
    "log_metrics": ".api.log_metrics",
    "one_model_per_rank": ".integrations.lightning",
    "output_folder": ".api.output_folder",
    "process_group": ".api.process_group",
    "rank_zero_only": ".api.world",
    "resumable": ".integrations.resumable",
    "run_script": ".api.run_script",
    "should_stop": ".api.should_stop",
    "with_config": ".flyte.task",
}

if not TYPE_CHECKING:  # A type checker would accept any name from a module with `__getattr__`.
    _has_flytekit = sys.modules.get("flytekit") or importlib.util.find_spec("flytekit")
    __all__ = [name for name, module in _MODULE_BY_NAME.items() if _has_flytekit or not module.startswith(".flyte.")]

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in __all__:
            raise ImportError(
                f"`{name}` is for flytekit, which is not installed, because it does not start on Python 3.15. Use "
                f"Python 3.14 for Flyte 1. For Flyte 2, import `PyTorch` or `Elastic` from {__name__}.flyte2."
            )
        value = globals()[name] = getattr(importlib.import_module(_MODULE_BY_NAME[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
