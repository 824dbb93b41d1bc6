"""Series, the time breakdown and the HTML page, from synthetic metrics."""

import math
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flytekitplugins.pytorch.diagnostics.process_result import FailureRole, ProcessResult, ResultKind
from flytekitplugins.pytorch.diagnostics.root_cause import Round
from flytekitplugins.pytorch.report import page
from flytekitplugins.pytorch.report.metrics import Gauge, Metrics, Phase, Progress
from flytekitplugins.pytorch.report.series import Series
from flytekitplugins.pytorch.report.summary import RunSummary

POINTS = st.lists(st.tuples(st.integers(0, 2**53), st.floats()), min_size=1, max_size=40)


def make_series(points, capacity=8):
    series = Series(capacity)
    for point in points:
        series.add(*point)
    return series


@given(POINTS, POINTS)
def test_series_keeps_counts_and_extremes(first, second):
    series = make_series(first)
    series.merge(make_series(second))
    buckets, finite_values = series.get_buckets(), [y for _, y in first + second if abs(y) < 1e150]
    assert len(buckets) <= 8
    assert sum(bucket.finite_count for bucket in buckets) == len(finite_values)
    assert sum(bucket.non_finite_count for bucket in buckets) == len(first + second) - len(finite_values)
    if finite_values:
        assert min(bucket.minimum for bucket in buckets) == min(finite_values)
        assert max(bucket.maximum for bucket in buckets) == max(finite_values)


@given(POINTS)
def test_any_values_are_drawn_inside_the_chart(points):
    metrics = Metrics.from_json(Metrics({"loss": make_series(points)}).to_json())
    html = page.render_running_page(RunSummary(0).add_round(1, {"": metrics}, False), [], "1x1")
    assert all(0 <= int(n) <= 460 for path in re.findall(' d="(.*?)"', html) for n in re.findall(r"-?\d+", path))
    assert ("loss was NaN or infinite" in html) == any(not abs(y) < 1e150 for _, y in points)


def make_metrics(start_step, step, **seconds):
    phase_seconds = {Phase[name.upper()]: value for name, value in seconds.items()}
    progress = Progress(
        step,
        1000,
        start_step,
        step - start_step,
        sum(phase_seconds.values()),
        2,
        None,
        phase_seconds,
        has_call_started=True,
    )
    return {"": Metrics(progress=progress)}


def test_time_is_split_into_phases_across_rounds():
    summary = (
        RunSummary(100).add_wait(130).add_round(200, make_metrics(0, 101, starting=10, training=50, saving=4), True)
    )
    summary = RunSummary.from_json(summary.to_json()).add_wait(220)
    # It ends before step 101.
    summary = summary.add_round(240, make_metrics(60, 81, starting=5, loading=3, training=10), True)
    summary = summary.add_round(298, make_metrics(60, 161, starting=5, loading=3, training=50), False)
    assert {phase.name.lower(): seconds for phase, seconds in summary.phase_seconds.items()} == pytest.approx(
        {
            "waiting": 50,
            "starting": 20,
            "loading": 6,
            "training": 80,
            "repeated_training": 30,
            "saving": 4,
            "finishing": 8,
        }
    )
    assert summary.duration == pytest.approx(198)
    assert "Time left</small><strong>7 min<" in page.render_running_page(summary, [], "1x1")


def test_time_without_steps_counts_as_running():
    summary = RunSummary(0).add_round(100, make_metrics(0, 0, starting=3), True)
    assert summary.phase_seconds == {Phase.STARTING: 3, Phase.RUNNING: 97}


def test_long_time_without_a_step_is_an_alert():
    summary = RunSummary(0).add_round(200, make_metrics(0, 100, training=50), False)
    assert "no step for 2 min 30 s" in page.render_running_page(summary, [], "1x1")


@pytest.mark.parametrize("ranks", [256, 1024])
def test_largest_page_is_under_one_megabyte(ranks):
    metrics, noise = Metrics(), random.Random(0).random
    for metric, step in ((m, s) for m in range(60) for s in range(200)):
        metrics.get_metric(f"{metric:<100}").add(step, math.nan if step % 2 and metric % 2 else noise())
    for kind, rank, second in ((k, r, s) for k in list(Gauge)[1:] for r in range(ranks) for s in range(48)):
        metrics.get_gauge(kind, rank).add(second, noise() * 100)
    results = [
        ProcessResult(
            ResultKind.RAISED,
            FailureRole.ROOT_CAUSE,
            "raised",
            "x" * 16_000,
            rank=rank,
            pod="p" * 63,
            last_lines="y" * 9000,
        )
        for rank in range(ranks)
    ]
    summary = RunSummary(0).add_round(48, {"pod": metrics}, True)
    assert len(page.render_final_page(summary, [Round(results)] * 100).encode()) < 1_000_000
