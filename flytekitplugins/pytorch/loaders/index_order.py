"""The order of an epoch's indexes, as it is drawn from a sampler and as it is stored."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from ..digests import SCALAR_TYPES, hash_parts, list_parts
from . import inspection
from .owned_state import to_index_tensor


class IndexOrder:
    """The batches of indexes that one pass over a sampler has drawn."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self.pending: dict[int, Any] = {}  # By batch number, until the loader takes them.
        self.drawn_count, self.index_count, self.digest, self.is_complete = 0, 0, "", False
        self._batches = batches

    def draw(self, batch_count: float = math.inf, index_count: float = math.inf, first_kept: float = 0) -> None:
        """Draw until either count or the end is reached. Batches before the number `first_kept` are discarded."""
        while self.drawn_count < batch_count and self.index_count < index_count and not self.is_complete:
            try:
                batch = next(self._batches)
            except StopIteration:
                self.is_complete = True
                return
            is_list = type(batch) is list
            is_plain = type(batch) is int or (is_list and batch and type(batch[0]) is int)
            self.digest = hash_parts([repr(batch).encode()] if is_plain else list_parts(batch), self.digest)
            if self.drawn_count >= first_kept:
                self.pending[self.drawn_count] = list(batch) if is_list else batch  # A sampler may reuse its list.
            self.drawn_count += 1
            self.index_count += max(1, inspection.get_length(batch) or 1)


@dataclass(frozen=True)
class StoredIndexes:
    """The batches of an epoch from the number `first_number` on."""

    first_number: int
    batches: list[Any]  # Only if the indexes are not integers.
    indexes: torch.Tensor | None = None
    offsets: torch.Tensor | None = None  # None if each batch is a single index.

    @classmethod
    def encode(cls, pending: dict[int, Any], first_number: int) -> Self | None:
        """Return None if the indexes are objects that a checkpoint cannot hold."""
        batches = [batch for number, batch in pending.items() if number >= first_number]
        are_lists = all(type(batch) is list for batch in batches)
        indexes = list(itertools.chain.from_iterable(batches)) if are_lists else batches
        if all(issubclass(index_type, int | np.integer) for index_type in set(map(type, indexes))):
            offsets = to_index_tensor(np.cumsum([0, *map(len, batches)])) if are_lists else None
            return cls(first_number, [], to_index_tensor(indexes), offsets)
        return cls(first_number, batches) if all(map(_is_plain_data, batches)) else None

    def get_remaining(self, consumed_count: int) -> dict[str, Any]:
        start = consumed_count - self.first_number
        if self.indexes is None:
            return {"batches": self.batches[start:]}
        if self.offsets is None:
            return {"indexes": self.indexes[start:]}
        return {"indexes": self.indexes[int(self.offsets[start]) :], "sizes": self.offsets[start:].diff()}

    @staticmethod
    def decode(remaining: dict[str, Any]) -> list[Any]:
        if "sizes" not in remaining:
            return remaining["batches"] if "batches" in remaining else remaining["indexes"].tolist()
        indexes = iter(remaining["indexes"].tolist())
        return [list(itertools.islice(indexes, size)) for size in remaining["sizes"].tolist()]


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    is_numeric_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_numeric_array or type(value) in (*SCALAR_TYPES, torch.Tensor)
