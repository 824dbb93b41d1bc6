"""`CheckpointFinder`: selects a checkpoint in the store or in memory, and falls back after corruption."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from ..log import log
from ..repository.discovery import StepSelector
from ..repository.layout import CheckpointRepository, MismatchError, is_newer
from ..repository.lease import Writer
from ..repository.manifest import CorruptionError, Manifest
from .best import BestCheckpoint
from .group import CheckpointGroup
from .stager import Stager

type ReadFiles = Callable[[CheckpointRepository, str, Manifest], None]


class LoadedCheckpoint(NamedTuple):
    path: str
    manifest: Manifest
    is_only_in_memory: bool


class CheckpointFinder:
    """All ranks call each method."""

    def __init__(
        self,
        repository: CheckpointRepository,
        best: BestCheckpoint,
        stager: Stager,
        group: CheckpointGroup,
        writer: Writer,
    ) -> None:
        self._repository, self._best, self._stager, self._group, self._writer = repository, best, stager, group, writer
        self.corrupt_paths: dict[str, str] = {}

    def load_first_intact(
        self, repository: CheckpointRepository, read: ReadFiles, discard: Callable[[], None], step: StepSelector
    ) -> LoadedCheckpoint | None:
        """`discard` undoes a `read` of a corrupt checkpoint."""
        is_own = repository is self._repository

        def find_path() -> str | None:
            if step is None:
                return repository.find_latest(self.corrupt_paths)
            if isinstance(step, int):
                return repository.find_step(step)
            return (self._best if is_own else BestCheckpoint(repository)).find_path()

        self._stager.wait_for_slots()
        while True:
            path = self._group.run_on_rank_zero(find_path)
            snapshot = self._find_newer_snapshot(path) if step is None and is_own else None
            path, manifest = snapshot or (path, None)
            if not path:
                break
            if manifest := self._try_loading(repository, path, manifest, read):
                return LoadedCheckpoint(path, manifest, bool(snapshot))
            discard()
            if step is not None:
                raise RuntimeError(f"The checkpoint {path} is corrupt: {self.corrupt_paths[path]}")
            if self._group.rank == 0:
                log.warning(
                    "The checkpoint %s is corrupt (%s). Trying the previous one.", path, self.corrupt_paths[path]
                )
        if self.corrupt_paths and step is None:
            details = "".join(f"\n  {path}: {reason}" for path, reason in self.corrupt_paths.items())
            raise RuntimeError(
                f"All checkpoints are corrupt. To start from scratch, delete them or use a new `name`.{details}"
            )
        return None

    def read_latest_manifest(self) -> Manifest | None:
        """Return that of the checkpoint which a load will try first."""
        path, manifest = self._group.run_on_rank_zero(lambda: next(self._repository.iterate_manifests(), (None, None)))
        return (self._find_newer_snapshot(path) or (path, manifest))[1]

    def _find_newer_snapshot(self, stored_path: str | None) -> tuple[str, Manifest] | None:
        """Return what an earlier round has left in memory and not in the store."""

        def is_usable(path: str, manifest: Manifest) -> bool:
            is_earlier_round = manifest["writer"] != self._writer.to_dict()
            return is_earlier_round and is_newer(path, stored_path) and path not in self.corrupt_paths

        return self._stager.find_newest(is_usable)

    def _try_loading(
        self, repository: CheckpointRepository, path: str, snapshot_manifest: Manifest | None, read: ReadFiles
    ) -> Manifest | None:
        manifest: Manifest = {}

        def read_and_check() -> str:
            try:
                manifest.update(snapshot_manifest or repository.read_manifest(path))
                cleanups.enter_context(self._stager.prepare_load(path, manifest))
                read(repository, path, manifest)
            except CorruptionError as error:
                return str(error)
            except MismatchError as error:
                raise ValueError(f"The checkpoint {path} {error}") from None
            return ""

        with ExitStack() as cleanups:
            corruption = next(filter(None, self._group.run_on_all_ranks(read_and_check)), "")
        if corruption:
            self.corrupt_paths[path] = corruption
        return None if corruption else manifest
