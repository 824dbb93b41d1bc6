"""`RunSummary`: a task execution's metrics and its time by phase, over all rounds and attempts."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Self

from ..serialization import JsonModel, json_field
from .metrics import MAX_GAUGE_RANKS, Gauge, Metrics, Phase, Progress

_MIN_REPORTED_SLOWDOWN = 0.1


@dataclass(frozen=True)
class SlowRank(JsonModel):
    rank: int = json_field("rank")
    pod: str = json_field("pod")
    slowdown: float = json_field("slowdown")  # 0.2 if this rank makes each step take 20% longer.


@dataclass(frozen=True)
class RunSummary(JsonModel):
    """The contents of `report.json`. `end_time` is a Unix time, and other times are seconds since the run started."""

    end_time: float = json_field("until")
    phase_seconds: dict[Phase, float] = json_field("seconds", default_factory=dict)
    metrics: Metrics = json_field("readings", default_factory=Metrics)
    round_start_times: list[float] = json_field("starts", default_factory=list)
    # For each metric, its first step in each round after the first.
    restart_steps: dict[str, list[float]] = json_field("restarts", default_factory=dict)
    step: int = json_field("step", default=0)
    total_steps: int | None = json_field("total", default=None)
    recent_speed: float | None = json_field("speed", default=None)  # In steps per second.
    last_step_time: float = json_field("stepped_at", default=0)
    timed_step_count: int = json_field("timed_steps", default=0)
    highest_step: int = json_field("furthest", default=0)  # Over all rounds.
    last_checkpoint: tuple[int, float] | None = json_field("saved", default=None)  # Its step and time.
    checkpoint_path: str = json_field("checkpoint", default="")
    slow_ranks: list[SlowRank] = json_field("slow", default_factory=list)

    @property
    def duration(self) -> float:
        return sum(self.phase_seconds.values())

    @property
    def mean_speed(self) -> float | None:
        seconds = self.phase_seconds.get(Phase.TRAINING, 0) + self.phase_seconds.get(Phase.REPEATED_TRAINING, 0)
        return self.timed_step_count / seconds if seconds else None

    def add_wait(self, end_time: float) -> Self:
        """Return the summary after waiting for pods until `end_time`."""
        wait_seconds = max(0, end_time - self.end_time)  # An earlier attempt's clock may have been ahead.
        phase_seconds = _sum_phases(self.phase_seconds, {Phase.WAITING: wait_seconds})
        return replace(self, end_time=end_time, phase_seconds=phase_seconds, recent_speed=None)

    def add_round(self, end_time: float, metrics_by_pod: Mapping[str, Metrics], has_ended: bool) -> Self:
        """Return the summary after a round from `self.end_time` to `end_time`. The leader's metrics come first."""
        round_metrics, all_metrics, start_time = Metrics(), Metrics(), self.duration
        for pod_metrics in reversed(list(metrics_by_pod.values())):
            round_metrics.merge(pod_metrics)
        all_metrics.merge(self.metrics)
        all_metrics.merge(round_metrics.select_ranks(MAX_GAUGE_RANKS), start_time)
        progress = round_metrics.progress or Progress()
        steps_to_repeat = max(0, self.highest_step - progress.start_step)
        round_seconds = _split_into_phases(progress, end_time - self.end_time, steps_to_repeat, has_ended)
        restart_steps = {
            name: [*self.restart_steps.get(name, ()), series.get_buckets()[0].x]
            for name, series in round_metrics.series.items()
            if self.round_start_times and name in all_metrics.series
        }
        summary = replace(
            self,
            end_time=end_time,
            phase_seconds=_sum_phases(self.phase_seconds, round_seconds),
            metrics=all_metrics.select_ranks(MAX_GAUGE_RANKS),
            round_start_times=[*self.round_start_times, start_time],
            restart_steps=self.restart_steps | restart_steps,
            recent_speed=progress.speed,
            checkpoint_path=progress.checkpoint_path or self.checkpoint_path,
        )
        if checkpoint := progress.last_checkpoint:
            summary = replace(summary, last_checkpoint=(checkpoint[0], start_time + checkpoint[1]))
        if Gauge.BEFORE_FORWARD in round_metrics.gauges:
            summary = replace(summary, slow_ranks=_find_slow_ranks(metrics_by_pod))
        if progress.step or progress.total_steps:
            summary = replace(summary, step=progress.step, total_steps=progress.total_steps)
        if not progress.step_count:
            return summary
        return replace(
            summary,
            last_step_time=start_time + progress.last_step_time,
            timed_step_count=self.timed_step_count + progress.step_count - 1,
            highest_step=progress.step + max(0, steps_to_repeat - progress.step_count),
        )


def _sum_phases(*addends: Mapping[Phase, float]) -> dict[Phase, float]:
    return {phase: total for phase in Phase if (total := sum(seconds.get(phase, 0) for seconds in addends))}


def _split_into_phases(
    progress: Progress, duration: float, steps_to_repeat: int, has_ended: bool
) -> dict[Phase, float]:
    """Divide a round's `duration` among the phases. `progress` covers it only up to rank 0's latest step or save."""
    seconds = defaultdict(float, progress.phase_seconds)
    if not progress.has_call_started:
        current_phase = Phase.STARTING
    elif not progress.step_count:
        current_phase = Phase.RUNNING
    else:
        current_phase = Phase.FINISHING if has_ended else Phase.TRAINING
    seconds[current_phase] += max(0, duration - sum(seconds.values()))
    if progress.step_count > 1:  # The first step counts as `Phase.STARTING`.
        repeated_share = min(1, max(0, steps_to_repeat - 1) / (progress.step_count - 1))
        seconds[Phase.REPEATED_TRAINING] = seconds[Phase.TRAINING] * repeated_share
        seconds[Phase.TRAINING] -= seconds[Phase.REPEATED_TRAINING]
    return seconds


def _find_slow_ranks(metrics_by_pod: Mapping[str, Metrics]) -> list[SlowRank]:
    """Under DDP a step takes equally long in all ranks, but a slow rank spends more of it before the forward pass."""
    shares = {
        (rank, pod): series.last_value / 100
        for pod, metrics in metrics_by_pod.items()
        for rank, series in metrics.gauges.get(Gauge.BEFORE_FORWARD, {}).items()
    }
    median_share = median_low(shares.values())
    candidates = [
        SlowRank(rank, pod, (share - median_share) / max(1 - share + median_share, 0.01))
        for (rank, pod), share in shares.items()
    ]
    slow_ranks = (candidate for candidate in candidates if candidate.slowdown >= _MIN_REPORTED_SLOWDOWN)
    return sorted(slow_ranks, key=lambda slow_rank: -slow_rank.slowdown)
