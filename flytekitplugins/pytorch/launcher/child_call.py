"""What a child rank runs: the front end's entrypoint, with metrics sampling around it."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from ..errors import ErrorKind
from ..job_context import JobContext, ReportTabs
from ..rank.files import RankFiles
from ..rank_context import get_rank_context
from ..report.metrics import Metrics
from ..report.sampler import sample_metrics
from ..world import World
from .entrypoint import ChildEntrypoint
from .output_directories import NodeDirectories, Upload


@dataclass(frozen=True)
class ChildCall:
    """The supervisor pickles this, and each child rank calls it."""

    entrypoint: ChildEntrypoint
    job_context: JobContext
    classify_error: Callable[[BaseException], ErrorKind]
    directories: NodeDirectories
    has_report: bool

    def __call__(self, world: World, files: RankFiles) -> None:
        context = get_rank_context()
        context.job_context, context.classify_error = self.job_context, self.classify_error
        context.supervised_pid = os.getpid()
        with self.entrypoint.enter_rank(world, self.directories):
            try:
                with self._sample_metrics(world, files):
                    result = self.entrypoint.call(world)
            except BaseException:
                with suppress(OSError):  # A full disk must not replace the error that it caused.
                    self._send_result(None, world, files)
                raise
            self._send_result(result, world, files)

    def _sample_metrics(self, world: World, files: RankFiles) -> AbstractContextManager[None]:
        sent_tabs: ReportTabs = []

        def send(metrics: Metrics) -> None:
            nonlocal sent_tabs
            files.write_metrics(metrics)
            if world.rank == 0 and (tabs := self.entrypoint.get_report_tabs()) != sent_tabs:
                files.write_report_tabs(tabs)
                sent_tabs = tabs

        return sample_metrics(world, files.read_spec().round_start_time, send) if self.has_report else nullcontext()

    def _send_result(self, result: tuple[Any, Sequence[Upload]] | None, world: World, files: RankFiles) -> None:
        if world.rank == 0:
            files.write_report_tabs(self.entrypoint.get_report_tabs())
            files.write_return_value(result)
