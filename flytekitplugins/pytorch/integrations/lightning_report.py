"""Forwards a Lightning Trainer's steps and logged metrics to the run report."""

import math
from typing import Any

from ..api.log_metrics import log_numeric_metrics
from ..report.recorder import get_recorder


def _get_identity(value: Any) -> int:
    """Lightning repeats a metric until it is logged again, as a new view of the same memory."""
    return value.data_ptr() if hasattr(value, "data_ptr") else id(value)


class ReportHooks:
    """A mixin with the hooks of a Lightning callback."""

    def __init__(self) -> None:
        self._previous_metrics: dict[str, Any] = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # With manual optimization a batch may be any number of steps.
        total_steps = trainer.estimated_stepping_batches if pl_module.automatic_optimization else trainer.max_steps
        get_recorder().begin_loop(trainer.global_step, int(total_steps) if 0 < total_steps < math.inf else None)

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        get_recorder().record_step(trainer.global_step)

    def on_train_end(self, trainer: Any, *_: object) -> None:
        self._forward_metrics(trainer)
        get_recorder().end_loop()

    def _forward_metrics(self, trainer: Any, *_: object, **__: object) -> None:
        """Lightning collects a batch's metrics after its hooks. The public `logged_metrics` would wait for the GPU."""
        logged = trainer._logger_connector._logged_metrics
        if not trainer.sanity_checking:
            new_metrics = {
                name: value
                for name, value in logged.items()
                if _get_identity(self._previous_metrics.get(name)) != _get_identity(value)
            }
            log_numeric_metrics(new_metrics, trainer.global_step)
        self._previous_metrics = dict(logged)

    on_train_batch_start = on_train_epoch_end = on_validation_start = on_exception = teardown = _forward_metrics
