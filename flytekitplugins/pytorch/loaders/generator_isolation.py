"""Lets a stream use the global generators as if the loop's body drew no numbers, as in a replay."""

import copy
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..digests import hash_value
from . import generators

_GENERATORS = (random, np.random, torch.default_generator)


class GeneratorIsolation:
    """It isolates one pass over a stream, after its first batch."""

    def iterate(self, batches: Iterator[Any]) -> Iterator[Any]:
        next_batches = list(itertools.islice(batches, 1))
        # Swapping NumPy's bit generator is a hundred times faster than copying its state.
        self._inactive = random.getstate(), copy.deepcopy(np.random.get_bit_generator()), torch.get_rng_state()
        self._shared_digests, self._count = dict(enumerate(self._hash_inactive())), 0
        while next_batches:
            yield next_batches.pop()
            self._swap()
            try:
                next_batches = list(itertools.islice(batches, 1))
            finally:
                self._swap()
            self._count += 1
            if self._count.bit_count() == 1 or not next_batches:
                self._reseed_shared_generators()

    def get_state(self) -> tuple[Any, ...]:
        python_state, numpy_generator, torch_state = self._inactive
        return python_state, numpy_generator.state, torch_state, dict(self._shared_digests), self._count

    def set_state(self, state: tuple[Any, ...]) -> None:
        numpy_generator = self._inactive[1]
        python_state, numpy_generator.state, torch_state, shared_digests, self._count = state
        self._inactive, self._shared_digests = (python_state, numpy_generator, torch_state), dict(shared_digests)

    def _swap(self) -> None:
        python_state, numpy_generator, torch_state = self._inactive
        self._inactive = random.getstate(), np.random.get_bit_generator(), torch.get_rng_state()
        random.setstate(python_state)
        np.random.set_bit_generator(numpy_generator)
        torch.set_rng_state(torch_state)

    def _reseed_shared_generators(self) -> None:
        """Reseed the body's copy of each generator that the stream has used, or both would get the same numbers."""
        for index, digest in enumerate(self._hash_inactive()):
            if self._shared_digests.get(index, digest) != digest:
                del self._shared_digests[index]
                generators.seed_generators([_GENERATORS[index]], generators.derive_seed(digest))

    def _hash_inactive(self) -> list[str]:
        python_state, numpy_generator, torch_state = self._inactive
        return list(map(hash_value, (python_state, numpy_generator.state, torch_state)))
