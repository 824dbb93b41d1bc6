"""Reads and resumes a loader without indexes: through its own state, or by replaying what it has yielded."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from ..digests import DigestPart, hash_parts, list_parts
from . import generators, inspection
from .epoch_reader import EpochReader, ReaderState
from .generator_isolation import GeneratorIsolation

_MAX_UNHASHED_BATCHES = 64  # Hashing a batch that is on a GPU waits for the GPU.
_ORDER_REMEDY = (
    "Seed the stream, sort the files that it lists, or give the loader `state_dict` and `load_state_dict` methods."
)


class StreamReader(EpochReader):
    def __init__(self, loader: Any, accepts_other_order: bool) -> None:
        owners = [part for part in inspection.list_parts(loader) if not isinstance(part, DataLoader)]
        super().__init__(loader, owners, accepts_other_order)
        is_data_loader = isinstance(loader, DataLoader)
        self._has_persistent_workers = is_data_loader and loader.persistent_workers
        self._may_use_global_generators = not (isinstance(loader, Sequence) or (is_data_loader and loader.num_workers))
        self._source = loader
        if is_data_loader and not loader.in_order:  # No replay could repeat the order in which workers finish.
            self._source = copy.copy(loader)
            self._source.in_order = True
        self._digest, self._previous_digest, self._hashed_count = "", "", 0
        self._unhashed: list[list[DigestPart]] = []

    def read_epoch(self, epoch: int, previous_state: ReaderState) -> Iterator[Any]:
        if self._has_persistent_workers and "random" in previous_state:
            with generators.preserve_global_state():
                self._start_workers(epoch, previous_state)
                self._skip_passes(previous_state.get("passes", 0))
            self.restore_owned(previous_state.get("owned now"))
        if not (self._has_persistent_workers and self._pass_count):  # Persistent workers are seeded only once.
            self._record_start(epoch)
        return self._begin_pass()

    def resume_epoch(self, epoch: int, skip_count: int, stored: ReaderState) -> Iterator[Any]:
        self._start_workers(epoch, stored)
        pass_count = stored.get("passes", 1)
        if self._has_persistent_workers and not skip_count:
            self._skip_passes(pass_count - 1)
        batches, is_same = self._replay(skip_count, stored)
        # A worker's generators and its copy of the dataset depend on all epochs that it has read.
        if (
            not is_same
            and self._pass_count < pass_count
            and self._has_persistent_workers
            and not self._accepts_other_order
        ):
            _consume(batches)
            self._skip_passes(pass_count - 2)
            batches, is_same = self._replay(skip_count, stored)
        if not (is_same or self._accepts_other_order):
            raise self._make_order_error(epoch, skip_count, _ORDER_REMEDY)
        self._pass_count = pass_count
        if skip_count or (self._has_persistent_workers and pass_count > 1):
            self._return_to_save(stored)
        return batches

    def get_state(self, consumed_count: int | None) -> ReaderState:
        digest = {} if consumed_count is None else {"digest": self._get_digest(consumed_count)}
        return super().get_state(consumed_count) | digest

    def _capture_owned(self, consumed_count: int | None = None) -> dict[str, Any]:
        if consumed_count is None:
            return super()._capture_owned()
        # A replay reproduces the attributes, which may include a large shuffle buffer.
        return {"generators": self._owned.capture_generators(), "attributes": []}

    def _start_workers(self, epoch: int, stored: ReaderState) -> None:
        self._return_to_start(stored)
        self._record_start(epoch)

    def _skip_passes(self, count: int) -> None:
        for _ in range(count):
            _consume(self._source)
            self._pass_count += 1

    def _replay(self, count: int, stored: ReaderState) -> tuple[Iterator[Any], bool]:
        batches = self._begin_pass()
        _consume(itertools.islice(batches, count))
        digest = self._get_digest(count)
        return batches, digest == stored.get("digest", digest)

    def _begin_pass(self) -> Iterator[Any]:
        self._pass_count += 1
        self._digest, self._hashed_count, self._unhashed = "", 0, []
        return self._read()

    def _read(self) -> Iterator[Any]:
        inspection.discard_loaded_state(self._source)  # It is in `extras`, but the pass must begin at the start.
        batches, self._isolation = iter(self._source), GeneratorIsolation()
        for batch in self._isolation.iterate(batches) if self._may_use_global_generators else batches:
            if not (self._hashed_count or self._unhashed):
                self._owned.find_generators()
            if len(self._unhashed) >= _MAX_UNHASHED_BATCHES:
                self._get_digest(self._hashed_count + len(self._unhashed))
            self._unhashed.append(list_parts(batch, is_sampled=True))
            yield batch

    def _get_digest(self, count: int) -> str:
        """Return the digest of the first `count` batches, which must include all but the latest."""
        for parts in self._unhashed[: count - self._hashed_count]:
            self._previous_digest, self._digest = self._digest, hash_parts(parts, self._digest)
            self._hashed_count += 1
            del self._unhashed[0]
        return self._digest


class StatefulReader(StreamReader):
    """A loader with `state_dict` and `load_state_dict` continues without a replay."""

    def __init__(self, loader: Any, accepts_other_order: bool) -> None:
        super().__init__(loader, accepts_other_order)
        self._source, self._may_use_global_generators, self._has_persistent_workers = loader, False, False
        self._read_count = 0

    def read_epoch(self, epoch: int, previous_state: ReaderState) -> Iterator[Any]:
        self._read_count = 0
        if "loader" not in previous_state:
            return super().read_epoch(epoch, {})
        self._load_state(previous_state)
        # After the state of a finished epoch, some loaders yield nothing once and others begin the next epoch.
        batches = super().read_epoch(epoch, {})
        first_batches = list(itertools.islice(batches, 1))
        return itertools.chain(first_batches, batches) if first_batches else super().read_epoch(epoch, {})

    def resume_epoch(self, epoch: int, skip_count: int, stored: ReaderState) -> Iterator[Any]:
        if "loader" not in stored:
            return super().resume_epoch(epoch, skip_count, stored)
        self._start_state = {key: stored[key] for key in ("epoch", "random", "owned") if key in stored}
        self._read_count, self._pass_count = skip_count, stored.get("passes", 1)
        return self._count(self._load_state(stored))

    def get_state(self, consumed_count: int | None) -> ReaderState:
        state = EpochReader.get_state(self, consumed_count)
        # The loader's state cannot be rewound to a batch that it has yielded but that was not used.
        is_current = self._pass_count and consumed_count in (None, self._read_count)
        return state | ({"loader": copy.deepcopy(self._loader.state_dict())} if is_current else {})

    def _load_state(self, stored: ReaderState) -> Iterator[Any]:
        self._loader.load_state_dict(stored["loader"])
        batches = iter(self._loader)
        self._return_to_save(stored)
        return batches

    def _read(self) -> Iterator[Any]:
        return self._count(iter(self._loader))

    def _count(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._read_count += 1
            yield batch


def _consume(batches: Any) -> None:
    for _ in batches:
        pass
