"""What Lightning has accumulated in an epoch so far. Its checkpoint omits that, but a scheduler may depend on it."""

import sys
from typing import Any

import torch

from ..checkpoint.tensors import map_leaves


def capture_epoch_metrics(trainer: Any) -> dict[str, Any]:
    return {
        "logged": {
            key: _describe(metric)
            for key, metric in trainer.fit_loop.epoch_loop._results.items()
            if not metric.has_reset
        },
        "is first batch": trainer._logger_connector._first_loop_iter,
        "latest": {
            attribute: {
                name: value
                for name, value in getattr(trainer._logger_connector, attribute).items()
                if torch.is_tensor(value) or type(value) in (int, float)
            }
            for attribute in ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
        },
    }


def restore_latest_metrics(trainer: Any, stored: dict[str, Any]) -> None:
    for attribute, metrics in stored["latest"].items():
        getattr(trainer._logger_connector, attribute).update(_move(metrics, trainer.strategy.root_device))


def restore_epoch_metrics(trainer: Any, stored: dict[str, Any]) -> None:
    results = trainer.fit_loop.epoch_loop._results
    trainer._logger_connector._first_loop_iter = stored["is first batch"]  # In a first batch, `log` resets the metrics.
    library = sys.modules[type(results).__module__]

    class ProvisionalMetadata(library._Metadata):  # type: ignore[name-defined]
        def __ne__(self, other: Any) -> bool:
            """The next `log` compares its arguments with these, and supplies those that could not be stored."""
            self.__dict__ = dict(vars(other))
            self.__class__ = type(other)
            return False

    for key, (fields, sync_fields, state) in stored["logged"].items():
        metadata = ProvisionalMetadata(**fields)
        metadata.sync = library._Sync(trainer.strategy.reduce, **sync_fields)
        results[key] = metric = library._ResultMetric(metadata, is_tensor="value" in state)
        vars(metric).update(_move(state, trainer.strategy.root_device))
        if "value" not in state:
            metric.value = dict(trainer.lightning_module.named_modules()).get(metadata.metric_attribute)
            if metric.value is None:  # The user has named it freely.
                del results[key]


def _describe(metric: Any) -> tuple[dict[str, Any], ...]:
    fields = {name: value for name, value in vars(metric.meta).items() if name != "_sync"}
    return (
        fields | {"reduce_fx": metric.meta.reduce_fx.__name__},
        {"_should": metric.meta.sync.should, "rank_zero_only": metric.meta.sync.rank_zero_only},
        {**metric.metric_state, "_update_count": metric._update_count, "_forward_cache": metric._forward_cache},
    )


def _move(state: Any, device: torch.device) -> Any:
    return map_leaves(state, lambda _, value: value.to(device) if torch.is_tensor(value) else value)
