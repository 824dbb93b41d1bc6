"""Counts a rank's steps, and times how long it takes to reach DDP's forward pass, with torch's global hooks."""

import time
import weakref
from collections import deque
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..rank_context import get_rank_context
from .recorder import get_recorder

_MIN_TIMED_STEPS, _MAX_TIMED_STEPS = 10, 200


def install_step_hooks(hooks: ExitStack) -> None:
    hooks.enter_context(register_optimizer_step_post_hook(_after_step))
    hooks.enter_context(register_module_module_registration_hook(_on_submodule))


def _on_submodule(parent: torch.nn.Module, name: str, _: Any) -> None:
    # A global forward hook would slow every module down.
    if name == "module" and isinstance(parent, torch.nn.parallel.DistributedDataParallel):
        parent.register_forward_pre_hook(_before_forward)


def _before_forward(*_: object) -> None:
    if not torch.compiler.is_compiling():
        get_step_timer().record_forward()


def _after_step(optimizer: Any, *_: object) -> None:
    if not torch.compiler.is_compiling():
        get_step_timer().record_optimizer_step(optimizer)


class _CpuEvent:
    """The subset of `torch.cuda.Event` that `StepTimer` uses."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_CpuEvent") -> float:
        return later._time - self._time


class StepTimer:
    """A GPU executes asynchronously, so times are taken from events, which are read once they have completed."""

    def __init__(self) -> None:
        self._step_count = 0
        self._last_step_by_optimizer: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._step_event: Any = None
        self._forward_event: Any = None
        self._pending_events: deque[tuple[Any, Any, Any]] = deque(maxlen=_MAX_TIMED_STEPS)
        self._timings: deque[tuple[float, float]] = deque(maxlen=_MAX_TIMED_STEPS)

    def record_forward(self) -> None:
        # With several forward passes in a step, the other ranks wait for the gradients of the last.
        self._forward_event = _record_event()

    def record_optimizer_step(self, optimizer: Any) -> None:
        recorder, previous_step = get_recorder(), self._last_step_by_optimizer.get(optimizer)
        # Optimizers that alternate, or wrap each other, count as one step together.
        if previous_step == self._step_count or (previous_step is None and self._step_count != 1):
            if not (recorder.has_explicit_steps or self._step_count or recorder.progress.step):
                recorder.progress.step = _read_completed_steps(optimizer)
            if not recorder.has_explicit_steps:
                recorder.record_step(recorder.progress.step + 1)
            self._step_count += 1
        self._last_step_by_optimizer[optimizer] = self._step_count
        if self._forward_event is not None and (event := _record_event()) is not None:
            self._time_step(event)

    def _time_step(self, event: Any) -> None:
        if type(self._step_event) is type(self._forward_event) is type(event):
            self._pending_events.append((self._step_event, self._forward_event, event))
        self._step_event, self._forward_event = event, None
        while self._pending_events and all(pending.query() for pending in self._pending_events[0]):
            previous_step_event, forward_event, step_event = self._pending_events.popleft()
            self._timings.append(
                (previous_step_event.elapsed_time(forward_event), previous_step_event.elapsed_time(step_event))
            )

    def get_share_before_forward(self) -> float | None:
        """Return the share of recent steps' time that precedes the forward pass.

        The two longest delays are excluded, so that one save or evaluation does not mark the rank as slow.
        """
        timings = sorted(self._timings.copy())[:-2]
        return (
            sum(timing[0] for timing in timings) / sum(timing[1] for timing in timings)
            if len(timings) >= _MIN_TIMED_STEPS
            else None
        )


def get_step_timer() -> StepTimer:
    context = get_rank_context()
    context.step_timer = context.step_timer or StepTimer()
    return context.step_timer


def _record_event() -> Any:
    if not torch.cuda.is_initialized():
        return _CpuEvent()
    if torch.cuda.is_current_stream_capturing():
        return None
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def _read_completed_steps(optimizer: Any) -> int:
    """Read the step count that most optimizers keep, in case the user's own code has resumed the training."""
    parameter_state: Any = next(iter(optimizer.state.values()), {})
    step = parameter_state.get("step") if isinstance(parameter_state, dict) else None
    is_on_cpu = isinstance(step, int) or (type(step) is torch.Tensor and step.is_cpu and step.numel() == 1)
    return max(0, int(step) - 1) if step is not None and is_on_cpu else 0
