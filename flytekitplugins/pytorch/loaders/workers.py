"""Seeds a loader's workers for each batch, so that a batch does not depend on which batches its worker read before."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .generators import find_reachable_objects, get_generator_kind, seed_generators

_owned_generators: list[Any] = []  # In a worker: those of its copies of the dataset and the collator.


@dataclass(frozen=True)
class SeededIndexes:
    """A worker unpickles a batch's indexes just before it reads them. That seeds it, and returns `indexes` alone.

    The dataset therefore needs no wrapper, and `get_worker_info().dataset` is the user's object.
    """

    indexes: Any
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self.indexes, self.seed)


def _seed_worker(indexes: Any, seed: int) -> Any:
    seed_generators([random, np.random, torch.default_generator, *_owned_generators], seed)
    return indexes


@dataclass(frozen=True)
class WorkerInitializer:
    """A `worker_init_fn`. It is pickled together with the loader's `collate_fn`, so both refer to one copy."""

    user_initializer: Callable[[int], None] | None
    collate_fn: Any

    def __call__(self, worker_id: int) -> None:
        if self.user_initializer:
            self.user_initializer(worker_id)
        objects = find_reachable_objects([getattr(get_worker_info(), "dataset", None), self.collate_fn])
        _owned_generators[:] = filter(get_generator_kind, objects.values())
