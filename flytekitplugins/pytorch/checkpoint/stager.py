"""`Stager`: copies a training's snapshots to host memory, and keeps them there as far as the memory limit allows."""

import concurrent.futures
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..api.pending_collectives import raise_if_collective_failed
from ..api.world import get_world
from ..node_paths import get_rank_node_paths
from ..rank_context import get_rank_context
from ..repository.layout import CheckpointRepository, parse_sequence_number
from ..repository.manifest import Manifest
from . import identity, memory_limit, replicas
from .group import CheckpointGroup
from .overlap import LazyClones
from .slots import Slot, SlotPair
from .snapshot import Snapshot, StagedBlock


@dataclass
class StagedSnapshot:
    """A snapshot whose immediate copying is done. `finish` may run while the training continues."""

    snapshot: Snapshot
    slot: Slot
    is_retained: bool  # Whether it stays in the supervisor's memory.
    lazy_clones: LazyClones
    node_group: CheckpointGroup

    def finish(self) -> list[StagedBlock]:
        """All ranks of the node call this. It returns the snapshot's blocks with their digests."""
        snapshot, blocks = self.snapshot, list[StagedBlock]()

        def copy_remaining_blocks() -> None:
            try:
                buffer, sharded_positions = self.slot.deferred_buffer, snapshot.sharded_positions
                snapshot.replace_blocks(
                    replicas.copy_tensors(self.lazy_clones.clones, sharded_positions, buffer, self.node_group)
                )
            finally:
                self.lazy_clones.release()
            blocks.extend(snapshot.serialize())

        self.node_group.run_and_reduce(copy_remaining_blocks, any)
        self.slot.byte_count = sum(block.size for block in blocks if block.is_copy)
        replicas.compute_digests(blocks, self.node_group)
        return blocks


class Stager:
    """A method is a collective unless it says otherwise."""

    def __init__(self, group: CheckpointGroup, repository: CheckpointRepository) -> None:
        self._group, self._repository = group, repository
        # A rank's child process would take the rank's slots for its own.
        memory = identity.get_registry().node_memory if get_rank_context().supervised_pid == os.getpid() else None
        if group.is_true_in_any_rank(memory is None):
            memory = None
        self._node_group = group.split(
            f"{get_world().node_rank} {get_rank_node_paths()}" if memory else str(group.rank)
        )
        self._memory = repository.memory = memory
        self._pairs = identity.get_registry().slot_pairs if memory else {}
        if (name := f"{repository.directories[0]} {self._node_group.rank}") not in self._pairs:
            self._pairs[name] = SlotPair(memory, name)
        self._pair = self._pairs[name]
        self._pair.users.add(self)
        self._min_spare_bytes, self._has_room, self._state_bytes = math.inf, False, 0
        self._upload: tuple[Slot, Future[None]] | None = None  # The latest one.

    @property
    def retains_snapshots(self) -> bool:
        """Whether the latest snapshot has found room in the supervisor's memory. This is not a collective."""
        return self._has_room and self._memory is not None

    def _measure_room(self, state_bytes: int) -> bool:
        """Return whether the node has room for two snapshots at its peak, and for one beside the private copies.

        A load or a `break` makes such a copy in each rank, between two steps.
        """
        byte_counts = [slot.byte_count for slot in self._pair.slots]
        own_report = [
            state_bytes,
            max(byte_counts) or state_bytes,
            sum(byte_counts),
            memory_limit.measure_peak_excess(),
        ]
        totals = self._node_group.run_and_reduce(
            lambda: own_report, lambda parts: list(map(sum, zip(*parts, strict=True)))
        )
        # Without a supervisor, each rank knows only its own figures.
        scale = 1 if self._memory else get_world().nproc_per_node
        private_bytes, snapshot_bytes, held_bytes, peak_excess = (scale * total for total in totals)
        self._min_spare_bytes = min(self._min_spare_bytes, memory_limit.measure_free_bytes() + held_bytes)
        return self._min_spare_bytes >= snapshot_bytes + max(peak_excess + snapshot_bytes, private_bytes)

    def stage(self, snapshot: Snapshot, wait: bool, is_resumable: bool) -> StagedSnapshot:
        """Copy the tensors that a forward pass can change. With `wait`, the state stays as it is until it is stored."""
        tensors = {position: block for position, block in enumerate(snapshot.blocks) if torch.is_tensor(block)}
        self._pair.users.add(self)
        for pair in list(self._pairs.values()):
            if not pair.users:  # That training has ended.
                pair.free_idle_slots()
        self._state_bytes = sum(tensor.nbytes for tensor in tensors.values())
        has_room = self._measure_room(self._state_bytes)
        is_uploading = self._upload is not None and not self._upload[1].done()
        lacks_room, is_uploading = self._group.run_and_reduce(
            lambda: [not has_room, is_uploading], lambda parts: list(map(any, zip(*parts, strict=True)))
        )
        self._has_room = not lacks_room
        slot = self._select_slot(is_uploading, is_resumable)
        is_retained = self.retains_snapshots and is_resumable and not snapshot.is_private_copy
        if (wait and not is_retained) or snapshot.is_private_copy:
            tensors = {position: tensor for position, tensor in tensors.items() if not tensor.is_cpu}
        # A write to a clone's original takes more memory.
        deferrable_positions = snapshot.optimizer_positions & tensors.keys() if self._has_room else ()
        lazy_clones = LazyClones({position: tensors[position] for position in sorted(deferrable_positions)})
        try:
            immediate_tensors = {
                position: tensors[position] for position in tensors if position not in lazy_clones.clones
            }
            snapshot.replace_blocks(dict.fromkeys(lazy_clones.clones))
            snapshot.replace_blocks(
                replicas.copy_tensors(
                    immediate_tensors, snapshot.sharded_positions, slot.immediate_buffer, self._node_group
                )
            )
            raise_if_collective_failed()  # The copying has synchronized the GPU.
        except BaseException:
            lazy_clones.release()
            raise
        return StagedSnapshot(snapshot, slot, is_retained, lazy_clones, self._node_group)

    def _select_slot(self, is_uploading: bool, is_resumable: bool) -> Slot:
        """All ranks leave the same snapshot intact: the one that is being uploaded, or else the newest."""
        pair = self._pair
        if self.retains_snapshots or not is_resumable:
            slot = pair.get_other(self._upload[0] if self._upload and is_uploading else pair.find_newest())
        else:
            (slot := pair.get_other(None)).invalidate()
            pair.get_other(slot).free()
        slot.invalidate()
        return slot

    def record_save(self, slot: Slot, save: Future[None], is_upload: bool) -> None:
        """`slot` is in use until `save` is done. This is not a collective."""
        slot.save, self._upload = save, (slot, save) if is_upload else self._upload

    def make_room_for_private_copies(self, state_bytes: int = 0) -> None:
        """`state_bytes` is a rank's, and by default that of the latest snapshot. This is not a collective."""
        if memory_limit.measure_free_bytes() < (get_world().nproc_per_node + 1) * (state_bytes or self._state_bytes):
            self._pair.free_outdated_slots()

    def find_newest(self, is_usable: Callable[[str, Manifest], bool]) -> tuple[str, Manifest] | None:
        """Return the newest snapshot that all ranks have. Rank 0 decides with `is_usable` whether one counts."""
        if not self._memory:
            return None
        tables = {
            table.path: table
            for table in (slot.table for slot in self._pair.slots)
            if table and (table.rank, table.world_size) == (self._group.rank, self._group.size)
        }
        paths = self._group.run_and_reduce(lambda: list(tables), lambda parts: list(set(parts[0]).intersection(*parts)))

        def select_newest() -> tuple[str, Manifest] | None:
            manifests = {path: (tables[path].commit or {})["manifest"] for path in paths}
            path = max(
                (path for path in paths if is_usable(path, manifests[path])), key=parse_sequence_number, default=None
            )
            return (path, manifests[path]) if path else None

        newest = self._group.run_on_rank_zero(select_newest)
        self._has_room |= bool(paths)  # Until the next snapshot measures it.
        return newest and (newest[0], newest[1])

    def get_slot(self, path: str) -> Slot:
        """`path` is from `find_newest`. This is not a collective."""
        slot = self._pair.find_slot(path)
        assert slot is not None
        return slot

    def wait_for_slots(self) -> None:
        """Wait for the saves of this training's other `Checkpoints`. This is not a collective."""
        concurrent.futures.wait([slot.save for slot in self._pair.slots if slot.save])

    @contextmanager
    def prepare_load(self, path: str, manifest: Manifest) -> Iterator[None]:
        """The block must end with a collective. Until then, the node's ranks share their downloads if there is room."""
        group, stored_bytes = self._node_group, sum(size for size, _ in manifest.get("rank_files", ()))
        if slot := self._pair.find_slot(path):
            slot.is_confirmed = True
            if not (other := self._pair.get_other(slot)).is_busy:
                other.invalidate()
        self.make_room_for_private_copies(stored_bytes)
        is_worthwhile = group.size > 1 and not self._repository.is_local
        has_room = is_worthwhile and memory_limit.measure_free_bytes() >= (group.size + 1) * stored_bytes
        if not (self._memory and has_room):
            yield
            return
        try:
            with self._memory.share_downloads(group.rank, group.size) as self._repository.shared_downloads:
                yield
        finally:
            self._repository.shared_downloads = None

    def close(self, keeps_snapshots: bool) -> None:
        """This is not a collective."""
        self._pair.users.discard(self)
        if not (self._pair.users or (keeps_snapshots and self._memory)):
            self._pair.free_idle_slots()
