"""Lays out a checkpoint: one file for each rank, in which a block that several ranks hold is stored once.

torch's own writer assumes that tensors of one name are equal in all ranks, and keeps no checksums. This one compares
the digests of their bytes.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ..repository.blocks import SMALL_BLOCK_BYTES
from ..repository.manifest import Manifest, merge_entry_locations
from ..repository.transfers import choose_part_size
from .group import CheckpointGroup
from .snapshot import Snapshot, StagedBlock, is_sharded_record

# Among the ranks that hold a block, the one with the lowest pseudorandom priority writes it.
_NO_PRIORITY = 2**64 - 1
_BLOCK_DTYPE = np.dtype([("digest", "S16"), ("priority", "u8"), ("writer", "i8"), ("offset", "i8"), ("size", "i8")])


@dataclass(frozen=True)
class RankFile:
    blocks: list[StagedBlock]
    part_size: int


def plan_files(
    snapshot: Snapshot, blocks: Sequence[StagedBlock], step: int, group: CheckpointGroup, is_split: bool
) -> tuple[RankFile, Manifest]:
    """All ranks call this. Return this rank's file and, in rank 0, the manifest's fields that describe all files."""
    digests = [block.digest for block in blocks]
    distinct_blocks = dict(zip(digests, blocks, strict=True))
    distinct_blocks |= {block.digest: block for block in blocks if block.data is not None}
    locations, own_blocks = _assign_writers(distinct_blocks, group)
    file_size, index_locations = sum(block.size for block in own_blocks), {}
    for key, index in snapshot.indexes.items():
        data = json.dumps(index, default=lambda reference: locations[digests[reference.position]]).encode()
        own_blocks.append(StagedBlock(len(data), data, digest=xxhash.xxh3_128_hexdigest(data)))
        index_locations[key] = [group.rank, file_size, len(data), own_blocks[-1].digest]
        file_size += len(data)
    part_size = choose_part_size(file_size) if is_split else file_size
    common_digests = {
        key: _hash_common_state(index, digests) for key, index in snapshot.indexes.items() if "bytes" in index
    }
    reports = group.collect_on_rank_zero(lambda: (step, index_locations, common_digests, [file_size, part_size]))
    steps, locations_by_rank, digests_by_rank, rank_files = zip(*reports, strict=True)
    uniform_keys = [
        key
        for key, digest in digests_by_rank[0].items()
        if digest and all(other.get(key) == digest for other in digests_by_rank)
    ]
    return RankFile(own_blocks, part_size), {
        "step": max(steps),  # Ranks with uneven data may be at different steps.
        "world_size": group.size,
        "entries": merge_entry_locations(locations_by_rank),
        "uniform": uniform_keys,
        "rank_files": list(rank_files),
    }


def _hash_common_state(index: dict[str, Any], digests: Sequence[str]) -> str:
    """Return a digest of all that must be equal in all ranks for a load at another world size.

    It is "" for an entry with a tensor whose ranks a reader must compare itself, such as one of a replicated shard.
    """
    parts = [digests[index["bytes"].position]]
    for record in index["tensors"]:
        is_sharded = is_sharded_record(record)
        if "subclass" in record or (is_sharded and len(record["placements"]) > 1):
            return ""
        parts.append(str([record["shape"], record["dtype"], record["placements"]]))
        if not (is_sharded or record["follows"]):
            parts += [str(piece["offset"]) + digests[piece["bytes"].position] for piece in record["pieces"]]
    return xxhash.xxh3_64_hexdigest(" ".join(parts).encode())


def _assign_writers(
    blocks: dict[str, StagedBlock], group: CheckpointGroup
) -> tuple[dict[str, list[Any]], list[StagedBlock]]:
    """Assign each block to one of the ranks that hold it. Return each block's location, and this rank's blocks.

    Each rank passes the distinct blocks of its subtree to its parent, and gets back only their locations.
    """
    own = np.zeros(len(blocks), _BLOCK_DTYPE)
    own["digest"], own["size"] = list(map(bytes.fromhex, blocks)), [block.size for block in blocks.values()]
    own["writer"] = group.rank
    own["offset"] = range(len(blocks))  # Until rank 0 has assigned it, this is the block's position.
    own["priority"] = [
        _NO_PRIORITY if block.data is None else xxhash.xxh3_64_intdigest(digest.encode(), group.rank) >> 1
        for digest, block in blocks.items()
    ]
    parts = [own, *(np.frombuffer(group.receive(child), _BLOCK_DTYPE) for child in group.children)]
    candidates = np.concatenate(parts)
    order = candidates["priority"].argsort()
    _, first_indexes, inverse = np.unique(candidates["digest"][order], return_index=True, return_inverse=True)
    assigned = candidates[order[first_indexes]]
    if group.parent is None:
        _assign_offsets(assigned)
    else:
        group.send(group.parent, assigned.tobytes())
        assigned = np.frombuffer(group.receive(group.parent), _BLOCK_DTYPE)
    candidates[order] = assigned[inverse]
    own, *answers = np.split(candidates, np.cumsum(list(map(len, parts)))[:-1])
    for child, answer in zip(group.children, answers, strict=True):
        group.send(child, answer.tobytes())
    locations = {
        digest: [*location, digest]
        for digest, location in zip(blocks, own[["writer", "offset", "size"]].tolist(), strict=True)
    }
    own_digests = [digest for digest, location in locations.items() if location[0] == group.rank]
    return locations, [blocks[digest] for digest in sorted(own_digests, key=lambda digest: locations[digest][1:3])]


def _assign_offsets(blocks: np.ndarray) -> None:
    """A file has its blocks in the order of their writer's state, so that neighbors can be read together."""
    order = np.lexsort((blocks["offset"], blocks["size"] < SMALL_BLOCK_BYTES, blocks["writer"]))
    sizes, writers = blocks["size"][order], blocks["writer"][order]
    starts = sizes.cumsum() - sizes
    blocks["offset"][order] = starts - starts[np.searchsorted(writers, writers)]
