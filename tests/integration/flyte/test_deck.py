"""The run report, from real jobs."""

import html
import json
import re
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from fake_cluster import parametrize_topologies
from tasks import faults, reports
from tasks.common import read_markers, with_topology
from torch.optim.optimizer import _global_optimizer_post_hooks

from flytekitplugins.pytorch import log_metrics
from flytekitplugins.pytorch.flyte.deck import DeckSink
from flytekitplugins.pytorch.report.metrics import Gauge, Phase
from flytekitplugins.pytorch.report.summary import RunSummary


def extract_text(deck):
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", deck).split()))


def read_deck_text(job):
    with suppress(FileNotFoundError):
        return extract_text(job.read("deck.html").decode(errors="ignore"))
    return ""


def get_points(summary, name):
    return [(bucket.x, bucket.mean) for bucket in summary.metrics.series[name].get_buckets()]


def test_failed_job_has_a_report_with_escaped_text(submit):
    job = submit(with_topology(faults.inject_fault, "2x2"), {"fault": "markup", "rank": 3}).start()
    job.get_failure()
    report = job.read("deck.html").decode().partition('class="pytorch-run"')[2].rpartition("</details>")[0]
    for text in ("Failed", "shape 2x2", "torch 2.", "worker-0", "MiB", "<svg", "ranks 0-2 in barrier"):
        assert text in report
    assert "&lt;script&gt;alert(" in report
    assert "&lt;b&gt;last output" in report
    assert not re.search("<script|<b>|https?:", report)


@pytest.mark.parametrize("shape", ["1x1", "2x1"])
def test_leader_publishes_the_report_during_the_job(submit, tmp_path, bucket, shape):
    job = submit(with_topology(reports.train_with_pause, shape), {"directory": str(tmp_path)}, bucket=bucket)
    last_rank = int(shape[0]) - 1
    job.start().run_until(lambda: len(read_markers(tmp_path, "paused")) == last_rank + 1, "the pause")
    expected = [
        "Running",
        "Step of 100 40 ",
        "ago step 30",
        "from rank 0",
        f"<b>rank {last_rank}</b> 40",
        "Memory, GiB",
    ]
    job.run_until(lambda: all(text in read_deck_text(job) for text in expected), "an up-to-date page")
    assert re.search(r"Steps per second [\d.]+ Time left [\d.]+ (s|min)", read_deck_text(job))
    assert bucket.files.info(f"{job.outputs}/deck.html")["ContentType"] == "text/html"
    (tmp_path / "go").touch()
    assert job.get_outputs() == 100
    assert re.search("Succeeded .* Step of 100 100 .* Last checkpoint step 100 .* from rank 0", read_deck_text(job))
    assert "from rank 1" not in read_deck_text(job)


def test_local_run_logs_the_page_path_and_removes_hooks(caplog):
    reports.take_optimizer_steps(style="plain")
    assert "Step 7 " in extract_text(Path(re.search("file://(.*)", caplog.text)[1]).read_text())
    assert not _global_optimizer_post_hooks


def test_publishing_error_does_not_fail_the_job(monkeypatch, caplog):
    monkeypatch.setattr(DeckSink, "render_page", lambda *_: 1 / 0)
    reports.take_optimizer_steps(style="plain")
    assert caplog.text.count("could not be updated") == 1


@pytest.mark.parametrize("style", ["two optimizers", "accumulation", "manual resume", "after a break"])
def test_steps_are_counted_from_the_optimizer(summaries, style):
    reports.take_optimizer_steps(style=style)
    assert summaries[0].step == 7


def check_restart_summary(summary):
    assert (summary.step, summary.restart_steps, summary.last_checkpoint[0]) == (40, {"loss": [11]}, 10)
    assert [bucket.finite_count for bucket in summary.metrics.series["loss"].get_buckets()][::10] == [2, 4, 4, 2]
    # 19 of the 29 timed steps of the second round repeat earlier ones.
    assert summary.phase_seconds[Phase.REPEATED_TRAINING] >= 19 * 0.05
    assert summary.phase_seconds[Phase.TRAINING] >= 39 * 0.05
    assert {Phase.STARTING, Phase.SAVING, Phase.LOADING} <= set(summary.phase_seconds)
    assert sorted(summary.metrics.gauges[Gauge.MEMORY]) == [0, 1]


def test_report_continues_across_rounds(summaries, tmp_path):
    start_time = time.time()
    ids = with_topology(reports.train_with_one_kill, "1x2", max_restarts=1)(directory=str(tmp_path))
    [summary] = summaries
    check_restart_summary(summary)
    assert summary.duration == pytest.approx(summary.end_time - start_time, rel=0.02)
    assert json.loads(ids) == [(tmp_path / "died").read_text()] * 2


def test_report_and_run_id_continue_across_retries(submit, tmp_path):
    task, inputs = with_topology(reports.train_with_one_kill, "2x1"), {"directory": str(tmp_path)}
    first = submit(task, inputs).start()
    assert first.get_failure().retryable
    retry = submit(task, inputs, previous=first).start()
    assert json.loads(retry.get_outputs()) == [(tmp_path / "died").read_text()] * 2
    check_restart_summary(summary := RunSummary.from_json(retry.read("report.json")))
    assert summary.phase_seconds[Phase.WAITING] > 0


@parametrize_topologies("1x1", "1x2")
def test_run_id_differs_between_executions(run_task, shape):
    first, second = (json.loads(run_task(with_topology(reports.get_run_ids, shape))) for _ in range(2))
    assert (len(set(first)), len({*first, *second})) == (1, 2)
    assert re.fullmatch("[0-9a-f]{32}", first[0])


@pytest.mark.parametrize("slow", [[1], []])
def test_slow_rank_is_reported(summaries, capfd, slow):
    with_topology(reports.train_with_slow_rank, "1x2")(slow_rank=[*slow, -1][0])
    assert [slow_rank.rank for slow_rank in summaries[0].slow_ranks] == slow
    assert "Failed to write" not in capfd.readouterr().out


def test_step_hooks_work_with_torch_compile(summaries):
    with_topology(reports.train_compiled, "1x1", max_restarts=1)()
    assert sum(bucket.finite_count for bucket in summaries[0].metrics.series["loss"].get_buckets()) == 3


@pytest.mark.thorough
def test_million_points_keep_spike_and_nan(summaries):
    reports.log_million_points()
    buckets = summaries[0].metrics.series["loss"].get_buckets()
    assert [
        sum(s.finite_count for s in buckets),
        sum(s.non_finite_count for s in buckets),
        max(s.maximum for s in buckets),
    ] == [999_999, 1, 5000]


@pytest.mark.parametrize("shape", ["1x1", pytest.param("1x2", marks=pytest.mark.thorough)])
def test_lightning_metrics_reach_the_report(summaries, tmp_path, shape):
    with_topology(reports.train_with_lightning, shape)(directory=str(tmp_path))
    summary, steps = summaries[0], 16 // int(shape[-1])
    assert (summary.step, summary.total_steps) == (steps, steps)
    assert get_points(summary, "next step") == [(step, step) for step in range(1, steps + 1)]
    assert get_points(summary, "validated at") == [(steps / 2, steps / 2), (steps, steps)]
    assert get_points(summary, "once") == [(3, 7)]


@pytest.mark.frameworks
def test_transformers_metrics_reach_the_report(summaries, tmp_path):
    with_topology(reports.train_with_transformers, "1x1", max_restarts=1)(directory=str(tmp_path))
    [summary] = summaries
    assert (
        [x for x, _ in get_points(summary, "loss")],
        summary.step,
        summary.total_steps,
        summary.last_checkpoint[0],
    ) == (
        [2, 4, 6],
        6,
        6,
        6,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.5,), "a dict with string keys"),
        (({"loss": "high"},), "`loss` must be a number"),
        (({"loss": torch.ones(2)},), r"shape \(2,\)\. Log its `\.mean"),
        (({"loss": 1}, -1), "`step` must be an integer"),
    ],
)
def test_invalid_metric_is_rejected_without_a_deck(arguments, message):
    with pytest.raises(ValueError, match=message):
        log_metrics(*arguments)


def read_traces(message):
    directory = Path(re.search(r"`output_folder\(\)` is in (\S+)", message)[1])
    return {str(file.relative_to(directory)): file.read_text() for file in directory.rglob("*.json")}


@parametrize_topologies("1x1", "2x2")
def test_failed_job_uploads_output_directory(request, run_task, submit, shape):
    task = with_topology(reports.write_traces, shape)
    if "local" in request.node.name:
        with pytest.raises(ValueError, match="the root cause") as failure:
            run_task(task)
        message = str(failure.value)
    else:
        message = submit(task).start().get_failure().message
    assert read_traces(message) == {f"traces/{rank}.json": "a trace" for rank in range(int(shape[0]) ** 2)}


def test_preempted_job_uploads_output_directory(submit, tmp_path, set_constant):
    set_constant("supervisor.restart_limits.MAX_POD_REPLACEMENTS", 0)
    job = submit(with_topology(reports.write_traces, "2x1"), {"directory": str(tmp_path)}).start()
    job.run_until(lambda: len(read_markers(tmp_path, "written")) == 2, "both traces")
    job.drain(0)
    assert sorted(read_traces(job.get_failure().message)) == ["traces/0.json", "traces/1.json"]
