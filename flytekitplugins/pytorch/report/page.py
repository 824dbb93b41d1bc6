"""Renders the run report from the Jinja templates in `templates/`. The HTML has no scripts and no external files."""

import functools
import platform
import time
from collections.abc import Sequence
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from ..diagnostics.process_result import FailureRole, truncate_text
from ..diagnostics.root_cause import Round, format_failure_message, format_headline, group_by_location
from . import chart
from .formatting import format_count, format_duration, format_number
from .metrics import MAX_METRICS, Gauge
from .summary import RunSummary

_MAX_ALERTS = 3  # Of each kind.
_MAX_DETAIL_SECTIONS = 10
_MAX_TABLE_ROWS = 256


def render_running_page(summary: RunSummary, finished_rounds: Sequence[Round], world_shape: str | None) -> str:
    """`world_shape` is None between rounds."""
    return _render_page(
        summary,
        title="Running" if world_shape else "Waiting for pods",
        world_shape=world_shape,
        tiles=_build_tiles(summary, is_running=True),
        alerts=[*_list_alerts(summary), *_list_idle_alerts(summary)],
        restarted_rounds=finished_rounds,
    )


def render_final_page(summary: RunSummary, rounds: Sequence[Round]) -> str:
    last_round = rounds[-1]
    rank_results = [result for result in last_round.results if result.rank is not None]
    table_rows = sorted(rank_results, key=lambda result: result.failure_role)[:_MAX_TABLE_ROWS]
    return _render_page(
        summary,
        title="Succeeded" if last_round.succeeded else "Failed",
        world_shape=last_round.world_shape,
        tiles=_build_tiles(summary, is_running=False),
        alerts=_list_alerts(summary),
        restarted_rounds=rounds[:-1] if last_round.succeeded else (),
        failure=None if last_round.succeeded else _describe_failure(rounds),
        rank_count=len(rank_results),
        table_rows=sorted(table_rows, key=lambda result: result.rank or 0),
    )


def _render_page(summary: RunSummary, **variables: Any) -> str:
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(summary.end_time))
    defaults = {"failure": None, "table_rows": (), "timestamp": timestamp, "gauge_charts": _build_gauge_charts(summary)}
    html = _load_template().render(defaults | variables, summary=summary)
    # A file name or an error message may contain a lone surrogate, which cannot be encoded.
    return html.encode(errors="backslashreplace").decode()


@functools.cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": format_count,
        "duration": format_duration,
        "number": format_number,
        "headline": format_headline,
        "truncate_middle": truncate_text,
    }
    packages = ("torch", "flytekit", "flyte", "flytekitplugins-pytorch")
    versions = [f"{name} {package.version}" for name in packages for package in islice(distributions(name=name), 1)]
    environment.globals |= {
        "charts": chart,
        "FailureRole": FailureRole,
        "MAX_METRICS": MAX_METRICS,
        "versions": [f"Python {platform.python_version()}", *versions],
    }
    return environment.get_template("report.html.jinja")


def _build_tiles(summary: RunSummary, is_running: bool) -> dict[str, str]:
    """Return the headline figures by label."""
    speed = summary.recent_speed if is_running else summary.mean_speed
    total_steps = summary.total_steps if summary.total_steps and summary.step <= summary.total_steps else None
    tiles = {
        f"Step of {total_steps:,}" if total_steps else "Step": f"{summary.step:,}" if summary.step else "none",
        "Steps per second": format_number(speed, 3) if speed else "unknown",
    }
    if is_running:
        tiles["Time left"] = (
            format_duration((total_steps - summary.step) / speed) if total_steps and speed else "unknown"
        )
    else:
        tiles["Took"] = format_duration(summary.duration)
    if summary.last_checkpoint is None:
        return tiles | {"Last checkpoint": "none"}
    step, save_time = summary.last_checkpoint
    age = f", {format_duration(max(0, summary.duration - save_time))} ago" if is_running else ""
    return tiles | {f"Last checkpoint{age}": f"step {step:,}"}


def _list_alerts(summary: RunSummary) -> list[str]:
    non_finite_alerts = [
        f"{name} was NaN or infinite in {format_count(sum(bucket.non_finite_count for bucket in buckets), 'point')}, "
        f"first {'at' if series.bucket_width == 1 else 'near'} step {buckets[0].x:,.0f}."
        for name, series in summary.metrics.series.items()
        if (buckets := [bucket for bucket in series.get_buckets() if bucket.non_finite_count])
    ]
    slow_rank_alerts = [
        f"Rank {slow.rank}{f' (pod {slow.pod})' if slow.pod else ''} makes the steps take {slow.slowdown:.0%} longer. "
        "The others wait while it gets to its forward pass, which usually means that it loads data more slowly."
        for slow in summary.slow_ranks
    ]
    storage_alerts = [
        f"The save of step {step:,} was tried for {format_duration(seconds)} while the object store failed."
        for step, seconds in summary.metrics.failed_saves.items()
    ]
    return [*storage_alerts, *non_finite_alerts[:_MAX_ALERTS], *slow_rank_alerts[:_MAX_ALERTS]]


def _list_idle_alerts(summary: RunSummary) -> list[str]:
    idle_seconds = summary.duration - summary.last_step_time
    if summary.recent_speed and idle_seconds > max(60, 10 / summary.recent_speed):
        return [f"There has been no step for {format_duration(idle_seconds)}."]
    return []


def _build_gauge_charts(summary: RunSummary) -> list[tuple[str, str, chart.Chart]]:
    """Return the title, the peak value and the chart of each gauge."""
    slow_ranks, charts = {slow.rank for slow in summary.slow_ranks}, []
    for gauge in Gauge:
        if not (series_by_rank := summary.metrics.gauges.get(gauge)):
            continue
        peaks = {
            rank: max(bucket.maximum for bucket in series.get_buckets()) for rank, series in series_by_rank.items()
        }
        peak_rank = max(sorted(peaks), key=peaks.__getitem__)
        peak = f"at most {format_number(peaks[peak_rank], 3)}" + (f", in rank {peak_rank}" if len(peaks) > 1 else "")
        gauge_chart = chart.build_gauge_chart(
            series_by_rank, summary.duration, summary.round_start_times[1:], slow_ranks
        )
        charts.append((gauge.value, peak, gauge_chart))
    return charts


def _describe_failure(rounds: Sequence[Round]) -> dict[str, Any]:
    cause = rounds[-1].cause
    rank_results = [result for result in rounds[-1].results if result.rank is not None]
    stacks = [
        (title, location.stack)
        for title, members in group_by_location(rank_results)
        if (location := members[0].stack_location)
    ]
    results_with_output = [result for result in rank_results if result.last_lines]
    results_with_output.sort(key=lambda result: (result is not cause, result.failure_role))
    return {
        "message": format_failure_message(rounds),
        "cause": cause,
        "stacks": stacks[:_MAX_DETAIL_SECTIONS],
        "results_with_output": results_with_output[:_MAX_DETAIL_SECTIONS],
    }
