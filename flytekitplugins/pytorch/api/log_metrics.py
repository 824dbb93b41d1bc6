"""`log_metrics`: adds points to the curves of the run report."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, SupportsFloat

from ..report.recorder import get_recorder
from ..validation import make_value_error, parse_int

_MAX_NAME_LENGTH = 100


def log_metrics(metrics: Mapping[str, SupportsFloat], step: int | None = None) -> None:
    """Add a point to each named curve of the run report. It never waits for the GPU, and needs `enable_deck=True`.

    Any rank may call it. If several log the same name, the curve shows their mean, minimum and maximum.

    Args:
        metrics: Numbers, or tensors with one element, by name.
        step: The x coordinate of the points. By default, the step that the training has reached.

    Example:
        log_metrics({"loss": loss, "rate": schedule.get_last_lr()[0]}, step=step)
    """
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise make_value_error("metrics", metrics, 'a dict with string keys, such as {"loss": loss}')
    recorder = get_recorder()
    step = recorder.progress.step if step is None else parse_int("step", step, maximum=2**53)
    for name, raw_value in metrics.items():
        value = _validate_scalar(name, raw_value)
        if not recorder.is_open:
            continue
        if getattr(value, "is_cuda", False):
            recorder.add_gpu_metric(name[:_MAX_NAME_LENGTH], step, value)
        else:
            recorder.add_metric(name[:_MAX_NAME_LENGTH], step, float(value))


def log_numeric_metrics(metrics: Mapping[str, Any], step: int) -> None:
    """Log the values of a framework's `metrics` that are scalars, and skip the others."""
    for name, value in metrics.items():
        with suppress(ValueError):
            log_metrics({name: value}, step)


def _validate_scalar(name: str, value: Any) -> Any:
    """Return a float, or a detached tensor, because converting a tensor would synchronize its device."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
        raise make_value_error(name, value, "a number, or a tensor with one element")
    if value.numel() != 1 or value.is_complex():
        raise ValueError(
            f"`{name}` must be one real number, but has the shape {tuple(value.shape)}. Log its `.mean()`."
        )
    if not all(placement.is_replicate() for placement in getattr(value, "placements", ())):
        raise ValueError(f"`{name}` is only this rank's shard of a DTensor. Log its `.full_tensor()`, in every rank.")
    return value.detach().to_local() if hasattr(value, "placements") else value.detach()
