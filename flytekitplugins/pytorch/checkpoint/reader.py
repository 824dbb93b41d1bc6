"""Reads a checkpoint of format 2 or 3: this rank's own state or, at another world size, the resharded common state."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch

from ..repository.blocks import SMALL_BLOCK_BYTES, BlockReader
from ..repository.layout import CheckpointRepository, MismatchError
from ..repository.manifest import Manifest
from . import subclasses, tensors
from .snapshot import TENSOR_PLACEHOLDER, TensorRecord, is_sharded_record
from .state_entries import StateEntry

type EntryIndex = dict[str, Any]
type Piece = dict[str, Any]
type PieceRead = tuple[Piece, tuple[int, ...], torch.Tensor]  # With its destination, and that one's offset.


class PerRankStateError(MismatchError):
    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"{problem}, {advice}")
        self.problem = problem


class CheckpointReader:
    def __init__(
        self, path: str, manifest: Manifest, repository: CheckpointRepository, rank: int, world_size: int | None
    ) -> None:
        """Without `world_size`, it reads the state of `rank` at the checkpoint's own size."""
        self._manifest, self._blocks = manifest, BlockReader(repository, path, manifest)
        self._is_format_2 = manifest["format"] == 2
        self.world_size = len(manifest["indexes"]) if self._is_format_2 else manifest["world_size"]
        self.is_same_world_size = world_size in (None, self.world_size)
        # The writer has found these entries equal in all ranks, apart from the shards of their tensors.
        self._uniform_keys = manifest.get("uniform", ())
        self._indexes_by_rank: dict[tuple[str, int], EntryIndex] = {}
        self._variants: dict[str, list[EntryIndex]] = {}  # The entries that have been compared between the ranks.
        if self.is_same_world_size and rank >= self.world_size:
            raise MismatchError(f"has no rank {rank}, because its world size is {self.world_size}.")
        rank = rank if self.is_same_world_size else 0
        self.indexes: dict[str, EntryIndex]
        if self._is_format_2:  # It has one index for each rank, with all entries.
            [self.indexes] = self._blocks.read_indexes([manifest["indexes"][rank]])
        else:
            locations = {
                key: variant["index"]
                for key, variants in manifest["entries"].items()
                for variant in variants
                if rank in variant["ranks"]
            }
            self.indexes = dict(zip(locations, self._blocks.read_indexes(list(locations.values())), strict=True))
        small_locations = [location for location in _iterate_locations(self.indexes) if location[2] < SMALL_BLOCK_BYTES]
        self._blocks.prefetch(small_locations)

    @property
    def keys(self) -> list[str]:
        return list(self.indexes)

    def read(self, entry: StateEntry) -> Any:
        """Return the state of `entry`, in tensors that it allocates."""
        reads: list[PieceRead] = []
        state = self._map_tensors(entry, lambda path, tensor_index: self._allocate(entry, path, tensor_index, reads))
        self._copy_pieces(reads, not any(map(is_sharded_record, self.indexes[entry.key]["tensors"])))
        return state

    def read_lazily(self, entry: StateEntry) -> Any:
        """Return the state of `entry`, with a `StoredTensor` for each tensor."""

        def read_tensor(path: tensors.StatePath, tensor_index: int) -> torch.Tensor:
            reads: list[PieceRead] = []
            tensor = self._allocate(entry, path, tensor_index, reads)
            self._copy_pieces(reads)
            return tensor

        def describe(path: tensors.StatePath, tensor_index: int) -> tensors.StoredTensor:
            stored = _get_metadata(self.indexes[entry.key]["tensors"][tensor_index])
            return tensors.StoredTensor(stored.shape, stored.dtype, partial(read_tensor, path, tensor_index))

        return self._map_tensors(entry, describe)

    def verify_blocks(self, skipped_index: EntryIndex) -> None:
        """Raise `CorruptionError` if a block of this rank's is corrupt. Those of `skipped_index` were read already."""
        skipped_digests = {location[-1] for location in _iterate_locations(skipped_index)}
        locations = {location[-1]: location for location in _iterate_locations(self.indexes)}
        unread_locations = [location for digest, location in locations.items() if digest not in skipped_digests]
        self._blocks.read_blocks(unread_locations, lambda *_: None)

    def _is_own_state(self, entry: StateEntry) -> bool:
        return self.is_same_world_size or entry.takes_rank_zero_state

    def _map_tensors(self, entry: StateEntry, transform: Callable[[tensors.StatePath, int], Any]) -> Any:
        non_tensor_state = tensors.deserialize(self._blocks.read_block(self.indexes[entry.key]["bytes"]))
        if not (self._is_own_state(entry) or entry.is_reshardable):
            raise self._make_per_rank_error(entry.label, ())
        if not (self._is_own_state(entry) or entry.key in self._uniform_keys):
            self._get_equal_variants(entry.key)

        def transform_placeholder(path: tensors.StatePath, value: Any) -> Any:
            is_placeholder = isinstance(value, bytes) and value.startswith(TENSOR_PLACEHOLDER.encode())
            return transform(path, int(value[len(TENSOR_PLACEHOLDER) :])) if is_placeholder else value

        return tensors.map_leaves(non_tensor_state, transform_placeholder)

    def _allocate(
        self, entry: StateEntry, path: tensors.StatePath, tensor_index: int, reads: list[PieceRead]
    ) -> torch.Tensor:
        """Return the tensor at `path`, and append to `reads` what must be copied into it."""
        record, is_own_state = self.indexes[entry.key]["tensors"][tensor_index], self._is_own_state(entry)
        target = entry.allocate(path, _get_metadata(record))
        if "subclass" in record:
            is_whole = not record["placements"] and not tensors.is_sharded(target)
            if is_own_state and record["placements"] == tensors.describe_placements(target):
                return self._read_subclass(record, target)
            if is_whole and all(
                variant["tensors"][tensor_index] == record for variant in self._get_equal_variants(entry.key)
            ):
                return self._read_subclass(record, target)
            raise self._make_per_rank_error(entry.key, path)
        # Format 2 stored a strided shard as if it were contiguous, which is right only for the same sharding.
        is_one_piece = self._is_format_2 and self.is_same_world_size and bool(record["placements"])
        is_uniform = entry.key in self._uniform_keys
        for offset, destination in tensors.get_local_shards(target, as_one_piece=is_one_piece):
            pieces = record["pieces"]
            if is_uniform and not _is_covered(pieces, offset, destination):
                pieces = self._collect_expected_pieces(entry.key, tensor_index, offset, destination)
            if not ((is_own_state or is_uniform or record["follows"]) and _is_covered(pieces, offset, destination)):
                pieces = self._collect_pieces_of_all_ranks(entry.key, tensor_index, path)
            if not _is_covered(pieces, offset, destination):
                raise self._make_per_rank_error(entry.key, path)
            reads.extend((piece, offset, destination) for piece in pieces if _count_overlap(piece, offset, destination))
        return target

    def _read_subclass(self, record: TensorRecord, template: torch.Tensor) -> torch.Tensor:
        inner_tensors = {}
        for name, inner_record in record["subclass"]["inner"].items():
            stored = _get_metadata(inner_record)
            inner = torch.empty(stored.shape, dtype=stored.dtype, device=tensors.select_device(stored.device))
            self._copy_pieces([(piece, (0,) * inner.dim(), inner) for piece in inner_record["pieces"]])
            inner_tensors[name] = self._read_subclass(inner_record, inner) if "subclass" in inner_record else inner
        metadata = tensors.deserialize(self._blocks.read_block(record["subclass"]["bytes"]))
        return subclasses.unflatten(
            subclasses.FlattenedTensor(record["subclass"]["name"], inner_tensors, metadata), template
        )

    def _copy_pieces(self, reads: list[PieceRead], is_replicated: bool = False) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            locations = [piece["bytes"] for piece, _, _ in reads]
            self._blocks.read_blocks(
                locations, lambda index, data: self._copy_piece(data, *reads[index]), is_replicated
            )

    def _copy_piece(self, data: Any, piece: Piece, offset: tuple[int, ...], destination: torch.Tensor) -> None:
        source = torch.frombuffer(data, dtype=destination.dtype).view(piece["shape"])
        overlap = _intersect(piece, offset, destination)

        def get_slices(origin: Any) -> tuple[slice, ...]:
            return tuple(
                slice(dimension_range.start - start, dimension_range.stop - start)
                for dimension_range, start in zip(overlap, origin, strict=True)
            )

        destination[get_slices(offset)].copy_(source[get_slices(piece["offset"])])

    @cached_property
    def _format_2_indexes(self) -> list[dict[str, EntryIndex]]:
        return self._blocks.read_indexes(self._manifest["indexes"])

    def _get_equal_variants(self, key: str) -> list[EntryIndex]:
        """Return the ranks' distinct indexes of an entry, after raising if they differ in more than tensor values."""
        if key in self._variants:
            return self._variants[key]
        if self._is_format_2:
            variants = [indexes[key] for indexes in self._format_2_indexes if key in indexes]
            rank_count = len(variants)
        else:
            variants = self._blocks.read_indexes([variant["index"] for variant in self._manifest["entries"][key]])
            rank_count = sum(len(variant["ranks"]) for variant in self._manifest["entries"][key])
        shapes = {str([record["shape"] for record in variant["tensors"]]) for variant in variants}
        locations = {variant["bytes"][-1]: variant["bytes"] for variant in variants}.values()
        states = (tensors.deserialize(self._blocks.read_block(location)) for location in locations)
        has_equal_state = len(locations) == 1 or len(set(map(tensors.serialize_canonically, states))) == 1
        if rank_count != self.world_size or len(shapes) > 1 or not has_equal_state:
            raise self._make_per_rank_error(key, ())
        self._variants[key] = variants
        return variants

    def _collect_expected_pieces(
        self, key: str, tensor_index: int, offset: tuple[int, ...], destination: torch.Tensor
    ) -> list[Piece]:
        """Read only the indexes of the ranks that hold `destination` if the tensor was divided as by `torch.chunk`."""
        record = self.indexes[key]["tensors"][tensor_index]
        if not (record["placements"] and isinstance(dimension := record["placements"][0], int)):
            return []
        shard_length = math.ceil(record["shape"][dimension] / self.world_size)
        ranks = range(
            offset[dimension] // shard_length,
            math.ceil((offset[dimension] + destination.shape[dimension]) / shard_length),
        )
        if unread_ranks := [rank for rank in ranks if (key, rank) not in self._indexes_by_rank]:
            locations = {
                rank: variant["index"] for variant in self._manifest["entries"][key] for rank in variant["ranks"]
            }
            indexes = self._blocks.read_indexes(locations[rank] for rank in unread_ranks)
            self._indexes_by_rank |= {(key, rank): index for rank, index in zip(unread_ranks, indexes, strict=True)}
        pieces = (
            piece for rank in ranks for piece in self._indexes_by_rank[key, rank]["tensors"][tensor_index]["pieces"]
        )
        return list({str(piece["offset"]): piece for piece in pieces}.values())

    def _collect_pieces_of_all_ranks(self, key: str, tensor_index: int, path: tensors.StatePath) -> list[Piece]:
        pieces_by_offset: dict[str, Piece] = {}
        for variant in self._get_equal_variants(key):
            for piece in variant["tensors"][tensor_index]["pieces"]:
                other = pieces_by_offset.setdefault(str(piece["offset"]), piece)
                if (other["shape"], other["bytes"][-1]) != (piece["shape"], piece["bytes"][-1]):
                    raise self._make_per_rank_error(key, path)
        pieces = list(pieces_by_offset.values())
        # The pieces that format 2 recorded for strided shards overlap, and end before the tensor does.
        for dimension, length in enumerate(self.indexes[key]["tensors"][tensor_index]["shape"]):
            if max((piece["offset"][dimension] + piece["shape"][dimension] for piece in pieces), default=0) != length:
                raise self._make_per_rank_error(key, path)
        return pieces

    def _make_per_rank_error(self, key: str, path: tensors.StatePath) -> MismatchError:
        description = " ".join([key, ".".join(map(str, path))]).strip()
        return PerRankStateError(
            f"was saved by {self.world_size} ranks, and {description} differs between them",
            f"so it cannot be resharded. Load it with {self.world_size} ranks and the same sharding, "
            "or do not pass it to `Checkpoints`.",
        )


def _iterate_locations(index: Any) -> Iterator[Any]:
    for key, value in index.items() if isinstance(index, dict) else enumerate(index):
        if key == "bytes" and isinstance(value, list) and isinstance(value[0], int):
            yield value
        elif isinstance(value, dict | list):
            yield from _iterate_locations(value)


def _get_metadata(record: TensorRecord) -> tensors.TensorMetadata:
    dtype = getattr(torch, record["dtype"])
    return tensors.TensorMetadata(tuple(record["shape"]), dtype, record["device"], tuple(record["placements"]))


def _intersect(piece: Piece, offset: tuple[int, ...], destination: torch.Tensor) -> list[range]:
    """Return, for each dimension of the full tensor, the range that `piece` and `destination` at `offset` share."""
    dimensions = zip(piece["offset"], piece["shape"], offset, destination.shape, strict=True)
    return [
        range(
            max(piece_start, destination_start), min(piece_start + piece_length, destination_start + destination_length)
        )
        for piece_start, piece_length, destination_start, destination_length in dimensions
    ]


def _count_overlap(piece: Piece, offset: tuple[int, ...], destination: torch.Tensor) -> int:
    return math.prod(map(len, _intersect(piece, offset, destination)))


def _is_covered(pieces: list[Piece], offset: tuple[int, ...], destination: torch.Tensor) -> bool:
    return sum(_count_overlap(piece, offset, destination) for piece in pieces) == destination.numel()
