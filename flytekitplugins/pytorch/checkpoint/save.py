"""`Save`: the two phases of one checkpoint. After the first, only its rank files and its manifest are not stored."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..repository.blocks import list_part_names, write_rank_file
from ..repository.commit import Commit
from ..repository.layout import CheckpointRepository, tolerate_outage
from ..repository.manifest import Manifest
from ..repository.node_memory import SnapshotTable
from .group import CheckpointGroup
from .outages import OutageTolerance
from .output_files import OutputFiles
from .save_costs import SaveCosts, SnapshotCost
from .snapshot import Snapshot, StagedBlock
from .stager import StagedSnapshot
from .writer import RankFile, plan_files

# Writes a checkpoint's files under a path. It returns their names, and the fields that describe them in the manifest.
type WriteFiles = Callable[[str], tuple[list[str], Manifest]]


@dataclass(frozen=True)
class Contents:
    snapshot: Snapshot | None
    write_other_files: WriteFiles


class Save:
    """All ranks call each method."""

    def __init__(
        self, repository: CheckpointRepository, commit: Commit, costs: SaveCosts, rank_file: RankFile | None = None
    ) -> None:
        """Only rank 0's `commit` becomes complete. With `rank_file`, an earlier round has done the staging."""
        self._repository, self.commit, self._costs, self._rank_file = repository, commit, costs, rank_file
        self.cost, self.tolerance = SnapshotCost(), OutageTolerance(commit.manifest["step"])

    def _add_files(self, names: list[str], fields: Manifest) -> None:
        manifest = self.commit.manifest
        packs = [*manifest.get("packs", ()), *fields.get("packs", ())]
        self.commit = replace(
            self.commit, file_names=self.commit.file_names + names, manifest=manifest | fields | {"packs": packs}
        )

    def stage(
        self, staged: StagedSnapshot | None, write: WriteFiles, output_files: OutputFiles | None, group: CheckpointGroup
    ) -> None:
        start_time, start_cpu_time, path = time.monotonic(), time.thread_time(), self.commit.path
        blocks = self._plan_rank_files(staged, group) if staged else []
        with tolerate_outage(self.tolerance.should_continue):
            self._add_files(*write(path))
            if output_files:
                self._add_files(*output_files.upload(self._repository, path))
            if staged and staged.is_retained:
                group.run_and_reduce(lambda: self._publish(staged, blocks, group), any)
                staged.slot.is_confirmed = True
        if output_files:
            output_files.record_upload()
        if not self.tolerance.has_failed:  # An outage must not lengthen the interval between saves.
            self.cost.staging_seconds = time.monotonic() - start_time
        self.cost.cpu_seconds = time.thread_time() - start_cpu_time
        self.cost.step_wait_seconds = staged.lazy_clones.wait_seconds if staged else 0

    def _plan_rank_files(self, staged: StagedSnapshot, group: CheckpointGroup) -> list[StagedBlock]:
        blocks: list[StagedBlock] = []
        group.run_and_reduce(lambda: blocks.extend(staged.finish()), any)
        step, is_split = self.commit.manifest["step"], not self._repository.is_local
        self._rank_file, fields = plan_files(staged.snapshot, blocks, step, group, is_split)
        names = [name for rank, sizes in enumerate(fields["rank_files"]) for name in list_part_names(rank, *sizes)]
        self._add_files(names, fields)
        return blocks + self._rank_file.blocks

    def _publish(self, staged: StagedSnapshot, blocks: list[StagedBlock], group: CheckpointGroup) -> None:
        assert self._rank_file is not None
        commit, digests = self.commit, [block.digest for block in self._rank_file.blocks]
        if group.rank == 0:
            self._repository.complete_packs(commit.path, commit.manifest["packs"])
        extents, part_size = staged.slot.store_blocks(blocks), self._rank_file.part_size
        stored_commit = vars(commit) if group.rank == 0 else None
        staged.slot.publish(
            SnapshotTable(commit.path, group.rank, group.size, extents, digests, part_size, stored_commit)
        )

    def upload(self, group: CheckpointGroup, write_commit: Callable[[], None]) -> None:
        def upload_rank_file() -> None:
            if rank_file := self._rank_file:
                blocks = [block.data for block in rank_file.blocks]
                write_rank_file(self._repository, self.commit.path, group.rank, blocks, rank_file.part_size)

        start_time = self._costs.upload_start_time = time.monotonic()
        with tolerate_outage(self.tolerance.should_continue):
            group.run_and_reduce(upload_rank_file, any)
            group.run_on_rank_zero(write_commit)
        self._rank_file = None
        if not group.is_true_in_any_rank(self.tolerance.has_failed):
            self._costs.upload_seconds = time.monotonic() - start_time
