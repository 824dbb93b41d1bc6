"""`Snapshot`: one rank's state as blocks of bytes, with an index for each entry. docs/checkpoints.md has the keys."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..digests import SCALAR_TYPES, to_bytes_array
from . import subclasses, tensors
from .overlap import clone_lazily
from .state_entries import StateEntry

TENSOR_PLACEHOLDER = "<tensor> "  # Followed by an index, it replaces a tensor in an entry's non-tensor state.

type TensorRecord = dict[str, Any]


@dataclass(frozen=True, slots=True)
class BlockReference:
    position: int  # In `Snapshot.blocks`.


@dataclass(slots=True)
class StagedBlock:
    size: int
    data: Any = None  # None if another rank of the node holds the bytes.
    offset: int | None = None  # In the node's memory.
    is_copy: bool = False
    key: str = ""  # Set if other ranks of the node may have the same bytes.
    digest: str = ""


@dataclass
class Snapshot:
    indexes: dict[str, dict[str, Any]] = field(default_factory=dict)  # By entry key.
    blocks: list[Any] = field(default_factory=list)  # Tensors, bytes, functions that return bytes, and staged blocks.
    sharded_positions: set[int] = field(
        default_factory=set
    )  # Of blocks that no other rank of the node is likely to have.
    optimizer_positions: set[int] = field(
        default_factory=set
    )  # Of blocks that only `optimizer.step()` normally changes.
    is_private_copy: bool = False
    _labels: dict[int, str] = field(default_factory=dict)  # Of the serialized blocks, by position.
    _records: dict[Any, TensorRecord] = field(default_factory=dict)  # By memory region, which is copied only once.
    _layouts: tensors.LayoutCache = field(default_factory=dict)

    @torch.no_grad()
    def add(self, entry: StateEntry) -> None:
        records: list[TensorRecord] = []
        authoritative_paths, leaf_types = entry.get_rank_zero_authoritative_paths(), set[type]()

        def replace_tensor(path: tensors.StatePath, value: Any) -> Any:
            if not is_stored_as_blocks(value):
                leaf_types.add(type(value))
                return value
            first_position = len(self.blocks)
            records.append(self.add_tensor(value, entry.label) | {"follows": path in authoritative_paths})
            if entry.is_optimizer_state(path):
                self.optimizer_positions.update(range(first_position, len(self.blocks)))
            return f"{TENSOR_PLACEHOLDER}{len(records) - 1}".encode()

        non_tensor_state = tensors.map_leaves(entry.get_state(), replace_tensor)
        # The containers are already copies, so with immutable leaves the serialization can run in the background.
        reference = self._add_serialized(non_tensor_state, entry.label, is_deferred=leaf_types <= SCALAR_TYPES)
        self.indexes[entry.key] = {"bytes": reference, "tensors": records}

    def add_tensor(self, tensor: torch.Tensor, label: str) -> TensorRecord:
        if (record := self._records.get(key := tensors.get_memory_key(tensor))) is not None:
            return record
        record = self._records[key] = {
            "shape": list(tensor.shape),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "device": tensor.device.type,
            "placements": tensors.describe_placements(tensor),
            "pieces": [],
        }
        if flattened := subclasses.flatten(tensor):
            record["subclass"] = {
                "name": flattened.class_name,
                "inner": {name: self.add_tensor(inner, label) for name, inner in flattened.inner_tensors.items()},
                "bytes": self._add_serialized(flattened.metadata, label),
            }
        else:
            record["pieces"] = [
                {"offset": offset, "shape": list(shard.shape), "bytes": self._add_block(shard)}
                for offset, shard in tensors.get_local_shards(tensor, self._layouts)
            ]
        if is_sharded_record(record):
            self.sharded_positions.update(piece["bytes"].position for piece in record["pieces"])
        return record

    def find_record(self, tensor: torch.Tensor) -> TensorRecord | None:
        """Return None if no entry has added this tensor's memory."""
        return self._records.get(tensors.get_memory_key(tensor)) if is_stored_as_blocks(tensor) else None

    def forget_memory(self) -> None:
        """Call this before the blocks are replaced by copies, after which an address may be reused."""
        self._records = {}

    def copy_tensors(self) -> None:
        """Make this snapshot independent of the live state, without the help of other ranks."""
        for position, block in enumerate(self.blocks):
            if torch.is_tensor(block):
                clone = clone_lazily(block) if position in self.optimizer_positions else None
                self.blocks[position] = block.to("cpu", copy=True) if clone is None else clone
        self.is_private_copy = True

    def copy(self) -> "Snapshot":
        return replace(self, indexes=dict(self.indexes), blocks=list(self.blocks), _labels=dict(self._labels))

    def replace_blocks(self, blocks: Mapping[int, Any]) -> None:
        for position, block in blocks.items():
            self.blocks[position] = block

    def _add_serialized(self, state: Any, label: str, is_deferred: bool = False) -> BlockReference:
        serialize = partial(_serialize_state, state, label)
        self._labels[len(self.blocks)] = label
        return self._add_block(serialize if is_deferred else serialize())

    def _add_block(self, block: Any) -> BlockReference:
        self.blocks.append(block)
        return BlockReference(len(self.blocks) - 1)

    def serialize(self) -> list[StagedBlock]:
        blocks = [block() if callable(block) else block for block in self.blocks]
        for position, label in self._labels.items():
            try:
                tensors.deserialize(blocks[position])  # Fail at the first save, and not at a resume.
            except pickle.UnpicklingError as error:
                raise _make_unsafe_state_error(label) from error
        blocks = [to_bytes_array(block) if torch.is_tensor(block) else block for block in blocks]
        return [block if isinstance(block, StagedBlock) else StagedBlock(len(block), block) for block in blocks]


def is_sharded_record(record: TensorRecord) -> bool:
    return any(isinstance(placement, int) for placement in record["placements"])


def is_stored_as_blocks(value: Any) -> bool:
    """Other tensors, such as sparse ones, go through `torch.save`."""
    return isinstance(value, torch.Tensor) and (tensors.is_dense(value) or subclasses.is_wrapper(value))


def _serialize_state(non_tensor_state: Any, label: str) -> bytes:
    try:
        return tensors.serialize(non_tensor_state)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _make_unsafe_state_error(label) from error


def _make_unsafe_state_error(label: str) -> TypeError:
    return TypeError(f"The state of {label} must be tensors, arrays and plain data, or it could not be loaded safely.")
