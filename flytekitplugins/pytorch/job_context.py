"""`JobContext`: what the core needs from a workflow engine's execution of a task."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import pkgutil
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .diagnostics.process_result import ProcessResult

# By the name of each SDK's package. They are strings, because the core does not import a front end.
AMBIENT_CONTEXT_CLASSES = {
    "flytekit": "flytekitplugins.pytorch.flyte.job_context:FlyteJobContext",
    "flyte": "flytekitplugins.pytorch.flyte2.job_context:Flyte2JobContext",
}

type ReportTabs = Sequence[tuple[str, str]]  # The title and the HTML of each tab.


class ResultFiles(Protocol):
    """The files from which the workflow engine reads an attempt's outputs or error."""

    def has_result(self, include_interruption: bool = False, is_poll: bool = False) -> bool:
        """Return whether outputs or an error are stored.

        An interruption counts only with `include_interruption`, because a suspended attempt resumes after one.
        If the store fails, this raises `StorageError`, or with `is_poll` returns False at once.
        """

    def read_failure(self, is_poll: bool = False) -> ProcessResult | None:
        """Return the error that a pod stored before it joined the job."""

    def write_error(self, message: str, cause: ProcessResult, timestamp: float | None = None) -> None: ...

    def delete_errors(self) -> None: ...


class ReportSink(Protocol):
    """The workflow engine's page for a task, on which the run report is one tab."""

    def add_report_tab(self) -> None: ...

    def set_report_html(self, html: str) -> None: ...

    def render_page(self, extra_tabs: ReportTabs) -> str: ...

    def upload_page(self, page: Path) -> None: ...


class JobContext:
    """The defaults are those of a job without a workflow engine. A front end overrides them.

    The launcher pickles the context for its child ranks.
    """

    @property
    def local_directory(self) -> str:
        """A directory on this machine that outlives the ranks."""
        return tempfile.gettempdir()

    @property
    def remote_prefix(self) -> str:
        """A prefix, ending in a slash, that all pods of this attempt can write to."""
        raise NotImplementedError("A job in pods needs a `JobContext` that defines `remote_prefix`.")

    @property
    def result_files(self) -> ResultFiles:
        raise NotImplementedError("A job in pods needs a `JobContext` that defines `result_files`.")

    def create_run_id(self) -> str:
        """Return 32 hex digits. In pods, all pods and attempts of one task execution get the same."""
        return uuid.uuid4().hex

    def create_attempt_id(self) -> str:
        """Return an ID that all pods of one attempt share, and no other pod has."""
        raise NotImplementedError("A job of several pods needs a `JobContext` that defines `create_attempt_id`.")

    def create_report_sink(self) -> ReportSink | None:
        """Return None if the task has no report."""
        return None

    def get_attempt_prefixes(self) -> list[str]:
        """Return the output prefixes of this attempt and of the earlier ones, newest first."""
        return []

    def get_attempt_number(self) -> int:
        """Return a number that is higher whenever the job's rounds are counted from 0 again."""
        return max(0, len(self.get_attempt_prefixes()) - 1)

    def get_metadata_paths(self, name: str) -> list[str]:
        """Return the path of the JSON file `name` in each of `get_attempt_prefixes()`."""
        return [f"{prefix}/{name}.json" for prefix in self.get_attempt_prefixes()]

    def get_checkpoint_roots(self) -> list[str]:
        """Return the checkpoint roots that the engine names: this attempt's, then the previous attempt's."""
        return []

    def get_filesystem(self, path: str) -> Any:
        """Return the fsspec file system for `path`."""
        import fsspec

        return fsspec.url_to_fs(path)[0] if "://" in path else fsspec.filesystem("file", auto_mkdir=True)

    def upload(self, source: str, destination: str, **options: Any) -> None:
        """Copy a local file, or the contents of a local directory, to `destination`."""
        suffix = "/" if os.path.isdir(source) else ""
        self.get_filesystem(destination).put(source + suffix, destination + suffix, recursive=bool(suffix), **options)

    def download(self, source: str, destination: str, is_directory: bool) -> None:
        suffix = "/" if is_directory else ""
        self.get_filesystem(source).get(source + suffix, destination + suffix, recursive=is_directory)

    def make_temporary_directory(self) -> str:
        return tempfile.mkdtemp(dir=self.local_directory)

    def make_file_output(self, path: str) -> Any:
        """Return the value that a task returns to pass the local file `path` to the next task."""
        return Path(path)

    def unwrap_path(self, value: Any) -> Any:
        """Return the path or URL of the engine's file or directory type, and any other value unchanged."""
        return value

    def is_path(self, value: Any) -> bool:
        return isinstance(value, os.PathLike) or self.unwrap_path(value) is not value

    def download_path(self, value: Any) -> Any:
        """Return the engine's file or directory type as a local path, and any other value unchanged."""
        return value


def get_ambient_job_context() -> JobContext:
    """Return the context outside a job. A plain task or a script uses the storage config of its SDK."""
    installed = [name for name in AMBIENT_CONTEXT_CLASSES if sys.modules.get(name) or importlib.util.find_spec(name)]
    imported = [name for name in installed if name in sys.modules]
    if "flyte" in imported and sys.modules["flyte"].ctx():
        imported = ["flyte"]
    return pkgutil.resolve_name(AMBIENT_CONTEXT_CLASSES[(imported or installed)[0]])() if installed else JobContext()


def hash_values(*values: str | None) -> str:
    """Return 32 hex digits, for an ID that several pods derive."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
