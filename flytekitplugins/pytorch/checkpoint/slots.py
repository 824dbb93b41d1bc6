"""The buffers in which a rank keeps a training's snapshots. With two, one is always intact."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from ..repository.layout import parse_sequence_number
from ..repository.node_memory import BUFFER_BYTES, NodeMemory, SnapshotTable
from .snapshot import StagedBlock
from .staging import StagingBuffer
from .writer import RankFile


class Slot:
    def __init__(self, memory: NodeMemory | None, name: str) -> None:
        """It adopts what an earlier round has left under `name`."""
        self._memory, self._region = memory, memory.allocate_region(name) if memory else 0
        self.immediate_buffer = StagingBuffer(memory, self._region)
        self.deferred_buffer = StagingBuffer(memory, self._region + BUFFER_BYTES)
        self.table = memory.read_table(self._region) if memory else None
        self.byte_count = sum(size for _, size in self.table.extents.values()) if self.table else 0
        self.is_confirmed = False  # Whether all ranks are known to have their share of the table's snapshot.
        self.save: Future[Any] | None = None  # What still reads or writes the buffers.

    @property
    def is_busy(self) -> bool:
        return self.save is not None and not self.save.done()

    def invalidate(self) -> None:
        """Call this before the buffers are overwritten."""
        wait([self.save] if self.save else [])
        self.table = self.save = None
        self.is_confirmed = False
        if self._memory:
            self._memory.delete_table(self._region)

    def free(self) -> None:
        self.invalidate()
        self.immediate_buffer.free()
        self.deferred_buffer.free()
        if self._memory:
            self._memory.free(self._region)
        self.byte_count = 0

    def store_blocks(self, blocks: Iterable[StagedBlock]) -> dict[str, tuple[int, int]]:
        """Add the blocks that are not in a buffer yet. Return the extents of all that this rank holds."""
        assert self._memory is not None
        extents, free_offset = {}, self._region + 2 * BUFFER_BYTES
        for block in blocks:
            if block.offset is not None:
                extents[block.digest] = (block.offset, block.size)
            elif block.data is not None and block.digest not in extents:
                self._memory.write(free_offset, block.data)
                extents[block.digest], free_offset = (free_offset, block.size), free_offset + block.size
        return extents

    def read_rank_file(self) -> RankFile:
        assert self._memory is not None and self.table is not None
        views = self._memory.map_rank_file(self.table)
        return RankFile([StagedBlock(len(view), view) for view in views], self.table.part_size)

    def publish(self, table: SnapshotTable) -> None:
        assert self._memory is not None
        self._memory.write_table(self._region, table)
        self.table = table


class SlotPair:
    """All `Checkpoints` of one training in a rank share it, if the rank has a supervisor."""

    def __init__(self, memory: NodeMemory | None, name: str) -> None:
        self.slots: Sequence[Slot] = [Slot(memory, f"{name} {index}") for index in range(2)]
        self.users = weakref.WeakSet[Any]()

    def find_newest(self) -> Slot | None:
        numbers = {slot: parse_sequence_number(slot.table.path) for slot in self.slots if slot.table}
        return max(numbers, key=numbers.__getitem__, default=None)

    def find_slot(self, path: str) -> Slot | None:
        return next((slot for slot in self.slots if slot.table and slot.table.path == path), None)

    def get_other(self, slot: Slot | None) -> Slot:
        """Without `slot`, return one that is allocated already, if there is one."""
        return max((other for other in self.slots if other is not slot), key=lambda other: other.byte_count > 0)

    def free_idle_slots(self, kept_slots: Collection[Slot] = ()) -> None:
        for slot in self.slots:
            if slot not in kept_slots and not slot.is_busy and (slot.byte_count or slot.table):
                slot.free()

    def free_outdated_slots(self) -> None:
        """Keep what a restart may need. After a fault, another rank may lack its share of the newest snapshot."""
        newest = self.find_newest()
        self.free_idle_slots(
            [newest] if newest and newest.is_confirmed else [slot for slot in self.slots if slot.table]
        )
