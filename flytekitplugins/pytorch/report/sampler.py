"""A thread that samples a rank's gauges and sends its metrics. It runs only if the task has a report."""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..import_hooks import call_after_torch_import
from ..world import World
from .metrics import Gauge, Metrics, Progress
from .recorder import get_recorder

_SAMPLE_INTERVAL_SECONDS = 0.5
_SPEED_WINDOW = 120  # Samples with a new step, so the window covers at least a minute.


class _Sampler:
    def __init__(self, world: World) -> None:
        import psutil

        self._world, self._recorder, self._process = world, get_recorder(), psutil.Process()
        self._progress_samples: deque[Progress] = deque(maxlen=_SPEED_WINDOW)
        self._step_timer: Any = None

    def install_torch_hooks(self, hooks: ExitStack) -> None:
        if self._recorder.is_open:  # The call may have ended before torch is imported.
            from . import step_hooks

            step_hooks.install_step_hooks(hooks)
            self._step_timer = step_hooks.get_step_timer()

    def take_sample(self) -> Metrics:
        metrics, now = self._recorder.take_delta(), self._recorder.elapsed
        gauges = {Gauge.MEMORY: self._process.memory_info().rss / 2**30, **self._read_gpu_gauges()}
        if self._step_timer and (share := self._step_timer.get_share_before_forward()) is not None:
            gauges[Gauge.BEFORE_FORWARD] = 100 * share
        if self._world.rank != 0:
            metrics.progress = None
        elif progress := metrics.progress:
            if progress.step_count > (self._progress_samples[-1].step_count if self._progress_samples else 0):
                gauges |= (
                    {Gauge.SPEED: _compute_speed(self._progress_samples[-1], progress)}
                    if self._progress_samples
                    else {}
                )
                self._progress_samples.append(progress)
            progress.speed = (
                _compute_speed(self._progress_samples[0], self._progress_samples[-1])
                if len(self._progress_samples) > 1
                else None
            )
        for gauge, value in gauges.items():
            metrics.get_gauge(gauge, self._world.rank).add(now, value)
        return metrics

    def _read_gpu_gauges(self) -> dict[Gauge, float]:
        gauges = {}
        with suppress(Exception):  # Some GPUs, such as a MIG slice, do not report their utilization.
            if self._step_timer and (cuda := sys.modules["torch"].cuda).is_initialized():
                gauges[Gauge.GPU_MEMORY] = cuda.memory_reserved(self._world.device) / 2**30
                gauges[Gauge.GPU_UTILIZATION] = cuda.utilization(self._world.device)
        return gauges


def _compute_speed(earlier: Progress, later: Progress) -> float:
    return (later.step_count - earlier.step_count) / max(later.last_step_time - earlier.last_step_time, 1e-6)


@contextmanager
def sample_metrics(world: World, round_start_time: float, send: Callable[[Metrics], None]) -> Iterator[None]:
    """Call `send` with each metrics delta during the block. `round_start_time` is on the monotonic clock."""
    recorder, sampler, finished = get_recorder(), _Sampler(world), threading.Event()

    def send_sample() -> None:
        with suppress(Exception):  # An error here, such as a full disk, must not fail the job.
            send(sampler.take_sample())

    def send_samples() -> None:
        while not finished.wait(_SAMPLE_INTERVAL_SECONDS):
            send_sample()

    thread = threading.Thread(target=send_samples, name="flyte-pytorch-report", daemon=True)
    recorder.open(round_start_time)
    with ExitStack() as hooks:
        call_after_torch_import(functools.partial(sampler.install_torch_hooks, hooks))
        thread.start()
        try:
            yield
        finally:
            if recorder.is_open:
                finished.set()
                thread.join()
                with suppress(Exception):  # A GPU error may be why the call has ended.
                    recorder.collect_gpu_metrics()
                send_sample()
                recorder.close()
