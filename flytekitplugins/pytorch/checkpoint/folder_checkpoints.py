"""`FolderCheckpoints`: stores what all ranks write to a directory as one checkpoint, and restores it on every node."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..rank_context import get_job_context
from ..report.metrics import Phase
from ..report.recorder import get_recorder
from ..repository.file_index import write_index
from ..repository.files import download_folder, has_folder
from ..repository.layout import CheckpointRepository, MismatchError
from ..repository.manifest import Manifest
from ..repository.packs import StreamingPackWriter
from ..repository.stamps import scan_directory
from ..repository.tracked_directory import TrackedDirectory
from .finder import ReadFiles
from .identity import Access
from .manager import CheckpointManager, validate_step
from .output_history import LoadPurpose
from .save import Contents
from .snapshot import Snapshot


class FolderCheckpoints:
    """Checkpoints in any file format, without a shared disk. Every rank creates one and calls the same methods.

    Args:
        name: Distinguishes the trainings of one task. Only one may have none.
        folder: A path or URL that all nodes can access, instead of the task's own. Later executions resume from it.
        keep: How many complete checkpoints are kept.

    Example:
        checkpoints = FolderCheckpoints()
        if path := checkpoints.load():
            engine.load_checkpoint(path)
        ...
        with checkpoints.saving(step) as path:
            engine.save_checkpoint(path)
    """

    def __init__(self, *, name: str | None = None, folder: str | os.PathLike[str] | None = None, keep: int = 2) -> None:
        self._manager = manager = CheckpointManager(name, folder, keep)
        parent_directory = get_job_context().local_directory
        # All ranks use the same path, because some libraries broadcast rank 0's.
        self._local_directory = Path(
            manager.group.run_on_rank_zero(lambda: tempfile.mkdtemp(prefix="checkpoints-", dir=parent_directory))
        )
        # On each disk, the rank that creates the directory transfers its files. On rank 0's disk, rank 0 has already
        # created it. Rank 0 must be an owner, because frameworks write their files in that rank.
        try:
            self._local_directory.mkdir(parents=True)
            self._owns_local_directory = True
        except FileExistsError:
            self._owns_local_directory = manager.group.rank == 0

    def load(self) -> Path | None:
        """Return a local directory with the latest complete checkpoint's files, or None. The next save deletes it."""
        directory = self._download(LoadPurpose.TRAINING)
        self._manager.output_files.restore_once()
        return directory

    def _download(self, purpose: LoadPurpose, read_more: ReadFiles = lambda *_: None) -> Path | None:
        directory = self._local_directory / "loaded"

        def download(repository: CheckpointRepository, path: str, manifest: Manifest) -> None:
            if not has_folder(manifest):
                raise MismatchError("was saved by `Checkpoints`. Load it with that, or use a new `name`.")
            if self._owns_local_directory:
                self._reset_directory(directory)
                download_folder(repository, path, manifest, directory)
            read_more(repository, path, manifest)

        self._manager.claim(Access.START)
        return directory if self._manager.load(download, lambda _: purpose) else None

    def saving(self, step: int, wait: bool = False) -> AbstractContextManager[Path]:
        """Yield an empty local directory. The files that all ranks write to it in the block become one checkpoint.

        Args:
            step: The number of finished steps.
            wait: Whether to wait for the upload when the block exits. By default it runs in the background.
        """
        return self._save_directory(step, wait, lambda: (None, {}))

    @contextmanager
    def _save_directory(
        self, step: int, wait: bool, take_snapshot: Callable[[], tuple[Snapshot | None, Manifest]]
    ) -> Iterator[Path]:
        """`take_snapshot` is called after the block. It returns any tensors to save, and fields for the manifest."""
        step, directory, group = validate_step(step), self._local_directory / "saving", self._manager.group
        with get_recorder().record_duration(Phase.SAVING):
            self._manager.begin_save(wait)
            group.barrier()  # Some ranks may still be reading the loaded files.
            group.run_on_all_ranks(
                lambda: (
                    self._reset_directory(directory, self._local_directory / "loaded")
                    if self._owns_local_directory
                    else None
                )
            )
            yield directory
            group.barrier()
            if self._manager.trace:
                self._manager.trace.record_step(step, {})
            snapshot, fields = take_snapshot()
            self._manager.save(step, Contents(snapshot, partial(self._upload, directory, fields)), wait)

    def wait(self) -> None:
        """Wait for a background upload, and raise its error if it failed. Call this before the group is destroyed."""
        self._manager.wait()

    @staticmethod
    def _reset_directory(directory: Path, *other_directories: Path) -> None:
        for old_directory in (directory, *other_directories):
            shutil.rmtree(old_directory, ignore_errors=True)
        directory.mkdir()

    def _upload(self, directory: Path, fields: Manifest, path: str) -> tuple[list[str], Manifest]:
        group, repository = self._manager.group, self._manager.repository
        local_names = list(scan_directory(directory)) if self._owns_local_directory else []
        names_by_rank = group.run_on_all_ranks(lambda: local_names)

        def upload_node() -> Any:
            if not self._owns_local_directory:
                return None
            # If several nodes have a file of one name, the node with the lowest rank uploads it.
            taken_names = {name for names in names_by_rank[: group.rank] for name in names}
            writer = StreamingPackWriter(self._manager.sequence_number, repository, path)
            index = TrackedDirectory(directory).capture(writer, ignored_paths=taken_names).index
            writer.wait()
            shutil.rmtree(directory, ignore_errors=True)
            return write_index(repository, path, f"folder-{group.rank}.json", index), list(index.pack_sizes)

        locations, packs = zip(*filter(None, group.run_on_all_ranks(upload_node)), strict=True)
        return [name for name, _ in locations], fields | {
            "folder": locations,
            "packs": sorted(set().union(*packs)),
        }
