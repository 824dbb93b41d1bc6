"""`DataCursor`: iterates over a loader's epochs, and resumes at the exact next batch."""

import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from ..serialization import JsonModel, json_field
from . import generators, inspection
from .datasets_streams import DatasetsStreamReader, find_stream_holder
from .description import Difference, LoaderDescription, describe_loader
from .epoch_reader import EpochReader, ReaderState
from .indexed import IndexedReader, can_replace_sampler
from .streams import StatefulReader, StreamReader
from .wrappers import is_accelerate_loader, unwrap_loader

_KEYS_VALID_FOR_OTHER_DATA = ("random", "generators", "now", "seed", "owned", "owned now")


@dataclass(frozen=True)
class EpochSharding:
    """How ranks divide an epoch. After each step, they have together consumed a prefix of `get_sample_indices()`."""

    get_sample_indices: Callable[[], list[int]]
    world_size: int
    rank: int
    drop_last: bool = False


@dataclass
class DataPosition(JsonModel):
    """The position in the data, which is the same in all ranks."""

    epoch: int = json_field("epoch", default=0)
    # The samples of this epoch that were consumed at other world sizes.
    sample_offset: int = json_field("offset", default=0)
    batch_count: int = json_field("batches", default=0)  # The batches consumed after `sample_offset`.
    global_batch_size: int = json_field("width", default=0)  # 0 if it is unknown.
    loader_length: int | None = json_field("length", default=None)  # None if the loader has no length.
    is_exhausted: bool = json_field("exhausted", default=False)  # Whether the loader has signaled the epoch's end.


def _detect_sharding(loader: Any) -> EpochSharding | None:
    batches: Any = loader.batch_sampler if can_replace_sampler(loader) else None
    sampler: Any = batches.sampler if _is_plain_batch_sampler(batches) else None
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__:
        return None

    def get_sample_indices() -> list[int]:
        single_rank_sampler = copy.copy(sampler)
        single_rank_sampler.num_replicas, single_rank_sampler.rank = 1, 0
        single_rank_sampler.num_samples = single_rank_sampler.total_size = len(sampler.dataset)
        return list(single_rank_sampler)

    return EpochSharding(get_sample_indices, sampler.num_replicas, sampler.rank, sampler.drop_last)


def _detect_accelerate_sharding(loader: Any) -> EpochSharding | None:
    """accelerate gives the ranks whole batches in turn. Only these samplers' orders follow from the epoch alone."""
    samplers = inspection.list_samplers(loader)
    shard = next((sampler for sampler in samplers if hasattr(sampler, "num_processes")), None)
    batches = inspection.find_batch_sampler(loader if shard is None else shard)
    sampler = getattr(batches, "sampler", None)
    is_reproducible = type(sampler) is SequentialSampler or type(sampler).__name__ == "SeedableRandomSampler"
    if not is_reproducible or (shard is not None and shard.split_batches):
        return None
    world_size, rank = (1, 0) if shard is None else (shard.num_processes, shard.process_index)
    return EpochSharding(lambda: list(sampler or ()), world_size, rank, batches.drop_last)


def _is_plain_batch_sampler(batches: Any) -> bool:
    """torchdata has its own subclass, which batches in the same way."""
    return isinstance(batches, BatchSampler) and type(batches).__module__.startswith(("torch.", "torchdata."))


def _create_reader(loader: Any, accepts_other_order: bool, is_saved_elsewhere: bool) -> EpochReader:
    # The state of accelerate's loader is that of a batch that it has read ahead.
    is_stateful = inspection.has_state_dict(loader) and not (
        is_accelerate_loader(loader) or inspection.has_shuffle_buffer(loader)
    )
    # torchdata's loader can skip batches of any dataset, but does not verify them.
    if is_stateful and (
        is_saved_elsewhere or not isinstance(loader, DataLoader) or inspection.has_state_dict(loader.dataset)
    ):
        return StatefulReader(loader, accepts_other_order)
    if find_stream_holder(loader) is not None:
        return DatasetsStreamReader(loader, accepts_other_order)
    return (IndexedReader if can_replace_sampler(loader) else StreamReader)(loader, accepts_other_order)


class DataCursor:
    def __init__(
        self,
        loader: Any,
        accepted_changes: Collection[str] = (),
        is_saved_elsewhere: bool = False,
    ) -> None:
        """With `is_saved_elsewhere`, the caller also saves and loads the loader's `state_dict`."""
        self.source, self._wrapper, self._accepted_changes = loader, unwrap_loader(loader), accepted_changes
        self.loader = loader = self._wrapper.inner
        detect_sharding = _detect_accelerate_sharding if is_accelerate_loader(self.source) else _detect_sharding
        self._reader = _create_reader(loader, "data_order" in accepted_changes, is_saved_elsewhere)
        self._sharding = detect_sharding(loader) if isinstance(self._reader, IndexedReader) else None
        self.description = describe_loader(loader)
        self.position = self._make_epoch_start(0)
        self.is_resuming = False
        self._stored: ReaderState = {}  # The checkpoint's state, until the reader has taken it over.
        self._is_started = False  # Whether the reader has begun the epoch of `position`.

    def get_state(self, excludes_latest_batch: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the state that all ranks share, and this rank's own state."""
        position = replace(self.position, batch_count=self.position.batch_count - excludes_latest_batch)
        random_state = generators.get_global_state()
        is_in_epoch = self._is_started and not position.is_exhausted
        reader_state = self._stored or self._reader.get_state(position.batch_count if is_in_epoch else None)
        rank_state = reader_state | {"now": random_state, "started": is_in_epoch, "data": self.description.to_dict()}
        if not is_in_epoch:  # Between epochs, ranks with loaders of different lengths are at the same position.
            position = DataPosition(position.epoch, is_exhausted=position.is_exhausted)
        return position.to_dict(), rank_state

    @property
    def is_replayed(self) -> bool:
        """Whether only the digest of its batches can show that the loader has resumed at the right position."""
        return type(self._reader) in (StreamReader, DatasetsStreamReader) and not isinstance(self.loader, Sequence)

    def list_differences(self, rank_state: dict[str, Any], world_size_ratio: float) -> list[Difference]:
        """Compare the loader with the checkpoint's, which had `1 / world_size_ratio` times as many ranks."""
        if "data" not in rank_state:
            return []
        differences = self.description.list_differences(
            LoaderDescription.from_dict(rank_state["data"]), world_size_ratio
        )
        is_unordered = isinstance(self._reader, StreamReader) and "data_order" in self._accepted_changes
        return [difference for difference in differences if not (is_unordered and difference.name == "dataset")]

    def resume(self, shared_state: dict[str, Any], rank_state: dict[str, Any], is_same_world_size: bool) -> None:
        """Continue from `get_state()`. At a different world size, `rank_state` is rank 0's."""
        stored, start = DataPosition.from_dict(shared_state), self._make_epoch_start(shared_state["epoch"])
        changes = (
            {difference.name for difference in self.list_differences(rank_state, 1)} if is_same_world_size else set()
        )
        self._stored, self.is_resuming = dict(rank_state) if is_same_world_size else {}, True
        self._is_started = rank_state.get("started", True)
        if changes:  # They were accepted. The sampler may draw another order now.
            self._stored = {key: value for key, value in self._stored.items() if key in _KEYS_VALID_FOR_OTHER_DATA}
        has_same_batches = (stored.global_batch_size, stored.loader_length) == (
            start.global_batch_size,
            start.loader_length,
        )
        if stored.is_exhausted or not self._is_started:
            batch_count = (start.loader_length or 0) * stored.is_exhausted
            self.position = replace(start, batch_count=batch_count, is_exhausted=stored.is_exhausted)
            self._reader.restore_owned(self._stored.get("owned now"))
        elif has_same_batches and (is_same_world_size or self._sharding) and changes <= {"dataset"}:
            self.position = stored
        elif batch_size := self._get_stored_batch_size(stored, rank_state, is_same_world_size, changes):
            self.position = replace(start, sample_offset=stored.sample_offset + stored.batch_count * batch_size)
            self._stored = {key: value for key, value in self._stored.items() if key in _KEYS_VALID_FOR_OTHER_DATA}
        elif changes or (not stored.sample_offset and stored.batch_count in (0, stored.loader_length)):
            is_complete = bool(stored.batch_count) and stored.batch_count == stored.loader_length
            self.position = replace(
                start, batch_count=(start.loader_length or 0) * is_complete, is_exhausted=is_complete
            )
            self._stored, self._is_started = {}, False
        else:
            raise ValueError(
                "The checkpoint is from the middle of an epoch, with a different world size or loader length. Only a "
                "DataLoader with a DistributedSampler can resume there. Use the same world size and data."
            )

    def _get_stored_batch_size(
        self, stored: DataPosition, rank_state: dict[str, Any], is_same_world_size: bool, changes: set[str]
    ) -> int:
        """Return how many samples of the order each stored batch took, or 0 if the rest cannot be batched anew."""
        if "dataset_length" in changes:
            return 0
        if self._sharding:
            return stored.global_batch_size
        can_rebatch = isinstance(self._reader, IndexedReader) and _is_plain_batch_sampler(self.loader.batch_sampler)
        return (
            rank_state["data"]["batch_size"] or 0
            if can_rebatch and is_same_world_size and "batch_size" in changes
            else 0
        )

    def resume_at_step(self, steps: int, batches_per_step: int = 1) -> None:
        """Resume from a checkpoint without a data position, assuming that this loader supplied all of its steps."""
        length = self.position.loader_length
        epoch, steps = divmod(steps, -(-length // batches_per_step)) if length else (0, steps)
        self.position = replace(self.position, epoch=epoch, batch_count=steps * batches_per_step)
        self._stored = {"now": generators.get_global_state()}
        self.is_resuming = self._is_started = True

    def count_remaining_batches(self) -> int | None:
        """Return the number of batches left in the current epoch, or None if the loader has no length."""
        position = self.position
        if position.is_exhausted:
            return 0
        if not position.sample_offset:
            return None if position.loader_length is None else position.loader_length - position.batch_count
        sampler = inspection.find_batch_sampler(self.loader).sampler
        sample_count = len(self._select_own_samples(range(len(self.loader.dataset if self._sharding else sampler))))
        return len(self._make_batches(range(sample_count))) - position.batch_count

    def get_last_step(self, step: int, epochs: int) -> int | None:
        """Return the final step of a loop that is at `step`."""
        remaining_count, position = self.count_remaining_batches(), self.position
        if remaining_count is None or position.loader_length is None:
            return None
        return step + remaining_count + (epochs - position.epoch - 1) * position.loader_length

    def iterate_epoch(self, epoch: int) -> Iterator[Any]:
        """The position moves to `epoch` at once. The loader is not touched until the first batch is requested."""
        if not (self.is_resuming and epoch == self.position.epoch):
            self.position, self._is_started = self._make_epoch_start(epoch), False
            self._reader.restore_owned(self._stored.get("owned now"))
        self.is_resuming = False
        inspection.set_epoch(self.loader, epoch)
        return self._read_batches(self.position)

    def _read_batches(self, position: DataPosition) -> Iterator[Any]:
        if position.is_exhausted:
            return
        if position.sample_offset and isinstance(self._reader, IndexedReader):
            self._reader.get_resharded_batches = self._reshard_remaining_samples
        if self._is_started:
            batches = self._reader.resume_epoch(position.epoch, position.batch_count, self._stored)
        else:
            self._wrapper.begin_epoch(position.epoch)
            batches = self._reader.read_epoch(position.epoch, self._stored)
        self._stored, self._is_started = {}, True
        for batch in self._wrapper.wrap_batches(batches, self.count_remaining_batches()):
            position.batch_count += 1
            yield batch
        position.is_exhausted = True

    def _make_epoch_start(self, epoch: int) -> DataPosition:
        global_batch_size = (
            self._sharding.world_size * (inspection.get_batch_size(self.loader) or 0) if self._sharding else 0
        )
        return DataPosition(
            epoch, global_batch_size=global_batch_size, loader_length=inspection.get_length(self.loader)
        )

    def _reshard_remaining_samples(self) -> Iterator[list[int]]:
        """As in a `BatchSampler`, the order is drawn only when the first batch is requested."""
        sampler = inspection.find_batch_sampler(self.loader).sampler
        sample_indices = self._sharding.get_sample_indices() if self._sharding else list(sampler)
        yield from self._make_batches(self._select_own_samples(sample_indices))

    def _select_own_samples(self, sample_indices: Any) -> Any:
        """Return this rank's share of the epoch's remaining samples, padded and divided as by `DistributedSampler`."""
        remaining, sharding = sample_indices[self.position.sample_offset :], self._sharding
        if sharding is None:
            return remaining
        excess = len(remaining) % sharding.world_size
        own_indices = remaining[: len(remaining) - excess][sharding.rank :: sharding.world_size]
        if sharding.drop_last or not excess:
            return own_indices
        last_indices = itertools.chain(remaining[-excess:], itertools.cycle(sample_indices))
        return [*own_indices, next(itertools.islice(last_indices, sharding.rank, None))]

    def _make_batches(self, sample_indices: Any) -> BatchSampler:
        batch_sampler = inspection.find_batch_sampler(self.loader)
        return BatchSampler(sample_indices, batch_sampler.batch_size, batch_sampler.drop_last)
