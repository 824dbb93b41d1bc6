"""The callbacks and hooks of a Lightning Trainer whose effects `HookState` restores."""

import sys
from contextlib import ExitStack
from typing import Any

import torch

from ..loaders import inspection
from .attributes import Owners, name_callbacks
from .hook_state import TRAINING_START
from .overrides import override_attributes

# Their attributes are readings of a clock, or describe files and the terminal.
_UNTRACKED_CALLBACKS = {"Checkpoint", "ProgressBar", "Timer", "ThroughputMonitor"}
_IGNORED_MODULE_ATTRIBUTES = ("_trainer", "_metric_attributes", "_current_fx_name", "_device", "_dtype")
_TRACKED_TRAINER_ATTRIBUTES = {
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "log_every_n_steps",
    "reload_dataloaders_every_n_epochs",
    "should_stop",
    "val_check_interval",
}


def get_lightning_module(trainer: Any, name: str = "") -> Any:
    """Lightning is distributed as two packages. Return the trainer's, or its submodule `name`."""
    module_name = next(
        base.__module__
        for base in type(trainer).__mro__
        if base.__module__.endswith("trainer.trainer") and "lightning" in base.__module__
    )
    return sys.modules[module_name.removesuffix(".trainer.trainer") + (f".{name}" if name else "")]


def _list_tracked_callbacks(trainer: Any) -> list[Any]:
    return [
        callback
        for callback in trainer.callbacks
        if not type(callback).__module__.startswith("flytekitplugins.pytorch.")
        and _UNTRACKED_CALLBACKS.isdisjoint(base.__name__ for base in type(callback).__mro__)
    ]


def list_owners(trainer: Any) -> Owners:
    callbacks = name_callbacks(_list_tracked_callbacks(trainer))
    others = {"trainer": trainer, "datamodule": trainer.datamodule} | callbacks
    loaders = getattr(trainer.fit_loop._combined_loader, "flattened", ())
    ignored_names = {
        "trainer": vars(trainer).keys() - _TRACKED_TRAINER_ATTRIBUTES,
        "model": _IGNORED_MODULE_ATTRIBUTES,
        "datamodule": ("trainer",),
    }
    datasets = [dataset for loader in loaders for dataset in inspection.list_parts(loader, ("dataset",))[1:]]
    return Owners(trainer.lightning_module, others, datasets, ignored_names)


def capture_context(trainer: Any) -> dict[str, Any]:
    """Return what a hook may read from the trainer."""
    metrics = trainer._logger_connector._callback_metrics
    return {
        "step": trainer.global_step,
        "metrics": {name: value.clone() for name, value in metrics.items() if torch.is_tensor(value)},
    }


def call_start_hooks(trainer: Any, epoch: int, context: dict[str, Any]) -> None:
    """Call the hooks at the start of `epoch` as if the training were there. No logger records anything."""
    call, loop = get_lightning_module(trainer, "trainer.call"), trainer.fit_loop.epoch_loop
    name = "on_train_start" if epoch == TRAINING_START else "on_train_epoch_start"
    metrics = {name: value.to(trainer.strategy.root_device) for name, value in context["metrics"].items()}
    step_counters = (
        loop.automatic_optimization.optim_progress.optimizer.step,
        loop.manual_optimization.optim_step_progress,
    )
    overrides: list[tuple[Any, dict[str, Any]]] = [
        (trainer, {"callbacks": _list_tracked_callbacks(trainer)}),
        (trainer.fit_loop.epoch_progress.current, {"processed": max(epoch, 0), "completed": max(epoch, 0)}),
        (trainer._logger_connector, {"_callback_metrics": metrics}),
        (loop, {"_results": type(loop._results)(training=True)}),
        *((counter.total, {"completed": context["step"]}) for counter in step_counters),
        *((logger, {"log_metrics": lambda *_, **__: None}) for logger in trainer.loggers),
    ]
    with ExitStack() as stack:
        for target, values in overrides:
            stack.enter_context(override_attributes(target, **values))
        call._call_callback_hooks(trainer, name)
        call._call_lightning_module_hook(trainer, name)
