"""The `JobContext` of a flytekit task execution."""

import os
import uuid
from typing import Any

from flytekit import FlyteContext, FlyteContextManager, FlyteDirectory, FlyteFile

from ..job_context import JobContext, ReportSink, hash_values
from .context import get_checkpoint_prefixes, is_in_pod
from .deck import DeckSink
from .result_files import FlyteResultFiles


class FlyteJobContext(JobContext):
    def __init__(self, context: FlyteContext | None = None, has_deck: bool = False) -> None:
        """Without `context`, each method uses flytekit's current context."""
        self._fixed_context, self._has_deck = context, has_deck

    def __reduce__(self) -> tuple[Any, ...]:
        return FlyteJobContext, ()  # A child rank builds its own flytekit context: see `ContextSnapshot`.

    @property
    def _context(self) -> FlyteContext:
        return self._fixed_context or FlyteContextManager.current_context()

    @property
    def _output_prefix(self) -> str:
        return self._context.user_space_params.output_metadata_prefix

    @property
    def local_directory(self) -> str:
        return str(self._context.file_access.local_sandbox_dir)

    @property
    def remote_prefix(self) -> str:
        return self._context.file_access.raw_output_prefix

    @property
    def result_files(self) -> FlyteResultFiles:
        return FlyteResultFiles(self, self._output_prefix)

    def create_run_id(self) -> str:
        if not is_in_pod(self._context):
            return uuid.uuid4().hex
        first_attempt_prefix = [self._output_prefix, *self.get_attempt_prefixes()][-1]
        execution = (os.environ.get(f"FLYTE_INTERNAL_EXECUTION_{name}") for name in ("PROJECT", "DOMAIN", "ID"))
        return hash_values(first_attempt_prefix, _get_map_index(), *execution)

    def create_attempt_id(self) -> str:
        return hash_values(self.create_run_id(), self._output_prefix, os.environ.get("FLYTE_ATTEMPT_NUMBER"))

    def create_report_sink(self) -> ReportSink | None:
        return DeckSink(self._context) if self._has_deck else None

    def get_attempt_prefixes(self) -> list[str]:
        """Flyte ends each output prefix with the attempt number."""
        parent, _, attempt = (self._output_prefix or "").rstrip("/").rpartition("/")
        if attempt != os.environ.get("FLYTE_ATTEMPT_NUMBER"):
            return []
        return [f"{parent}/{number}" for number in range(int(attempt), -1, -1)]

    def get_metadata_paths(self, name: str) -> list[str]:
        return super().get_metadata_paths(name + _get_map_index())  # The items of a map task can share one prefix.

    def get_checkpoint_roots(self) -> list[str]:
        # A sibling of flytekit's checkpoint directory, whose `read` rejects more than one file.
        return [f"{prefix.rstrip('/')}-sharded" for prefix in get_checkpoint_prefixes(self._context) if prefix]

    def get_filesystem(self, path: str) -> Any:
        filesystem = self._context.file_access.get_filesystem_for_path(path)
        filesystem.invalidate_cache()  # Other processes change the listings.
        return filesystem

    def upload(self, source: str, destination: str, **options: Any) -> None:
        self._context.file_access.put_data(source, destination, is_multipart=os.path.isdir(source), **options)

    def download(self, source: str, destination: str, is_directory: bool) -> None:
        self._context.file_access.get_data(source, destination, is_multipart=is_directory)

    def make_file_output(self, path: str) -> FlyteFile:
        return FlyteFile(path)

    def unwrap_path(self, value: Any) -> Any:
        # Using an input as a path would download it to this pod's disk.
        return (value.remote_source or value.path) if isinstance(value, FlyteDirectory | FlyteFile) else value


def _get_map_index() -> str:
    """Return the index of this item of a map task, or "" outside a map task."""
    return os.environ.get(os.environ.get("BATCH_JOB_ARRAY_INDEX_VAR_NAME", ""), "")
