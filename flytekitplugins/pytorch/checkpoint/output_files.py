"""`OutputFiles`: makes each node's output directory part of a training's checkpoints."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from ..api.output_folder import find_node_paths
from ..api.world import get_world
from ..node_paths import NodePaths
from ..rank_context import get_rank_context
from ..repository import copies, output_layout
from ..repository.file_index import FileIndex, read_indexes, write_index
from ..repository.layout import CheckpointRepository
from ..repository.manifest import Manifest
from ..repository.packs import StagingPackWriter
from ..repository.stamps import delete_unchanged_files, has_entries, list_relative_paths
from ..repository.tracked_directory import Capture, DirectoryRestoration
from ..serialization import JsonModel
from .group import CheckpointGroup
from .node_rendezvous import run_if_all_arrive
from .open_files import OpenFiles
from .output_history import LoadPurpose, OutputHistory

CLOSE_TIMEOUT_SECONDS = 3.0  # For a file that another thread is writing.
LOOP_EXIT_TIMEOUT_SECONDS = 2.0  # For the node's other ranks after a `break`, which may also be an exception.


class _LoopExit(StrEnum):
    NONE = auto()
    EMPTY = auto()  # The directory was empty when this rank left the loop.
    CAPTURED = auto()  # The node's ranks left the loop together, and the directory was captured then.
    APART = auto()


@dataclass
class _RankReport(JsonModel):
    is_used: bool = False
    open_files: OpenFiles = field(default_factory=OpenFiles)
    loop_exit: _LoopExit = _LoopExit.NONE
    has_run_later_code: bool = False


@dataclass
class _NodeCapture:
    capture: Capture
    writer: StagingPackWriter
    superseded_paths: list[str]


class OutputFiles:
    """The first rank of each node transfers its files. A method is a collective unless it says otherwise."""

    def __init__(
        self, group: CheckpointGroup, histories: dict[NodePaths, OutputHistory], training_directory: str
    ) -> None:
        self._group, self.paths = group, find_node_paths()  # None where `output_folder()` does not work.
        paths = self.paths or NodePaths(Path())
        self._history = histories.setdefault(paths, OutputHistory(paths)) if self.paths else OutputHistory(paths)
        self._training = self._history.get_training(training_directory)
        ranks_by_key: dict[str, list[int]] = {}
        for rank, key in enumerate(group.run_on_all_ranks(lambda: f"{get_world().node_rank} {self.paths}")):
            ranks_by_key.setdefault(key, []).append(rank)
        self._ranks_by_node = list(ranks_by_key.values())
        self._node = next(node for node, ranks in enumerate(self._ranks_by_node) if group.rank in ranks)
        self._node_ranks = self._ranks_by_node[self._node]
        self._is_first_of_node = group.rank == self._node_ranks[0]
        self._restoration: DirectoryRestoration | None = None
        self._stored: dict[str, Any] = {}  # The manifest's "output", if it is to be restored.
        self._node_capture: _NodeCapture | None = None
        self._pending_fields: dict[str, Any] | None = None  # For the manifest of the save that is under way.
        self._loop_exit, self._has_run_later_code = _LoopExit.NONE, False

    @property
    def is_restored_late(self) -> bool:
        """Whether the loaded files include the effects of the code after the loop."""
        return bool(self._stored.get("is_late"))

    def download(self, repository: CheckpointRepository, path: str, manifest: Manifest, purpose: LoadPurpose) -> None:
        """Fetch this node's files for `restore`, without changing the directory. This is not a collective."""
        stored = manifest.get("output", {})
        if not (self.paths and self._history.should_restore(self._training, purpose, stored.get("position", 0))):
            return
        self._stored = stored
        if not (stored and self._is_first_of_node):
            return
        is_same_layout = stored["ranks"] == self._ranks_by_node
        locations = stored["indexes"][self._node :][:1] if is_same_layout else stored["indexes"]
        indexes = [
            output_layout.drop_superseded(index, stored["superseded"])
            for index in read_indexes(repository, path, locations)
        ]
        index = indexes[0] if is_same_layout else output_layout.redistribute(indexes, self._ranks_by_node, self._node)
        self._restoration = DirectoryRestoration(self._training.tracked, repository, path, index)
        with get_rank_context().pause_stall_detection():
            self._restoration.download(self.paths.scratch)

    def forget_download(self) -> None:
        """This is not a collective."""
        if self._restoration:
            self._restoration.discard()
        self._restoration, self._stored = None, {}

    def record_start(self) -> None:
        """Call this where a restart would restore the files. This is not a collective."""
        is_used = self.paths is not None and has_entries(self.paths.output)
        self._training.initially_open_paths = self._history.finder.list_paths() if is_used else set()
        if is_used and self._is_first_of_node:
            self._training.initial_paths.update(list_relative_paths(self._history.paths.output))

    def restore_once(self) -> None:
        """Call this after a load that no loop has made."""
        if not self._training.has_loaded or (self._stored and not self._training.has_restored):
            self.restore()

    def restore(self) -> None:
        """Restore the files that `download` has selected. A later call undoes the changes that were made since."""
        self.record_start()
        if not self._stored:
            return
        finder, self._training.has_restored = self._history.finder, True
        self._history.position = self._stored["position"]
        reports = self._group.run_on_all_ranks(lambda: finder.flush().mapped_paths)
        mapped_paths = {path for rank in self._node_ranks for path in reports[rank]}
        positions = self._group.run_on_all_ranks(lambda: self._install(mapped_paths))[self._node_ranks[0]]
        # A file's end must not move before all ranks have found it.
        self._group.run_on_all_ranks(lambda: finder.seek(positions.get(str(self._group.rank), {})))

    def _install(self, mapped_paths: set[str]) -> dict[str, dict[str, int]]:
        """Return the stored positions of each rank's open files."""
        if not (restoration := self._restoration):
            return {}
        history, index = self._history, restoration.index
        # Another training's checkpoint may have had files that did not exist yet, or were on another node.
        stale_paths = history.restored_stamps.keys() - index.entries.keys()
        with get_rank_context().pause_stall_detection():
            restoration.download(history.paths.scratch, mapped_paths)
            delete_unchanged_files(history.paths.output, history.restored_stamps, stale_paths)
            restoration.install(index.deleted, mapped_paths)
        self._training.initial_paths.update(index.deleted)
        stamps = history.restored_stamps = self._training.tracked.stored.stamps
        copy_paths = stamps.keys() & index.metadata["copies"]
        copies.write_copies(history.paths, {path: stamps[path] for path in copy_paths})
        return index.metadata.get("positions", {})

    def capture_at_loop_exit(self, token: str, sequence_number: int) -> None:
        """Call this before the code after a loop, if the checkpoint is saved later. This is not a collective."""
        if not self.paths:
            return
        is_used = self._is_used()
        has_met = run_if_all_arrive(
            self.paths.scratch / f"loop-exit-{token}",
            self._group.rank,
            self._node_ranks,
            _RankReport(is_used, self._history.finder.flush() if is_used else OpenFiles()).to_dict(),
            LOOP_EXIT_TIMEOUT_SECONDS * is_used,
            lambda reports: self._capture_node(list(map(_RankReport.from_dict, reports)), sequence_number),
        )
        self._loop_exit = _LoopExit.CAPTURED if has_met else _LoopExit.APART if is_used else _LoopExit.EMPTY

    def end_code_after_loop(self) -> bool:
        """Return whether a capture would now include effects of that code. This is not a collective."""
        self._has_run_later_code = self._loop_exit in (_LoopExit.EMPTY, _LoopExit.APART) and self._is_used()
        return self._has_run_later_code

    def _is_used(self) -> bool:
        training = self._training
        return self.paths is not None and (
            has_entries(self.paths.output) or bool(training.initial_paths or training.tracked.stored.index.entries)
        )

    def capture(self, sequence_number: int, is_new_step: bool) -> None:
        """Copy what has changed, so that the program may continue while `upload` runs."""
        history, self._training.has_saved, self._pending_fields = self._history, True, None
        self.forget_download()
        if not history.should_save(self._training):
            self._training.tracked.stored = Capture(FileIndex(), {})  # Its packs will be pruned.
            return
        history.position, history.has_progressed = history.position + is_new_step, history.has_progressed or is_new_step
        reports = list(map(_RankReport.from_dict, self._group.run_on_all_ranks(lambda: self._flush().to_dict())))
        if not any(report.is_used for report in reports):
            return

        def capture_node() -> bool:
            node_reports = [reports[rank] for rank in self._node_ranks]
            exits = {report.loop_exit for report in node_reports}
            if not self._is_first_of_node or exits == {_LoopExit.CAPTURED}:
                return False
            if exits == {_LoopExit.EMPTY}:
                self._node_capture = None
                return False
            self._capture_node(node_reports, sequence_number)
            return any(report.has_run_later_code for report in node_reports)

        is_late = any(self._group.run_on_all_ranks(capture_node))
        self._pending_fields = {"ranks": self._ranks_by_node, "is_late": is_late, "position": history.position}

    def _flush(self) -> _RankReport:
        report = _RankReport(self._is_used(), OpenFiles(), self._loop_exit, self._has_run_later_code)
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        while report.is_used:
            report.open_files = self._history.finder.flush()
            # After the loop, no writer has to continue.
            is_in_loop = self._loop_exit is _LoopExit.NONE
            if not (
                problem := is_in_loop and _explain_open_files(report.open_files, self._training.initially_open_paths)
            ):
                break
            if time.monotonic() > deadline:
                raise ValueError(problem)
            time.sleep(0.01)
        return report

    def _capture_node(self, reports: Sequence[_RankReport], sequence_number: int) -> None:
        paths, training = self._history.paths, self._training
        writer = StagingPackWriter(sequence_number, paths.scratch)
        mapped_paths = {path for report in reports for path in report.open_files.mapped_paths}
        try:
            # Only here, because a rank that waits for a stuck peer must count as stalled.
            with get_rank_context().pause_stall_detection():
                capture = training.tracked.capture(writer, (self._node_ranks[0], self._node_ranks[-1]), mapped_paths)
        except BaseException:
            writer.discard()
            raise
        copy_stamps = copies.read_copies(paths)
        unchanged_copies = {path for path, stamp in copy_stamps.items() if capture.stamps.get(path) == stamp}
        capture.index.deleted = dict.fromkeys(training.initial_paths - capture.index.entries.keys(), 0)
        capture.index.metadata = {
            "copies": sorted(unchanged_copies),
            "positions": {
                str(rank): report.open_files.positions for rank, report in zip(self._node_ranks, reports, strict=True)
            },
        }
        self._node_capture = _NodeCapture(capture, writer, sorted(copy_stamps.keys() - unchanged_copies))

    def upload(self, repository: CheckpointRepository, path: str) -> tuple[list[str], Manifest]:
        """Store the latest capture. Return the names of the checkpoint's new files, and the manifest's fields."""
        if self._pending_fields is None:
            return [], {}

        def upload_node() -> Any:
            if not self._is_first_of_node:
                return None
            if node_capture := self._node_capture:
                node_capture.writer.upload(repository, path)
            index = node_capture.capture.index if node_capture else FileIndex()
            location = write_index(repository, path, f"output-{self._group.rank}.json", index)
            return location, list(index.pack_sizes), node_capture.superseded_paths if node_capture else []

        locations, packs, superseded = zip(*filter(None, self._group.run_on_all_ranks(upload_node)), strict=True)
        self._pending_fields |= {"indexes": locations, "superseded": sorted(set().union(*superseded))}
        return [name for name, _ in locations], {"output": self._pending_fields, "packs": sorted(set().union(*packs))}

    def record_upload(self) -> None:
        """Later captures may refer to the packs, whether or not a manifest follows. This is not a collective."""
        if self._pending_fields and self._node_capture:
            self._training.tracked.stored = self._node_capture.capture
            if superseded_paths := self._pending_fields["superseded"]:
                copies.delete_unchanged_copies(self._history.paths, superseded_paths)

    def close(self) -> None:
        """This is not a collective."""
        self._loop_exit, self._has_run_later_code = _LoopExit.NONE, False
        self.forget_download()


def _explain_open_files(open_files: OpenFiles, initially_open_paths: set[str] | None) -> str:
    """Return why a restart could not continue one of the files, or ""."""
    if open_files.stateful_paths:
        return (
            f"{open_files.stateful_paths[0]} in `output_folder()` is open in a writer that keeps state in memory, so a "
            "restart could not continue it. Close the file within the step, as with one file for each batch, or append "
            "to a plain file and convert that after the loop."
        )
    if initially_open_paths is not None and (late_paths := open_files.positions.keys() - initially_open_paths):
        return (
            f"{min(late_paths)} in `output_folder()` was opened for writing after the training began, so a restart "
            'would open and truncate it again. Open it before `load` or `steps`, or with mode "a".'
        )
    return ""
