"""The ranks of a node divide the copying of the tensors that they have in common.

Each rank reads all of its own tensors to compute their keys, so replicas that differ are each copied.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import torch
import xxhash

from ..digests import to_bytes_array
from ..repository.blocks import SMALL_BLOCK_BYTES
from .group import CheckpointGroup
from .snapshot import StagedBlock
from .staging import StagingBuffer

_CHUNK_WORDS = 1 << 20  # A fingerprint takes 16 bytes of GPU memory for each.


def copy_tensors(
    tensors: Mapping[int, torch.Tensor],
    sharded_positions: Collection[int],
    buffer: StagingBuffer,
    group: CheckpointGroup,
) -> dict[int, StagedBlock]:
    """All ranks of the node's `group` call this. A block that another rank has copied has a key and no data."""
    keys: dict[int, str] = {}

    def describe_candidates() -> dict[str, int]:
        candidates = {
            position: tensor
            for position, tensor in tensors.items()
            if position not in sharded_positions and tensor.nbytes >= SMALL_BLOCK_BYTES
        }
        keys.update(compute_keys(candidates))
        return {key: tensors[position].nbytes for position, key in keys.items()}

    owners = assign_owners(group.run_on_all_ranks(describe_candidates)) if group.size > 1 else {}
    own_positions = [position for position in tensors if position not in keys or owners[keys[position]] == group.rank]
    blocks = dict(zip(own_positions, buffer.copy([tensors[position] for position in own_positions]), strict=True))
    for position, key in keys.items():
        blocks.setdefault(position, StagedBlock(tensors[position].nbytes)).key = key
    return blocks


def assign_owners(sizes_by_rank: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """Give each key to the least loaded rank that has it. The shares depend on no value, so buffers keep their size."""
    holders: dict[str, list[int]] = {}
    for rank, sizes in enumerate(sizes_by_rank):
        for key in sizes:
            holders.setdefault(key, []).append(rank)
    loads, owners = [0] * len(sizes_by_rank), {}
    for key, ranks in holders.items():
        owners[key] = owner = min(ranks, key=loads.__getitem__)
        loads[owner] += sizes_by_rank[owner][key]
    return owners


def compute_keys(tensors: Mapping[int, torch.Tensor]) -> dict[int, str]:
    """Tensors with equal keys have equal bytes. One that gets no key is copied by each rank."""
    keys = {
        position: xxhash.xxh3_128_hexdigest(to_bytes_array(tensor).data)
        for position, tensor in tensors.items()
        if tensor.is_cpu
    }
    return keys | compute_fingerprints({position: tensor for position, tensor in tensors.items() if tensor.is_cuda})


def compute_fingerprints(tensors: Mapping[int, torch.Tensor]) -> dict[int, str]:
    """Hash the tensors on their device, as sums of 32-bit words times random 64-bit factors.

    Two tensors that differ get one fingerprint with a probability of at most 2**-33.
    """
    sums: dict[int, torch.Tensor] = {}
    for position, tensor in tensors.items():
        with suppress(RuntimeError):  # Its bytes are not aligned words, or the GPU has no memory left.
            factors, chunks = _get_factors(tensor.device), tensor.reshape(-1).view(torch.int32).split(_CHUNK_WORDS)
            sums[position] = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks])
    return {
        position: f"{tensors[position].nbytes} {xxhash.xxh3_128_hexdigest(to_bytes_array(values).data)}"
        for position, values in sums.items()
    }


@functools.cache
def _get_factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return (
        torch.empty(_CHUNK_WORDS, dtype=torch.int64, device="cpu")
        .random_(-(2**63), None, generator=generator)
        .to(device)
    )


def compute_digests(blocks: Sequence[StagedBlock], group: CheckpointGroup) -> None:
    """All ranks of the node's `group` call this. Each hashes the blocks that it holds."""

    def hash_own_blocks() -> dict[str, str]:
        for block in blocks:
            if block.data is not None:
                block.digest = xxhash.xxh3_128_hexdigest(block.data)
        return {block.key: block.digest for block in blocks if block.key and block.digest}

    digests = group.run_and_reduce(hash_own_blocks, lambda parts: functools.reduce(dict.__or__, parts))
    for block in blocks:
        block.digest = block.digest or digests[block.key]
