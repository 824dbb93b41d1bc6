"""Resumes a stream of the `datasets` library from its own state, instead of reading the skipped samples again.

The state is that of one batch before the position. That batch is read again, and its digest must match.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from ..api.world import get_world
from . import inspection
from .epoch_reader import ReaderState
from .streams import StreamReader
from .wrappers import is_accelerate_loader


def find_stream_holder(loader: Any) -> Any:
    """Return the object that iterates over the stream, or None unless this rank can read and set an exact state."""
    inner = loader.base_dataloader if is_accelerate_loader(loader) else loader
    if type(inner) is not DataLoader or inner.num_workers or inspection.has_shuffle_buffer(inner):
        return None
    is_shard = type(inner.dataset).__module__ == "accelerate.data_loader"
    holder = inner.dataset if is_shard else inner
    return holder if inspection.is_datasets_stream(getattr(holder, "dataset", None)) else None


class _SeekableStream:
    """Its iterator continues from `state` once that is set."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.state: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def __iter__(self) -> Iterator[Any]:
        for sample in self.stream:
            yield sample
            if self.state is not None:
                self.stream.load_state_dict(self.state)
                samples = iter(self.stream)
                first_samples = list(itertools.islice(samples, 1))
                inspection.discard_loaded_state(self.stream)
                yield from itertools.chain(first_samples, samples)
                return


class DatasetsStreamReader(StreamReader):
    def __init__(self, loader: Any, accepts_other_order: bool) -> None:
        super().__init__(loader, accepts_other_order)
        self._holder = find_stream_holder(loader)
        self._stream = self._holder.dataset
        self._lookahead_count = int(is_accelerate_loader(loader))
        self._anchors: deque[dict[str, Any]] = deque(maxlen=self._lookahead_count + 3)

    def _read(self) -> Iterator[Any]:
        self._anchors.clear()
        for batch in super()._read():
            self._anchors.append(
                {
                    "count": self._hashed_count + len(self._unhashed) + self._lookahead_count,
                    "stream": self._stream.state_dict(),
                    "isolation": self._isolation.get_state(),
                    "generators": self._owned.capture_generators(),
                }
            )
            yield batch

    def get_state(self, consumed_count: int | None) -> ReaderState:
        state = super().get_state(consumed_count)
        anchors = (item for item in self._anchors if item["count"] + 1 == consumed_count == self._hashed_count)
        return state | (
            {"anchor": anchor | {"digest": self._previous_digest}} if (anchor := next(anchors, None)) else {}
        )

    def _replay(self, count: int, stored: ReaderState) -> tuple[Iterator[Any], bool]:
        anchor = stored.get("anchor")
        if self._agree(anchor is not None and anchor["count"] > 1 + self._lookahead_count):
            batches = self._seek(stored["anchor"])
            if self._agree(self._get_digest(count) == stored["digest"]):
                return batches, True
            self._pass_count -= 1
            self._return_to_start(stored)
        return super()._replay(count, stored)

    def _seek(self, anchor: dict[str, Any]) -> Iterator[Any]:
        """The first batch is read too, because accelerate pads the last one with it."""
        vars(self._holder)["dataset"] = stream = _SeekableStream(self._stream)
        try:
            next(batches := self._begin_pass(), None)
        finally:
            vars(self._holder)["dataset"] = self._stream
        stream.state = anchor["stream"]
        self._isolation.set_state(anchor["isolation"])
        self._owned.restore_generators(anchor["generators"])
        self._anchors.clear()
        self._anchors.append(anchor)
        self._hashed_count, self._unhashed = anchor["count"] - self._lookahead_count, []
        deque(itertools.islice(batches, self._lookahead_count), maxlen=0)
        self._digest, self._hashed_count, self._unhashed = anchor["digest"], anchor["count"], []
        next(batches, None)
        return batches

    def _agree(self, is_true: bool) -> bool:
        """Each batch of accelerate's dispatcher is a collective, so all ranks must read the same number."""
        if type(self._loader).__name__ != "DataLoaderDispatcher" or not dist.is_initialized():
            return is_true
        dist.all_reduce(flag := torch.tensor(int(is_true), device=get_world().device), dist.ReduceOp.MIN)
        return bool(flag)
