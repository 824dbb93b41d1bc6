"""Takes the user's files among a child rank's outputs from flytekit, and leaves their upload to the supervisor."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flytekit import FlyteContextManager
from flytekit.core.context_manager import ExecutionState
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile
from flytekit.utils.asyn import loop_manager

from ..launcher.returned_files import ReturnedFiles, find_instances
from . import outputs
from .context import is_in_pod
from .deck import get_deck_path
from .downloads import SharedDownloads

# With any of these options, the caller of `put_raw_data` chooses the destination.
_DESTINATION_OPTIONS = {"upload_prefix", "file_name", "skip_raw_data_prefix"}


class RankFileAccess(SharedDownloads):
    """Every type transformer uploads through these methods, so this works for outputs of any type."""

    def __init__(self, *args: Any, node_directory: str, returned_files: ReturnedFiles) -> None:
        super().__init__(*args, node_directory=node_directory)
        self.returned_files = returned_files
        self._is_converting_outputs = self._is_lazy = False
        self._random_remote_directories: set[str] = set()
        self._paths_kept_locally: set[Path] = set()

    @contextmanager
    def convert_outputs(self, value: Any) -> Iterator[None]:
        context = FlyteContextManager.current_context()
        returned = list(find_instances(value, (FlyteFile, FlyteDirectory)))
        returned_paths = [
            Path(file.path).resolve()
            for file in returned
            if isinstance(file, FlyteFile) and not self.is_remote(file.path)
        ]
        for directory in (item for item in returned if isinstance(item, FlyteDirectory)):
            returned_paths.append(Path(directory.path).resolve())
            self.returned_files.create_if_missing(returned_paths[-1])
        # In a local run, flytekit does not upload these paths. But a path may be relative or about to be deleted, so
        # this class must see it, and flytekit calls it only in a pod's execution mode.
        self._paths_kept_locally = set() if is_in_pod(context) else set(returned_paths)
        context.execution_state.mode = ExecutionState.Mode.TASK_EXECUTION
        # In that mode flytekit also uploads the decks, which needs a prefix.
        params = context.user_space_params
        params._output_metadata_prefix = params.output_metadata_prefix or str(self.local_sandbox_dir)
        self._is_converting_outputs, self._is_lazy = True, outputs.is_lazy(value)
        try:
            yield
        finally:
            self._is_converting_outputs = False

    def get_random_remote_directory(self) -> str:
        self._random_remote_directories.add(directory := super().get_random_remote_directory())
        return directory

    async def async_put_data(
        self, local_path: Any, remote_path: str, is_multipart: bool = False, **options: Any
    ) -> str:
        if remote_path == get_deck_path(FlyteContextManager.current_context().user_space_params):
            return remote_path  # From `Deck.publish()`. The leader publishes rank 0's decks with the report.
        deferred_destination = self._defer_upload(
            local_path, str(remote_path), remote_path in self._random_remote_directories, options
        )
        return deferred_destination or await super().async_put_data(local_path, remote_path, is_multipart, **options)

    async def async_put_raw_data(self, lpath: Any, *args: Any, **options: Any) -> str:
        has_default_destination = (
            isinstance(lpath, str | os.PathLike) and not args and not set(options) & _DESTINATION_OPTIONS
        )
        deferred_destination = has_default_destination and self._defer_upload(
            lpath, self.get_random_remote_path(str(lpath)), True, options
        )
        return deferred_destination or await super().async_put_raw_data(lpath, *args, **options)

    put_data = loop_manager.synced(async_put_data)
    put_raw_data = loop_manager.synced(async_put_raw_data)

    def _defer_upload(
        self, local_path: Any, destination: str, may_change_destination: bool, options: dict[str, Any]
    ) -> str | None:
        """Record an upload and return its destination, or return None if the data must be uploaded now."""
        if not self._is_converting_outputs or destination.startswith("flyte://"):
            return None
        source = Path(self.strip_file_header(str(local_path))).resolve()
        if not self.returned_files.is_in_output_directory(source):
            if may_change_destination and source in self._paths_kept_locally:
                return self.returned_files.preserve(source, os.path.abspath(self.strip_file_header(str(local_path))))
            # flytekit's own files are already complete, and a generator may overwrite a path that it has yielded.
            if self._is_lazy or source.is_relative_to(Path(self.local_sandbox_dir).resolve()):
                return None
        return self.returned_files.add_upload(source, destination, may_change_destination, **options)
