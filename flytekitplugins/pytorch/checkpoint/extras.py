"""The checkpoint entry of an item of `extras`, and how plain data is restored in place."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from ..loaders.generators import get_state_accessors
from .state_entries import StateEntry, get_buffer_paths, get_device_mesh, is_data_parallel
from .tensors import StatePath, TensorMetadata, allocate_tensor, get_leaves, is_sharded, select_device

_MUTABLE_TYPES = (dict, list, set, np.ndarray, torch.Tensor)
_MAX_TRACKED_ITEMS = 1000  # Larger containers hold data, and not objects that the program has variables for.


def get_extra_key(name: str) -> str:
    return f"extras[{name!r}]"


class ExtraEntry(StateEntry):
    """An item of `extras`: an object with state accessors, a random generator, or plain data."""

    def __init__(
        self, extras: dict[str, Any], name: str, model: torch.nn.Module, kept_paths: Collection[StatePath] = ()
    ) -> None:
        """`kept_paths` lead to the nested objects that the training has changed but never replaced."""
        self.key, self._extras, self._name, self._model = get_extra_key(name), extras, name, model
        self._value, self._kept_paths = extras.get(name), {(), *kept_paths}
        self._accessors = get_state_accessors(self._value)
        # A loader's state, such as "40 batches read", is equal in all ranks, but means another position at another
        # world size.
        self.is_reshardable = not isinstance(self._value, DataLoader | Sampler | IterableDataset)

    def get_state(self) -> Any:
        return self._state

    @cached_property
    def _state(self) -> Any:
        return self._accessors[0]() if self._accessors else self._value

    @cached_property
    def _leaves(self) -> dict[StatePath, Any]:
        return get_leaves(self._state)

    def get_rank_zero_authoritative_paths(self) -> Collection[StatePath]:
        is_copy = isinstance(self._value, torch.nn.Module) and is_data_parallel(self._model)
        return get_buffer_paths(self._value, self._state) if is_copy else ()  # type: ignore[arg-type]

    def allocate(self, path: StatePath, stored: TensorMetadata) -> torch.Tensor:
        # Reading a loader's state would start its workers, so the current state is read only if it may be sharded.
        may_be_sharded = stored.placements or isinstance(self._value, torch.nn.Module)
        current = self._leaves.get(path) if may_be_sharded else None
        result = allocate_tensor(
            stored, current, None if isinstance(current, torch.Tensor) else get_device_mesh(self._model)
        )
        is_placed = is_sharded(result) or isinstance(self._value, torch.nn.Module)  # A module copies it itself.
        return result if is_placed else result.to(select_device(stored.device))

    def name_tensors(self, state: Any) -> dict[str, Any]:
        return state if isinstance(self._value, torch.nn.Module) else {}

    def restore(self, state: Any) -> None:
        if self._accessors:
            self._accessors[1](state)
        else:
            self._extras[self._name] = merge_in_place(self._value, state, self._kept_paths)


def merge_in_place(live: Any, stored: Any, kept_paths: Collection[StatePath], path: StatePath = ()) -> Any:
    """Give `live` the stored contents and return it, or return `stored` if that is not possible.

    An object that the training has replaced is left alone, because it may be a constant or a part of the model.
    """
    if path not in kept_paths:
        return stored
    if isinstance(live, dict) and isinstance(stored, dict):
        items = {key: merge_in_place(live.get(key), value, kept_paths, (*path, key)) for key, value in stored.items()}
        live.clear()
        live.update(items)
    elif isinstance(live, list | tuple) and isinstance(stored, list | tuple):
        merged = [
            merge_in_place(item, stored[index], kept_paths, (*path, index))
            for index, item in enumerate(live[: len(stored)])
        ]
        if isinstance(live, tuple):
            is_unchanged = list(map(id, live)) == list(map(id, merged)) and len(live) == len(stored)
            return live if is_unchanged else type(stored)([*merged, *stored[len(merged) :]])
        live[:] = [*merged, *stored[len(merged) :]]
    elif isinstance(live, set) and isinstance(stored, set):
        live.clear()
        live.update(stored)
    elif _have_same_form(live, stored, np.ndarray) and live.flags.writeable:
        live[...] = stored
    elif _have_same_form(live, stored, torch.Tensor):
        live.detach().copy_(stored)
    else:
        return stored
    return live


def _have_same_form(live: Any, stored: Any, array_type: type[Any]) -> bool:
    return (
        isinstance(live, array_type)
        and isinstance(stored, array_type)
        and (live.shape, live.dtype) == (stored.shape, stored.dtype)
    )


def get_object_ids(extras: dict[str, Any]) -> dict[StatePath, int]:
    """Return the IDs of the mutable objects within plain extras. Each path starts with the name in `extras`."""

    def iterate_ids(value: Any, path: StatePath) -> Iterator[tuple[StatePath, int]]:
        if isinstance(value, dict | list | tuple) and len(value) <= _MAX_TRACKED_ITEMS:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, (*_MUTABLE_TYPES, tuple)) and type(key) in (int, str):
                    yield (*path, key), id(item)
                    yield from iterate_ids(item, (*path, key))

    return {path: object_id for name, value in extras.items() for path, object_id in iterate_ids(value, (name,))}


def list_kept_paths(extras: dict[str, Any], initial_ids: dict[StatePath, int]) -> list[StatePath]:
    """Return the paths of `get_object_ids` that still lead to the same object."""
    kept_paths = []
    for path, object_id in initial_ids.items():
        value: Any = extras
        for key in path:
            has_key = (
                key in value
                if isinstance(value, dict)
                else isinstance(value, list | tuple) and key in range(len(value))
            )
            value = value[key] if has_key else None
        if id(value) == object_id:
            kept_paths.append(path)
    return kept_paths
