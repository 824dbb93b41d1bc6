"""Reads and resumes a DataLoader with indexes. Only its sampler is replayed, so no skipped sample is read."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..digests import hash_value
from . import generators, inspection
from .epoch_reader import EpochReader, ReaderState
from .index_order import IndexOrder, StoredIndexes
from .workers import SeededIndexes, WorkerInitializer

# An epoch with up to this many indexes is stored. For a larger one, the state at its start is, if that reproduces it.
MAX_ALWAYS_STORED_INDEXES = 1 << 18
MAX_DRAWN_INDEXES = 1 << 26  # A longer epoch, like an endless one, is drawn batch by batch.
_ORDER_REMEDY = "Seed the sampler and whatever selects its samples, in the same way in each run."


def can_replace_sampler(loader: Any) -> bool:
    """Return False for a subclass that reads another loader, or an iterator that it has already created."""
    return inspection.is_map_style_loader(loader) and not any(
        isinstance(value, DataLoader | Iterator) and name not in ("_iterator", "sampler", "batch_sampler", "generator")
        for name, value in vars(loader).items()
    )


class _IndexFeed:
    """The sampler of the loader's copy. Persistent workers keep it for all epochs."""

    def __init__(self, get_length: Callable[[], int]) -> None:
        self.batches: Iterator[Any] = iter(())
        self._get_length = get_length

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def __len__(self) -> int:
        return self._get_length()


class IndexedReader(EpochReader):
    def __init__(self, loader: Any, accepts_other_order: bool) -> None:
        samplers = inspection.list_samplers(loader)
        super().__init__(loader, samplers, accepts_other_order)
        self._sampler_name = name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._feed = _IndexFeed(lambda: len(getattr(loader, name)))
        self._copy: Any = None
        self._order = IndexOrder(iter(()))
        self._seed = 0
        used_samplers = inspection.list_parts(getattr(loader, name), ("sampler", "batch_sampler"))
        self._custom_samplers = [sampler for sampler in used_samplers if _may_have_hidden_state(sampler)]
        self._stored_indexes: StoredIndexes | None = None
        self._attribute_digests: dict[str, str] | None = None  # Of a sampler that was drawn ahead of its loader.
        self._watched_count = 0
        # If set, it returns the batches that replace the sampler's in the resumed epoch.
        self.get_resharded_batches: Callable[[], Iterable[Any]] | None = None

    def read_epoch(self, epoch: int, previous_state: ReaderState) -> Iterator[Any]:
        self.get_resharded_batches = None
        self._seed, self._pass_count = (
            previous_state.get("seed", self._seed),
            previous_state.get("passes", self._pass_count),
        )
        if self._custom_samplers and "order" in previous_state:
            with generators.preserve_global_state():
                inspection.set_epoch(self._loader, previous_state["epoch"])
                self._replay(previous_state["epoch"], math.inf, previous_state)
                self.restore_owned(previous_state["owned now"])
                inspection.set_epoch(self._loader, epoch)
        self._draw_new_order(epoch)
        return self._read(epoch, 0)

    def resume_epoch(self, epoch: int, skip_count: int, stored: ReaderState) -> Iterator[Any]:
        self._seed = stored.get("seed", 0)
        if "order" not in stored:
            self._return_to_start(stored)
            self._draw_new_order(epoch)
            self._order.draw(skip_count, first_kept=skip_count)
        elif not self._replay(epoch, skip_count, stored):
            if "indexes" in stored:
                self._order.pending = dict(enumerate(StoredIndexes.decode(stored["indexes"]), skip_count))
                self._order.drawn_count, self._order.digest, self._order.is_complete = stored["order"]
            elif not self._accepts_other_order:
                raise self._make_order_error(epoch, stored["order"][0], _ORDER_REMEDY)
        if "indexes" in stored:
            self._stored_indexes = StoredIndexes.encode(self._order.pending, skip_count)
        if skip_count or "order" in stored:
            self._return_to_save(stored)
        self._watch_attributes()
        return self._read(epoch, skip_count)

    def get_state(self, consumed_count: int | None) -> ReaderState:
        state, order = super().get_state(consumed_count) | {"seed": self._seed}, self._order
        if self._start_state:
            state["order"] = order.drawn_count, order.digest, order.is_complete
        if consumed_count is not None and consumed_count < order.drawn_count:
            self._reject_changed_sampler()
        if consumed_count is not None and self._stored_indexes:
            state["indexes"] = self._stored_indexes.get_remaining(consumed_count)
        return state

    def _begin_pass(self, epoch: int) -> IndexOrder:
        """Use the global generator as iterating over the loader would: for the sampler and for the workers' seed."""
        sampler = getattr(self._loader, self._sampler_name)
        order = IndexOrder(iter(self.get_resharded_batches() if self.get_resharded_batches else sampler))
        if not (epoch and self._loader.persistent_workers):
            self._seed = int(torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator))
        self._pass_count += 1
        return order

    def _draw_new_order(self, epoch: int) -> None:
        """Draw all of a custom sampler's epoch, which can then be stored even if nothing could reproduce it."""
        self._record_start(epoch)
        self._stored_indexes = self._attribute_digests = None
        batch_count = inspection.get_length(getattr(self._loader, self._sampler_name))
        expected_count = (batch_count or 0) * (inspection.get_batch_size(self._loader) or 1)
        if not self._custom_samplers or self._accepts_other_order or expected_count > MAX_DRAWN_INDEXES:
            self._order = self._begin_pass(epoch)
            return
        may_be_large = (
            batch_count is not None
            and max(expected_count, inspection.get_length(self._loader.dataset) or 0) > MAX_ALWAYS_STORED_INDEXES
        )
        attributes = self._owned.capture_attributes(includes_unchanged=True) if may_be_large else None
        self._order = order = self._begin_pass(epoch)
        # A sampler may be endless, and its length may be an estimate.
        if batch_count is None:
            order.draw(index_count=MAX_ALWAYS_STORED_INDEXES)
        else:
            order.draw(2 * batch_count + 1, MAX_DRAWN_INDEXES)
        is_small = order.index_count <= MAX_ALWAYS_STORED_INDEXES
        if order.is_complete and (is_small or attributes is None or not self._is_reproducible(epoch, attributes)):
            self._stored_indexes = StoredIndexes.encode(order.pending, 0)
        self._watch_attributes()

    def _is_reproducible(self, epoch: int, start_attributes: list[dict[str, Any]]) -> bool:
        """Draw the epoch a second time from the state at its start, and undo that."""
        # An iterator that the sampler keeps cannot be rewound.
        reachable_objects = generators.find_reachable_objects(self._custom_samplers).values()
        if any(isinstance(value, Iterator) for value in reachable_objects):
            return False
        owned = self._capture_owned()
        with generators.preserve_global_state():
            self._owned.restore_attributes(start_attributes)
            self._return_to_start(self._start_state)
            second_order = self._begin_pass(epoch)
            second_order.draw(self._order.drawn_count + 1, first_kept=math.inf)
        self.restore_owned(owned)
        return second_order.digest == self._order.digest

    def _replay(self, epoch: int, skip_count: float, stored: ReaderState) -> bool:
        """Draw what had been drawn at the save, and return whether it is the same."""
        drawn_count, digest, is_complete = stored["order"]

        def draw_again() -> bool:
            self._return_to_start(stored)
            self._order = self._begin_pass(epoch)
            self._order.draw(drawn_count + is_complete, first_kept=skip_count)
            return self._order.digest == digest

        is_same = draw_again()
        # State that cannot be captured, such as an iterator, may depend on how often the sampler has been read.
        if not is_same and is_complete and self._custom_samplers:
            is_same = any(draw_again() for _ in range(stored["passes"] - 1))
        self._start_state = {key: stored[key] for key in ("epoch", "random", "owned")}
        self._pass_count = stored["passes"]
        return is_same

    def _watch_attributes(self) -> None:
        """A generator function may read its attributes for each batch, but it was read ahead of their changes."""
        self._watched_count = self._order.drawn_count  # Drawing more may change the attributes.
        is_lazy = any(map(_iterates_lazily, self._custom_samplers))
        self._attribute_digests = (
            self._owned.hash_attributes()
            if is_lazy and len(self._order.pending) > 1 and not self._accepts_other_order
            else None
        )

    def _reject_changed_sampler(self) -> None:
        if self._attribute_digests is None or self._watched_count != self._order.drawn_count:
            return
        digests = self._owned.hash_attributes()
        if names := [
            name
            for name, digest in self._attribute_digests.items()
            if digests.get(name) != digest and not name.endswith(".epoch")
        ]:
            raise ValueError(
                f"{', '.join(names)} has changed during the epoch, but the epoch's order was drawn and stored at its "
                "start. If the change is meant for the next epoch, make `__iter__` return an iterator over a list. If "
                'it must apply at once, pass accept_changes=["data_order"]. A resumed epoch then has another order.'
            )

    def _read(self, epoch: int, skip_count: int) -> Iterator[Any]:
        """Iterate over a copy of the loader that takes its indexes from the order."""
        self._feed.batches = _feed_batches(
            self._order, skip_count, (self._seed, epoch) if self._loader.num_workers else None
        )
        loader = copy.copy(self._loader)
        vars(loader).update(
            {self._sampler_name: self._feed},
            generator=torch.Generator(torch.get_default_device()).manual_seed(self._seed),
            worker_init_fn=WorkerInitializer(loader.worker_init_fn, loader.collate_fn),
            _initial_iter_for_state_dict=False,  # torchdata's `state_dict` creates an iterator, which the copy lacks.
            in_order=True,  # Otherwise the consumed batches would not be the first of the order.
            _iterator=getattr(self._copy, "_iterator", None) if loader.persistent_workers else None,
        )
        self._copy = loader if loader.persistent_workers else None
        for number, batch in enumerate(loader, skip_count + 1):
            if number == skip_count + 1:
                self.get_resharded_batches = None
                self._owned.find_generators()
            if number == self._order.drawn_count:
                self._reject_changed_sampler()
                self._attribute_digests = None
            yield batch


def _feed_batches(order: IndexOrder, skip_count: int, worker_seed: tuple[int, int] | None) -> Iterator[Any]:
    for number in itertools.count(skip_count):
        order.draw(number + 1, first_kept=number)
        if number not in order.pending:
            return
        batch = order.pending.pop(number)
        if worker_seed is None:
            yield batch
        else:  # With the indexes in the seed, ranks get equal random numbers only for equal samples.
            yield SeededIndexes(batch, generators.derive_seed(worker_seed, number, hash_value(batch)))


def _may_have_hidden_state(sampler: Any) -> bool:
    """torch's samplers depend only on their generators and attributes, and a sequence only on its items."""
    module = getattr(getattr(type(sampler), "__iter__", None), "__module__", "")
    is_sequence = isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor)
    return not (is_sequence or module.startswith(("torch.utils.data", "torchdata")))


def _iterates_lazily(sampler: Any) -> bool:
    return inspect.isgeneratorfunction(getattr(type(sampler), "__iter__", None))
