"""The loaders of accelerate and Fabric. They count epochs or read ahead, so the loader inside is read instead."""

import sys
from collections.abc import Iterator
from typing import Any

from . import inspection


class LoaderWrapper:
    """It does for each batch of `inner` what the library's own loader would. This base class wraps nothing."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def begin_epoch(self, epoch: int) -> None:
        """This is not called for an epoch that is resumed after its start."""

    def wrap_batches(self, batches: Iterator[Any], remaining_count: int | None) -> Iterator[Any]:
        return batches


class _AccelerateWrapper(LoaderWrapper):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader.base_dataloader)
        self._loader, self._utilities = loader, sys.modules["accelerate.utils"]

    def begin_epoch(self, epoch: int) -> None:
        self._loader.iteration = epoch
        if self._loader.rng_types is not None:
            self._utilities.synchronize_rng_states(self._loader.rng_types, self._loader.synchronized_generator)

    def wrap_batches(self, batches: Iterator[Any], remaining_count: int | None) -> Iterator[Any]:
        loader = self._loader
        loader.begin()
        try:
            for count, batch in enumerate(batches, 1):
                # `accumulate` steps at an epoch's last batch, and `gather_for_metrics` drops its padding.
                loader.end_of_dataloader = count == remaining_count
                if loader.device is not None:
                    batch = self._utilities.send_to_device(batch, loader.device, non_blocking=loader._non_blocking)
                yield batch
        finally:
            loader.end()


class _FabricWrapper(LoaderWrapper):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader._dataloader)
        self._device = loader.device
        self._move = sys.modules[type(loader).__module__].move_data_to_device

    def wrap_batches(self, batches: Iterator[Any], remaining_count: int | None) -> Iterator[Any]:
        return batches if self._device is None else (self._move(batch, self._device) for batch in batches)


def unwrap_loader(loader: Any) -> LoaderWrapper:
    """accelerate's loader for a stream stays as it is, and is replayed. Only it can tell which batch is the last."""
    if type(loader).__name__ == "_FabricDataLoader":
        return _FabricWrapper(loader)
    is_shard = is_accelerate_loader(loader) and type(loader).__name__ == "DataLoaderShard" and not loader.skip_batches
    if is_shard and inspection.is_map_style_loader(loader.base_dataloader) and inspection.get_length(loader):
        return _AccelerateWrapper(loader)
    return LoaderWrapper(loader)


def is_accelerate_loader(loader: Any) -> bool:
    return type(loader).__module__ == "accelerate.data_loader" and hasattr(loader, "base_dataloader")
