"""Keeps the run report up to date. A thread renders and uploads it, so a slow or failing store never blocks the job."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..diagnostics.root_cause import Round
from ..job_context import JobContext, ReportSink, ReportTabs
from ..log import log
from ..storage import read_json, write_json
from .metrics import Metrics
from .summary import RunSummary

TAB_TITLE = "PyTorch run"
_MAX_PUBLISH_INTERVAL_SECONDS = 10.0
_FINAL_PUBLISH_TIMEOUT_SECONDS = 10.0
_MAX_CPU_SHARE = 0.1


@dataclass
class _RoundMetrics:
    number: int
    shape: str
    start_time: float
    end_time: float | None = None
    json_by_pod: dict[str, str] = field(default_factory=dict)  # Each pod's latest metrics. Only the thread parses them.
    in_process_metrics: Metrics = field(default_factory=Metrics)  # Those of a rank that runs in this process.


class ReportPublisher:
    def __init__(self, job_context: JobContext, task_name: str, in_pod: bool) -> None:
        self.get_rank_zero_tabs: Callable[[], ReportTabs] = list
        self._job_context, self._task_name, self._in_pod = job_context, task_name, in_pod
        self._sink = job_context.create_report_sink()
        self.has_sink = self._sink is not None  # Whether the ranks must record metrics, also after `disable`.
        self._clock_offset = time.time() - time.monotonic()
        self._start_time = self._get_time()
        self._base_summary: RunSummary | None = None  # Covers the rounds before `_rounds`. None until it is loaded.
        self._rounds: list[_RoundMetrics] = []
        self._round_results: Sequence[Round] = []
        self._lock, self._finished = threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._has_warned = self._has_result = False

    def disable(self) -> None:
        """Publish nothing from this process. Only the leader publishes, or rank 0 under an external launcher."""
        self._sink = None

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        if self._sink is None or self._thread:
            return
        self._sink.add_report_tab()
        self._page_path = Path(self._job_context.local_directory, f"deck-{uuid.uuid4().hex[:8]}.html").absolute()
        self._summary_paths = self._job_context.get_metadata_paths("report") if self._in_pod else []
        if not self._in_pod:
            log.warning("The report of %s is kept up to date at %s", self._task_name, self._page_path.as_uri())
        self._thread = threading.Thread(target=self._run, args=(self._sink,), name="flyte-pytorch-deck", daemon=True)
        self._thread.start()

    def update_rounds(
        self, results: Sequence[Round], current_round: int, shape: str, pods: Mapping[str, tuple[int, str]]
    ) -> None:
        """Record the `results` of finished rounds. `current_round` is -1 between rounds.

        `pods` maps each pod's name to its round number and its metrics as JSON.
        """
        if self._sink is None:
            return
        latest = self._rounds[-1] if self._rounds else None
        if latest and latest.end_time is None:
            updates = {pod: data for pod, (round, data) in pods.items() if round == latest.number and data}
            latest.json_by_pod = {
                pod: data for pod in pods if (data := updates.get(pod) or latest.json_by_pod.get(pod))
            }
            latest.end_time = None if latest.number == current_round else self._get_time()
        if current_round >= 0 and not (latest and latest.number == current_round):
            # The first round of a single pod has not waited for other pods, so it starts with the job.
            start_time = self._get_time() if latest or len(pods) > 1 else self._start_time
            self._rounds.append(_RoundMetrics(current_round, shape, start_time))
        self._round_results = list(results)

    def add_metrics(self, metrics: Metrics) -> None:
        """Add the metrics of a rank that runs in this process."""
        with self._lock:
            self._rounds[-1].in_process_metrics.merge(metrics)

    def finish(self, results: Sequence[Round] | None) -> None:
        """Publish the last page, waiting at most `_FINAL_PUBLISH_TIMEOUT_SECONDS` for the upload.

        Without `results`, the job goes on under another leader.
        """
        if self._finished.is_set():
            return
        self.start()
        with self._lock:
            self._round_results, self.get_rank_zero_tabs, self._has_result = (
                results or self._round_results,
                list,
                bool(results),
            )
            if self._rounds and (self._rounds[-1].end_time is None or (results and results[-1].world_shape)):
                self._rounds[-1].end_time = self._get_time()  # Uploading the outputs counts as part of the round.
            self._finished.set()
        if self._thread and (sink := self._sink):
            self._thread.join(_FINAL_PUBLISH_TIMEOUT_SECONDS)
            if self._thread.is_alive():
                self._log_errors(lambda: self._render_report(sink))

    def _get_time(self) -> float:
        """Return the wall-clock time, derived from the monotonic clock so that it never jumps."""
        return time.monotonic() + self._clock_offset

    def _run(self, sink: ReportSink) -> None:
        while True:
            is_final = self._finished.is_set()
            start_cpu_time = time.thread_time()
            self._log_errors(self._load_base_summary)
            self._log_errors(lambda: self._publish(sink))
            if is_final:
                return
            interval = min(_MAX_PUBLISH_INTERVAL_SECONDS, 1 + (self._get_time() - self._start_time) / 5)
            self._finished.wait(max(interval, (time.thread_time() - start_cpu_time) / _MAX_CPU_SHARE))

    def _log_errors(self, operation: Callable[[], object]) -> None:
        """Call `operation`, and log only the first exception of the job."""
        try:
            operation()
        except Exception as error:
            if not self._has_warned:
                log.warning("The report could not be updated, and the job continues: %r", error)
            self._has_warned = True

    @cached_property
    def _filesystem(self) -> Any:
        return self._job_context.get_filesystem(self._summary_paths[0])

    def _load_base_summary(self) -> None:
        """Load the `report.json` of this attempt, which a restarted leader finds, or else of the latest earlier one."""
        if self._base_summary is None:
            stored = next(filter(None, (read_json(self._filesystem, path) for path in self._summary_paths)), None)
            self._base_summary = RunSummary.from_dict(stored) if stored else RunSummary(self._start_time)

    def _render_report(self, sink: ReportSink) -> RunSummary:
        from . import page  # Imported here, so that a task without a report does not import Jinja.

        with self._lock:
            summary, now, shape = self._base_summary or RunSummary(self._start_time), self._get_time(), None
            for round in list(self._rounds):
                end_time = round.end_time  # Read before the metrics, because the last metrics are set before it.
                pods = {pod: Metrics.from_json(data) for pod, data in round.json_by_pod.items()}
                summary = summary.add_wait(round.start_time)
                summary = summary.add_round(end_time or now, pods or {"": round.in_process_metrics}, bool(end_time))
                shape = None if end_time else round.shape
                if end_time and self._base_summary is not None and round is not self._rounds[-1]:
                    self._base_summary = summary
                    del self._rounds[0]
            summary = summary if shape else summary.add_wait(max(now, summary.end_time))
            if self._has_result:
                sink.set_report_html(page.render_final_page(summary, self._round_results))
            else:
                sink.set_report_html(page.render_running_page(summary, self._round_results, shape))
            return summary

    def _publish(self, sink: ReportSink) -> None:
        summary, temporary_path = self._render_report(sink), self._page_path.with_suffix(".tmp")
        temporary_path.write_text(sink.render_page(self.get_rank_zero_tabs()), "utf-8", errors="backslashreplace")
        os.replace(temporary_path, self._page_path)  # A browser never reads a partial page.
        if self._in_pod:
            sink.upload_page(self._page_path)
        if self._summary_paths and self._base_summary is not None:
            write_json(self._filesystem, self._summary_paths[0], summary.to_dict())
