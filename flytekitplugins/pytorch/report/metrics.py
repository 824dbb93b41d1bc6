"""`Metrics`: what ranks measure. The same type holds a rank's latest delta, a node's round and a whole job."""

import heapq
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

from ..serialization import JsonModel, json_field
from .series import Series

MAX_METRICS = 50
MAX_GAUGE_RANKS = 128
_MAX_FAILED_SAVES = 3
_METRIC_BUCKETS, _GAUGE_BUCKETS = 200, 48


class Phase(Enum):
    """A category of wall time. The values are keys in `report.json` and labels on the page."""

    WAITING = "waiting for pods"
    STARTING = "starting"
    LOADING = "loading"
    TRAINING = "training"
    REPEATED_TRAINING = "training again after a restart"
    SAVING = "saving"
    RUNNING = "running without optimizer steps"
    FINISHING = "after the last step"


class Gauge(Enum):
    """A quantity that is sampled in each rank. The values are keys in `report.json` and labels on the page."""

    SPEED = "Steps per second"
    BEFORE_FORWARD = "Before forward, % of a step"
    MEMORY = "Memory, GiB"
    GPU_MEMORY = "GPU memory, GiB"
    GPU_UTILIZATION = "GPU use, %"


@dataclass
class Progress(JsonModel):
    """Rank 0's progress in one round. Times are seconds since the round started."""

    step: int = json_field("step", default=0)
    total_steps: int | None = json_field("total", default=None)
    start_step: int = json_field("resumed", default=0)  # The step that the round resumed from.
    # The steps taken in this round. Unlike `step`, it is not reset when another training run starts.
    step_count: int = json_field("taken", default=0)
    last_step_time: float = json_field("stepped_at", default=0)
    speed: float | None = json_field("speed", default=None)
    # The latest checkpoint's step, and when it was committed.
    last_checkpoint: tuple[int, float] | None = json_field("saved", default=None)
    phase_seconds: dict[Phase, float] = json_field("seconds", default_factory=dict)
    # Whether the task function has been called.
    has_call_started: bool = json_field("is_called", default=False)
    checkpoint_path: str = json_field("checkpoint", default="")  # The latest that was saved or resumed from.


@dataclass
class Metrics(JsonModel):
    series: dict[str, Series] = json_field("metrics", default_factory=dict)  # By metric name, over steps.
    # By gauge and rank, over seconds.
    gauges: dict[Gauge, dict[int, Series]] = json_field("gauges", default_factory=dict)
    progress: Progress | None = json_field("progress", default=None)
    # By step, how many seconds a save has failed for. Only the latest are kept.
    failed_saves: dict[int, float] = json_field("failed_saves", default_factory=dict)

    def get_metric(self, name: str) -> Series:
        if name not in self.series:
            self.series[name] = Series(_METRIC_BUCKETS)
        return self.series[name]

    def get_gauge(self, gauge: Gauge, rank: int) -> Series:
        return self.gauges.setdefault(gauge, {}).setdefault(rank, Series(_GAUGE_BUCKETS))

    def select_ranks(self, count: int) -> Self:
        """Return a view with each gauge's series of the `count` ranks whose latest values are the highest."""
        gauges = {
            gauge: dict(heapq.nlargest(count, series_by_rank.items(), key=lambda item: item[1].last_value))
            if len(series_by_rank) > count
            else series_by_rank
            for gauge, series_by_rank in self.gauges.items()
        }
        return replace(self, gauges=gauges)

    def merge(self, later: Self, time_offset: float = 0) -> None:
        self.progress = later.progress or self.progress
        self.failed_saves = dict(sorted((self.failed_saves | later.failed_saves).items())[-_MAX_FAILED_SAVES:])
        for name, later_series in later.series.items():
            if name in self.series or len(self.series) < MAX_METRICS:
                self.get_metric(name).merge(later_series)
        for gauge, series_by_rank in later.gauges.items():
            for rank, later_series in series_by_rank.items():
                self.get_gauge(gauge, rank).merge(later_series, time_offset)
