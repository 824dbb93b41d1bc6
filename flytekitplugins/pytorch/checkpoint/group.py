"""`CheckpointGroup`: the ranks that save and load together.

They exchange JSON and numbers along a binomial tree, so a rank has at most log2(world size) connections.
"""

import itertools
import json
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ..api.process_group import create_cpu_group
from ..api.should_stop import FlagReducer
from ..api.world import get_world
from ..diagnostics.classification import PeerError
from ..diagnostics.process_result import format_exception_line

_CALLER_NAME = "`Checkpoints`"
_HEADER_BYTES, _LENGTH_BYTES = 512, 8  # A short message fits into its header.


@dataclass
class _SharedGroups:
    """The gloo groups of all trainings under one default group."""

    default_group: Any
    tree_group: Any  # Each `CheckpointGroup` has its own tag in it.
    tags: "itertools.count[int]" = field(default_factory=itertools.count)
    flag_groups: list[tuple[Any, weakref.ref[FlagReducer]]] = field(default_factory=list)  # Each with its latest user.


_shared_groups: list[_SharedGroups] = []  # At most one.


def _get_shared_groups() -> _SharedGroups:
    if not (_shared_groups and _shared_groups[0].default_group is dist.group.WORLD):
        # The timeout leaves time for a slow rank's upload.
        _shared_groups[:] = [_SharedGroups(dist.group.WORLD, create_cpu_group(_CALLER_NAME, dist.default_pg_timeout))]
    return _shared_groups[0]


class CheckpointGroup:
    """All ranks create theirs in the same order. Only one thread at a time may use one."""

    def __init__(self) -> None:
        self.rank, self.size, self.process_group = 0, 1, None
        if get_world().world_size > 1 or (dist.is_initialized() and dist.get_world_size() > 1):
            shared = _get_shared_groups()
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self.process_group, self._tag = shared.tree_group, next(shared.tags)
            self._global_ranks: Sequence[int] = range(self.size)
            if self._tag == 0:
                self.barrier()  # It opens the connections, which two threads must not do at once.

    def split(self, key: str) -> "CheckpointGroup":
        """Return a new group of the ranks that pass the same `key`, numbered from 0."""
        ranks = [rank for rank, other in enumerate(self.run_on_all_ranks(lambda: key)) if other == key]
        group = CheckpointGroup()
        group.rank, group.size, group._global_ranks = ranks.index(self.rank), len(ranks), ranks
        group.barrier()
        return group

    @property
    def parent(self) -> int | None:
        return self.rank & (self.rank - 1) if self.rank else None

    @property
    def children(self) -> list[int]:
        """Each child's subtree holds the ranks from it to the next child."""
        limit = min(self.size - self.rank, self.rank & -self.rank or self.size)
        return [self.rank + (1 << power) for power in range((limit - 1).bit_length())]

    def send(self, rank: int, data: bytes) -> None:
        assert self.process_group is not None
        message = bytearray((len(data).to_bytes(_LENGTH_BYTES) + data).ljust(_HEADER_BYTES, b"\0"))
        tensor = torch.frombuffer(message, dtype=torch.uint8)
        for part in filter(len, (tensor[:_HEADER_BYTES], tensor[_HEADER_BYTES:])):
            self.process_group.send([part], self._global_ranks[rank], self._tag).wait()

    def receive(self, rank: int) -> bytes:
        def receive_bytes(count: int) -> bytes:
            assert self.process_group is not None
            tensor = torch.empty(count, dtype=torch.uint8, device="cpu")
            self.process_group.recv([tensor], self._global_ranks[rank], self._tag).wait()
            return tensor.numpy().tobytes()

        message = receive_bytes(_HEADER_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES])
        return (message + (receive_bytes(end - _HEADER_BYTES) if end > _HEADER_BYTES else b""))[_LENGTH_BYTES:end]

    def run_and_reduce[T](self, function: Callable[[], Any], merge: Callable[[list[Any]], T]) -> T:
        """Call `function` in every rank. If it raises in one rank, all raise, so none hangs.

        `merge` combines results, or its own earlier results, in the order of the ranks.
        """
        own_error: Exception | None = None
        try:
            reports: list[dict[str, Any]] = [{"value": function()}]
        except Exception as error:
            own_error, line = error, format_exception_line(error)
            reports = [{"error": f"Rank {self.rank} failed in a checkpoint operation: {line}"}]
        reports += [json.loads(self.receive(child)) for child in self.children]
        failure = next((report for report in reports if "error" in report), None)
        data = json.dumps(failure or {"value": merge([report["value"] for report in reports])}).encode()
        if self.parent is not None:
            self.send(self.parent, data)
            data = self.receive(self.parent)
        for child in reversed(self.children):
            self.send(child, data)
        try:
            if "error" in (report := json.loads(data)):
                raise own_error or PeerError(report["error"])
        finally:
            del own_error  # Its traceback refers to this frame.
        return report["value"]

    def run_on_all_ranks[T](self, function: Callable[[], T]) -> list[T]:
        """Return the results of all ranks."""
        return self.run_and_reduce(lambda: [function()], lambda lists: list(itertools.chain(*lists)))

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` in rank 0 only and broadcast the result, so that all ranks use one view of the storage."""
        return self.run_and_reduce(function if self.rank == 0 else lambda: None, lambda values: values[0])

    def collect_on_rank_zero[T](self, function: Callable[[], T]) -> list[T]:
        """Like `run_on_all_ranks`, but only rank 0 gets the results of all ranks."""
        values: list[T] = []
        self.run_and_reduce(lambda: values.append(function()), any)
        for child in self.children:
            values += json.loads(self.receive(child))
        if self.parent is not None:
            self.send(self.parent, json.dumps(values).encode())
        return values

    def is_true_in_any_rank(self, value: bool) -> bool:
        return self.run_and_reduce(lambda: value, any)

    def barrier(self) -> None:
        """Wait for all ranks. This raises if a peer is reporting an error."""
        self.run_and_reduce(lambda: None, any)

    def acquire_flag_reducer(self) -> FlagReducer:
        """Reuse a group that no rank uses any longer, and in which all have started equally many collectives."""
        if self.process_group is None:
            return FlagReducer(None)
        flag_groups = _get_shared_groups().flag_groups
        counts = [
            group._get_sequence_number_for_group() if getattr(reference(), "is_released", True) else None
            for group, reference in flag_groups
        ]
        agreed_counts = self.run_and_reduce(
            lambda: counts,
            lambda lists: [first if set(others) <= {first} else None for first, *others in zip(*lists, strict=True)],
        )
        index = next((index for index, count in enumerate(agreed_counts) if count is not None), len(flag_groups))
        reducer = FlagReducer(flag_groups[index][0] if index < len(flag_groups) else create_cpu_group(_CALLER_NAME))
        flag_groups[index : index + 1] = [(reducer.group, weakref.ref(reducer))]
        return reducer
