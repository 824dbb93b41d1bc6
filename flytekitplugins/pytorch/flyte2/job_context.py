"""The `JobContext` of a Flyte 2 action."""

import dataclasses
import os
import tempfile
from typing import Any

import flyte
from flyte import storage
from flyte.io import Dir, File
from flyte.models import TaskContext
from flyte.report import Report
from flyte.syncify import syncify

from ..job_context import JobContext, ReportSink, hash_values
from . import filesystem
from .report import ReportTabSink
from .result_files import Flyte2ResultFiles

_LAUNCHES_PER_ATTEMPT = 1000


@dataclasses.dataclass
class Flyte2JobContext(JobContext):
    task: TaskContext = dataclasses.field(default_factory=flyte.ctx)  # It is false outside a task.
    has_report: bool = False
    is_job: bool = False  # False for a plain task or a script that uses `Checkpoints`.
    launch_index: int = 0  # How many earlier plain pods this attempt has had.
    sigterm_spends_retry: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A child rank starts with its own report and call counter."""
        names = {field.name for field in dataclasses.fields(self.task)} - {"report", "data", "_call_counter"}
        return vars(self) | {"task": {name: getattr(self.task, name) for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        task = TaskContext(report=Report(state["task"]["action"].name), **state["task"])
        vars(self).update(state, task=task)

    @property
    def in_pod(self) -> bool:
        return bool(self.task) and self.task.is_in_cluster()

    @property
    def local_directory(self) -> str:
        if not self.task or self.in_pod or storage.is_remote(path := self.task.raw_data_path.path):
            return tempfile.gettempdir()
        os.makedirs(path := os.path.abspath(path.removeprefix("file://")), exist_ok=True)
        return path

    @property
    def remote_prefix(self) -> str:
        return self.task.raw_data_path.path.rstrip("/") + "/"

    @property
    def result_files(self) -> Flyte2ResultFiles:
        return Flyte2ResultFiles(self, self.task.output_path, self.sigterm_spends_retry)

    def create_run_id(self) -> str:
        if not self.in_pod:
            return super().create_run_id()
        return hash_values([self.task.output_path, *self.get_attempt_prefixes()][-1], self.task.action.unique_id_str())

    def create_attempt_id(self) -> str:
        return hash_values(self.create_run_id(), self.task.output_path, str(self.task.attempt_number))

    def create_report_sink(self) -> ReportSink | None:
        return ReportTabSink(self.task.report, self.task.output_path) if self.has_report else None

    def get_attempt_prefixes(self) -> list[str]:
        """Flyte ends each output prefix with the attempt number, counted from 1."""
        if not self.in_pod:
            return []
        parent, _, number = self.task.output_path.rstrip("/").rpartition("/")
        if number != str(self.task.attempt_number + 1):
            return []
        return [f"{parent}/{earlier_number}" for earlier_number in range(int(number), 0, -1)]

    def get_attempt_number(self) -> int:
        return super().get_attempt_number() * _LAUNCHES_PER_ATTEMPT + self.launch_index

    def get_checkpoint_roots(self) -> list[str]:
        """The SDK's own checkpoint is one object, so each root is its sibling."""
        if not (self.task and (paths := self.task.checkpoint_paths)):
            return []
        if not self.in_pod:  # All tasks of a local run share the path, and so do two runs with the same name.
            return [
                f"{paths.checkpoint_path}-sharded/{hash_values(self.task.action.name, str(self.task.run_start_time))}"
            ]
        # Without a previous attempt, its path is two quotation marks.
        prefixes = ((path or "").strip('"') for path in (paths.checkpoint_path, paths.prev_checkpoint_path))
        return [f"{prefix.rstrip('/')}-sharded" for prefix in prefixes if prefix]

    def get_filesystem(self, path: str) -> Any:
        return filesystem.get_filesystem(path) if storage.is_remote(path) else super().get_filesystem(path)

    def upload(self, source: str, destination: str, **options: Any) -> None:
        if not storage.is_remote(destination):
            return super().upload(source, destination)
        syncify(storage.put)(source, destination, recursive=os.path.isdir(source))

    def make_file_output(self, path: str) -> Any:
        """A job uploads a local file that its task returns."""
        if not self.task:
            return super().make_file_output(path)
        return File(path=path) if self.is_job else File.from_local_sync(path)

    def unwrap_path(self, value: Any) -> Any:
        return value.path if isinstance(value, File | Dir) else value

    def download_path(self, value: Any) -> Any:
        return value.download_sync() if isinstance(value, File | Dir) else value
