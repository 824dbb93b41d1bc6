"""`MetricsRecorder`: records a rank's steps, its metrics and its time by phase for the run report."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..log import log
from ..rank_context import get_rank_context
from .metrics import MAX_METRICS, Metrics, Phase, Progress


class MetricsRecorder:
    def __init__(self) -> None:
        self.progress = Progress()
        self.has_explicit_steps = False  # True while a loop reports its steps, so the optimizer hook need not count.
        self._owner_pid: int | None = None
        self._start_time = self._accounted_until = time.monotonic()
        self._explicit_phase: Phase | None = None
        self._delta, self._metric_names = Metrics(), set[str]()
        self._lock = threading.RLock()
        self._pending_gpu_copies: deque[tuple[Any, str, int, Any]] = deque()  # CUDA event, name, step and CPU tensor.

    def open(self, start_time: float) -> None:
        self._owner_pid, self._start_time, self._accounted_until = os.getpid(), start_time, start_time

    def close(self) -> None:
        self._owner_pid = None

    @property
    def is_open(self) -> bool:
        """False in a fork, such as a DataLoader worker, which may have been forked while the lock was held."""
        return self._owner_pid == os.getpid()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start_time

    def record_call_start(self) -> None:
        self._account_time(Phase.STARTING)
        self.progress.has_call_started = True

    def begin_loop(self, step: int, total_steps: int | None) -> None:
        self.has_explicit_steps, self.progress.step, self.progress.total_steps = True, step, total_steps

    def end_loop(self) -> None:
        self.has_explicit_steps = False

    def record_step(self, step: int) -> None:
        progress = self.progress
        if step == progress.step:
            return
        self._account_time(self._current_phase)
        if not progress.step_count:
            progress.start_step = progress.step
        progress.step_count += max(1, step - progress.step)
        progress.step, progress.last_step_time = step, self._accounted_until - self._start_time
        if self._pending_gpu_copies:
            self.collect_gpu_metrics()

    def record_checkpoint(self, step: int) -> None:
        self.progress.last_checkpoint = step, self.elapsed

    def record_failed_save(self, step: int, seconds: float) -> None:
        with self._lock:
            self._delta.failed_saves[step] = seconds

    @contextmanager
    def record_duration(self, phase: Phase) -> Iterator[None]:
        """Count the block's time as `phase`. In nested blocks, the outermost phase applies."""
        self._account_time(self._current_phase)
        outer_phase, self._explicit_phase = self._explicit_phase, self._explicit_phase or phase
        try:
            yield
        finally:
            self._account_time(self._current_phase)
            self._explicit_phase = outer_phase

    @property
    def _current_phase(self) -> Phase:
        return self._explicit_phase or (Phase.TRAINING if self.progress.step_count else Phase.STARTING)

    def _account_time(self, phase: Phase) -> None:
        """Add the time since the previous call to `phase`."""
        previous_time, self._accounted_until = self._accounted_until, time.monotonic()
        phase_seconds = self.progress.phase_seconds
        phase_seconds[phase] = phase_seconds.get(phase, 0) + self._accounted_until - previous_time

    def add_metric(self, name: str, step: int, value: float) -> None:
        with self._lock:
            if name not in self._metric_names and len(self._metric_names) <= MAX_METRICS:
                self._metric_names.add(name)
                if len(self._metric_names) > MAX_METRICS:
                    log.warning(
                        "The report is limited to %d metrics. It omits %r and all later ones.", MAX_METRICS, name
                    )
            if name in self._metric_names:
                self._delta.get_metric(name).add(step, value)

    def add_gpu_metric(self, name: str, step: int, tensor: Any) -> None:
        """Start an asynchronous copy of `tensor`. `collect_gpu_metrics` records it once the copy has completed."""
        import torch

        if torch.cuda.is_current_stream_capturing():  # Replaying a CUDA graph would not run this code.
            return
        cpu_tensor = tensor.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream(tensor.device).record_event()
        self._pending_gpu_copies.append((event, name, step, cpu_tensor))
        self.collect_gpu_metrics()

    def collect_gpu_metrics(self) -> None:
        """Call this only in the user's thread. Querying an event in another would break a CUDA graph capture."""
        import torch

        with self._lock:
            pending = self._pending_gpu_copies
            while pending and not torch.cuda.is_current_stream_capturing() and pending[0][0].query():
                _, name, step, cpu_tensor = pending.popleft()
                self.add_metric(name, step, float(cpu_tensor))

    def take_delta(self) -> Metrics:
        """Return the metrics since the previous call, with the current progress."""
        with self._lock:
            delta, self._delta = self._delta, Metrics()
        phase_seconds = dict(self.progress.phase_seconds)
        delta.progress = replace(self.progress, phase_seconds=phase_seconds)
        if phase := self._explicit_phase:
            phase_seconds[phase] = phase_seconds.get(phase, 0) + max(0, self.elapsed - sum(phase_seconds.values()))
        return delta


def get_recorder() -> MetricsRecorder:
    context = get_rank_context()
    context.recorder = context.recorder or MetricsRecorder()
    return context.recorder
