"""The geometry of the report's SVG charts.

A plotting library would take more memory than the rest of a supervisor, and Flyte's deck should need no JavaScript.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from .formatting import format_duration, format_number
from .series import Bucket, Series

WIDTH, HEIGHT = 460, 180
LEFT, RIGHT, TOP, BOTTOM = 58, 436, 12, 158  # The edges of the plot area.
_MAX_TICKS = 5
_MAX_RESTART_MARKERS = 24
_TIME_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


@dataclass(frozen=True)
class SvgPath:
    commands: str
    css_class: str
    tooltip: str = ""


@dataclass(frozen=True)
class Chart:
    x_ticks: list[tuple[int, str]]  # The pixel coordinate and the label of each tick.
    y_ticks: list[tuple[int, str]]
    paths: list[SvgPath] = field(default_factory=list)


@dataclass(frozen=True)
class _Axis:
    minimum: float
    maximum: float
    start_pixel: int
    end_pixel: int
    is_logarithmic: bool = False

    def to_pixel(self, value: float) -> int:
        minimum, maximum, value = map(math.log10 if self.is_logarithmic else float, (self.minimum, self.maximum, value))
        return round(self.start_pixel + (value - minimum) / (maximum - minimum) * (self.end_pixel - self.start_pixel))

    def get_ticks(
        self, format_label: Callable[[float], str], preferred_intervals: Sequence[float] = ()
    ) -> list[tuple[int, str]]:
        if self.is_logarithmic:
            powers = range(math.ceil(math.log10(self.minimum)), math.floor(math.log10(self.maximum)) + 1)
            values = [10.0**power for power in powers[:: math.ceil(len(powers) / _MAX_TICKS)]]
        else:
            min_interval = (self.maximum - self.minimum) / _MAX_TICKS
            decimal_intervals = (factor * 10.0 ** math.floor(math.log10(min_interval)) for factor in (1, 2, 5, 10))
            interval = next(size for size in (*preferred_intervals, *decimal_intervals) if size >= min_interval)
            multiples = range(math.ceil(self.minimum / interval), math.floor(self.maximum / interval) + 1)
            values = [interval * multiple for multiple in multiples]
        return [(self.to_pixel(value), format_label(value)) for value in values]


def build_metric_chart(series: Series, restart_steps: Sequence[float]) -> Chart:
    """Plot the mean over steps, in a band from the minimum to the maximum."""
    buckets = series.get_buckets()
    first_step = min([buckets[0].x, *restart_steps])
    x_axis = _Axis(first_step, max(buckets[-1].x, first_step + 1, *restart_steps), LEFT, RIGHT)
    y_axis = _fit_y_axis(buckets, from_zero=False)
    non_finite_steps = [bucket.x for bucket in buckets if bucket.non_finite_count]
    paths = [
        *_mark_restarts(x_axis, restart_steps),
        *_mark_values(x_axis, non_finite_steps, "non-finite", "NaN or infinite"),
    ]
    if finite_buckets := [bucket for bucket in buckets if bucket.finite_count]:
        upper_edge = [(bucket.x, bucket.maximum) for bucket in finite_buckets]
        lower_edge = [(bucket.x, bucket.minimum) for bucket in reversed(finite_buckets)]
        paths.append(SvgPath(_join_points(x_axis, y_axis, upper_edge + lower_edge), "band"))
        paths.append(SvgPath(_join_means(x_axis, y_axis, finite_buckets), "line"))
    return Chart(x_axis.get_ticks(format_number, [1]), y_axis.get_ticks(format_number), paths)


def build_gauge_chart(
    series_by_rank: Mapping[int, Series], duration: float, restart_times: Sequence[float], slow_ranks: Collection[int]
) -> Chart:
    """Plot a line for each rank over time."""
    ranks = sorted(series_by_rank, key=lambda rank: rank in slow_ranks)  # Slow ranks are drawn on top.
    buckets_by_rank = {rank: series_by_rank[rank].get_buckets() for rank in ranks}
    means = (bucket._replace(maximum=bucket.mean) for buckets in buckets_by_rank.values() for bucket in buckets)
    x_axis, y_axis = _Axis(0, max(duration, 1), LEFT, RIGHT), _fit_y_axis(means, from_zero=True)
    default_class = "faint" if len(ranks) > 8 else "line"
    lines = [
        SvgPath(_join_means(x_axis, y_axis, buckets), "slow" if rank in slow_ranks else default_class, f"rank {rank}")
        for rank, buckets in buckets_by_rank.items()
    ]
    x_ticks = x_axis.get_ticks(format_duration, _TIME_TICK_SECONDS)
    return Chart(x_ticks, y_axis.get_ticks(format_number), [*_mark_restarts(x_axis, restart_times), *lines])


def _fit_y_axis(buckets: Iterable[Bucket], from_zero: bool) -> _Axis:
    finite_buckets = [bucket for bucket in buckets if bucket.finite_count] or [Bucket(0, 0, 0, 0, 1, 0)]
    minimum = 0 if from_zero else min(bucket.minimum for bucket in finite_buckets)
    maximum = max(bucket.maximum for bucket in finite_buckets)
    # On a linear axis, a spike would flatten the rest of the curve.
    if minimum > 0 and maximum > 30 * median(bucket.mean for bucket in finite_buckets):
        return _Axis(minimum, maximum, BOTTOM, TOP, is_logarithmic=True)
    margin = max((maximum - minimum) / 20, abs(maximum) / 1000, 1e-100) if maximum or minimum else 1
    return _Axis(minimum if from_zero else minimum - margin, maximum + margin, BOTTOM, TOP)


def _join_points(x_axis: _Axis, y_axis: _Axis, points: Iterable[tuple[float, float]]) -> str:
    coordinates = " ".join(f"{x_axis.to_pixel(x)} {y_axis.to_pixel(y)}" for x, y in points)
    return f"M{coordinates}h0"  # The zero-length segment draws a single point as a dot.


def _join_means(x_axis: _Axis, y_axis: _Axis, buckets: Iterable[Bucket]) -> str:
    return _join_points(x_axis, y_axis, ((bucket.x, bucket.mean) for bucket in buckets))


def _mark_values(x_axis: _Axis, values: Iterable[float], css_class: str, tooltip: str) -> list[SvgPath]:
    """Return one path with a vertical line at each of `values`, or no path if there are none."""
    commands = "".join(f"M{x} {TOP}V{BOTTOM}" for x in sorted(set(map(x_axis.to_pixel, values))))
    return [SvgPath(commands, css_class, tooltip)] if commands else []


def _mark_restarts(x_axis: _Axis, values: Sequence[float]) -> list[SvgPath]:
    return _mark_values(x_axis, values[-_MAX_RESTART_MARKERS:], "restart", "a restart")
