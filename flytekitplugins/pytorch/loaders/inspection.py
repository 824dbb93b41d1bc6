"""What can be learned about a loader without reading it: its parts, its sizes and a digest of its dataset."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from ..digests import hash_value

_MAX_NESTED_DATASETS, _SAMPLED_ROWS = 64, 64
_SAMPLE_COLLECTIONS = (torch.Tensor, np.ndarray, list, tuple, range)


def is_map_style_loader(loader: Any) -> bool:
    return issubclass(type(loader), DataLoader) and not isinstance(loader.dataset, IterableDataset)


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def has_shuffle_buffer(loader: Any) -> bool:
    """A stream of the `datasets` library leaves that buffer out of its state, so its samples would be lost."""
    iterables = [part._ex_iterable for part in list_parts(loader) if is_datasets_stream(part)]
    for iterable in iterables:  # The list grows during the iteration.
        iterables += [*filter(None, [getattr(iterable, "ex_iterable", None)]), *getattr(iterable, "ex_iterables", ())]
    return any(hasattr(iterable, "buffer_size") for iterable in iterables)


def is_datasets_stream(value: Any) -> bool:
    return "_ex_iterable" in getattr(value, "__dict__", ())


def discard_loaded_state(loader: Any) -> None:
    """torchdata's loader and a stream of `datasets` apply a loaded state at their next iteration."""
    for part in list_parts(loader):
        for name in getattr(part, "__dict__", {}).keys() & {"next_iter_state", "_starting_state_dict"}:
            setattr(part, name, None)


def list_parts(loader: Any, attribute_names: tuple[str, ...] = ("sampler", "batch_sampler", "dataset")) -> list[Any]:
    """Return the loader, and every sampler and dataset reachable from it that may affect the sample order."""
    parts = [loader]
    for holder in parts:  # The list grows during the iteration.
        for inner in (getattr(holder, name, None) for name in attribute_names):
            if inner is not None and not any(inner is known for known in parts):
                parts.append(inner)
    return parts


def list_samplers(loader: Any) -> list[Any]:
    return list_parts(loader, ("sampler", "batch_sampler"))[1:]


def find_batch_sampler(loader: Any) -> Any:
    samplers = list_samplers(loader)
    return next((item for item in samplers if isinstance(item, BatchSampler) and "sampler" in vars(item)), None)


def set_epoch(loader: Any, epoch: int) -> None:
    for part in list_parts(loader):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def get_length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def get_batch_size(loader: Any) -> int | None:
    sizes = (getattr(part, "batch_size", None) for part in [*list_samplers(loader), loader])
    return next((size for size in sizes if type(size) is int), None)


def hash_dataset(loader: Any) -> str:
    """Return a digest of which samples the loader has, such as the indexes of a split.

    No sample is read, because that may open files that the workers must not inherit, or be random. The digest covers
    evenly spaced items of each collection that has one item for each sample.
    """
    collections = list(_iterate_sample_collections(getattr(loader, "dataset", loader), set()))
    # A sampler may shuffle its indexes in place, and their sum does not depend on that.
    index_sums = [
        int(sum(indexes) if isinstance(indexes, list | tuple | range) else indexes.sum())
        for sampler in list_samplers(loader)
        if isinstance(indexes := getattr(sampler, "indices", None), _SAMPLE_COLLECTIONS)
        and len(indexes)
        and hasattr(indexes[0], "__index__")
    ]
    return hash_value([[hash_value(collection, is_sampled=True) for collection in collections], index_sums])


def _iterate_sample_collections(dataset: Any, visited_ids: set[int]) -> Iterator[Any]:
    if isinstance(dataset, _SAMPLE_COLLECTIONS) or hasattr(dataset, "iloc"):
        yield dataset
    elif hasattr(dataset, "num_rows") and hasattr(dataset, "slice"):  # An Arrow table, as in `datasets`.
        rows = range(0, dataset.num_rows, dataset.num_rows // _SAMPLED_ROWS + 1)
        yield [dataset.slice(row, 1).to_pylist() for row in rows]
    elif id(dataset) not in visited_ids and len(visited_ids) < _MAX_NESTED_DATASETS:
        visited_ids.add(id(dataset))
        length = get_length(dataset)
        for attribute in getattr(dataset, "__dict__", {}).values():
            for value in _unpack_columns(attribute, length):
                if isinstance(value, Dataset) or (length and _has_length(value, length)):
                    yield from _iterate_sample_collections(value, visited_ids)


def _unpack_columns(value: Any, length: int | None) -> list[Any]:
    """`TensorDataset` and `ConcatDataset` hold a sequence of collections, and a tokenizer returns a mapping of them."""
    if isinstance(value, list | tuple) and len(value) != length:
        return list(value[:_MAX_NESTED_DATASETS])
    mapping = getattr(value, "data", None) if hasattr(value, "items") and not isinstance(value, dict) else value
    return list(mapping.values()) if isinstance(mapping, dict) and len(mapping) <= _MAX_NESTED_DATASETS else [value]


def _has_length(value: Any, length: int) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | bytes) and get_length(value) == length
