"""Rejects loaders that would make the ranks hang, or use N GPUs for the work of one."""

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from ..digests import to_bytes_array
from ..loaders import generators
from ..loaders.inspection import is_map_style_loader, list_parts
from . import tensors
from .group import CheckpointGroup


def validate_lengths(length: int | None, group: CheckpointGroup) -> None:
    if len(set(lengths := group.run_on_all_ranks(lambda: length))) > 1:
        raise ValueError(
            f"The ranks' loaders have different lengths, {lengths}, so some ranks would hang. "
            "Give them equally many batches, or pass `max_steps`."
        )


def validate_sampler(loader: Any, group: CheckpointGroup) -> bool:
    """Raise if the sampler gives all ranks the same samples. Return False if the sampler alone does not show that."""
    samplers = list_parts(loader) if is_map_style_loader(loader) else []
    if distributed_sampler := next((item for item in samplers if isinstance(item, DistributedSampler)), None):
        _reject_if_equal(group, lambda: f"{distributed_sampler.rank} of {distributed_sampler.num_replicas}")
        return True
    sampler = loader.batch_sampler.sampler if samplers and hasattr(loader.batch_sampler, "sampler") else None
    if type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement):
        _reject_if_equal(group, lambda: _hash_samples(_read_probe_samples(loader.dataset)))
        return True
    return False


def validate_first_batch(batches: Iterator[Any], group: CheckpointGroup | None) -> Iterator[Any]:
    """Yield `batches`, after raising if the first is equal in all ranks of `group`. With no `group`, do not check."""
    if group:
        first_batch = list(itertools.islice(batches, 1))
        _reject_if_equal(group, lambda: _hash_samples(first_batch))
        yield from first_batch
    yield from batches


def _reject_if_equal(group: CheckpointGroup, describe: Any) -> None:
    descriptions = set(group.run_on_all_ranks(describe))
    if len(descriptions) == 1 and None not in descriptions:
        raise ValueError(
            f"The loader gives all {group.size} ranks the same samples. Give it `sampler=DistributedSampler(dataset)`, "
            "or pass `same_samples=True` if that is intended, as with tensor parallelism or one model in each rank."
        )


def _read_probe_samples(dataset: Any) -> list[Any]:
    count = len(dataset)
    with generators.preserve_global_state():
        # Random augmentation must not make equal samples look different.
        generators.seed_generators([random, np.random, torch.default_generator], 0)
        return [count, *(dataset[i] for i in (0, count // 2, count - 1) if count)]


def _hash_samples(value: Any) -> str | None:
    """Return None if `value` contains an object that cannot be compared by content."""
    if isinstance(value, Mapping | list | tuple):
        hashes = [_hash_samples(item) for item in (value.values() if isinstance(value, Mapping) else value)]
        return None if None in hashes else xxhash.xxh3_64_hexdigest(str(hashes).encode())
    if tensors.is_dense(value) and not tensors.is_sharded(value):
        return xxhash.xxh3_64_hexdigest(to_bytes_array(value.detach()).data)
    if hasattr(value, "tobytes"):  # An array or an image.
        return xxhash.xxh3_64_hexdigest(value.tobytes())
    return repr(value) if isinstance(value, str | bytes | int | float | None) else None
