"""The state that a loader's parts keep between batches and epochs: generators, counters and shuffled lists."""

import copy
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..digests import hash_value
from .generators import GENERATOR_FACTORIES, find_reachable_objects, get_generator_kind, get_state_accessors

_NUMBER_TYPES = (int, float)
_COLLECTION_TYPES = (list, dict, np.ndarray, torch.Tensor)
_MAX_FULLY_HASHED_BYTES = 128 << 20

# For each owner, its attributes when it was first seen: a digest, and for a list of objects their initial order.
_initial_attributes: WeakIdKeyDictionary = WeakIdKeyDictionary()


class OwnedState:
    def __init__(self, loader: Any, order_owners: list[Any]) -> None:
        """Generators are found anywhere in `loader`. Other attributes count only in `order_owners`."""
        self._loader, self._owners = loader, [owner for owner in order_owners if hasattr(owner, "__dict__")]
        self._objects: dict[str, Any] = {}
        for owner in self._owners:
            if owner not in _initial_attributes:
                _initial_attributes[owner] = {
                    name: (hash_attribute(value), list(value) if _is_object_list(value) else None)
                    for name, value in self._list_attributes(owner)
                }
        self.find_generators()

    def find_generators(self) -> None:
        """Call this after code that may have created or replaced one."""
        self._objects = find_reachable_objects(self._loader)

    def capture_generators(self) -> dict[str, Any]:
        return {
            path: (kind, get_state_accessors(value)[0]())  # type: ignore[index]
            for path, value in self._objects.items()
            if (kind := get_generator_kind(value))
        }

    def restore_generators(self, states: dict[str, Any]) -> None:
        self.find_generators()
        for path, (kind, state) in states.items():
            holder_path, _, name = path.rpartition(".")
            holder = self._objects.get(holder_path)
            # Some objects create their generator on first use.
            if path not in self._objects and hasattr(holder, "__dict__") and vars(holder).get(name) is None:
                self._objects[path] = vars(holder)[name] = GENERATOR_FACTORIES[kind]()
            if get_generator_kind(generator := self._objects.get(path)) == kind:
                get_state_accessors(generator)[1](state)  # type: ignore[index]

    def hash_attributes(self) -> dict[str, str]:
        return {
            f"{type(owner).__name__}.{name}": hash_attribute(value)
            for owner in self._owners
            for name, value in self._list_attributes(owner)
        }

    def capture_attributes(self, includes_unchanged: bool = False) -> list[dict[str, Any]]:
        """Return copies of the attributes that have changed, and of seeds, which another process may draw anew."""
        captured: list[dict[str, Any]] = []
        for owner in self._owners:
            captured.append(attributes := {})
            for name, value in self._list_attributes(owner):
                initial_digest, initial_items = _initial_attributes[owner].get(name, (None, None))
                # A new number may mark a resource as open, which it is not in another process.
                if initial_digest is None and type(value) in _NUMBER_TYPES:
                    continue
                is_needed = includes_unchanged or "seed" in name or hash_attribute(value) != initial_digest
                if is_needed and (encoded := _encode_attribute(value, initial_items)):
                    attributes[name] = encoded
        return captured

    def restore_attributes(self, captured: list[dict[str, Any]]) -> None:
        for owner, attributes in zip(self._owners, captured, strict=False):
            for name, (encoding, value) in attributes.items():
                if encoding == "permutation":
                    value = [_initial_attributes[owner][name][1][index] for index in value.tolist()]
                value = value.tolist() if encoding == "list" else copy.deepcopy(value) if encoding == "value" else value
                current = vars(owner).get(name)
                # An iterator or the user's code may hold a reference to the list.
                if type(current) is list and type(value) is list:
                    current[:] = value
                else:
                    vars(owner)[name] = value

    def _list_attributes(self, owner: Any) -> list[tuple[str, Any]]:
        dataset = getattr(self._loader, "dataset", None)
        return [
            (name, value)
            for name, value in vars(owner).items()
            if type(value) in (*_NUMBER_TYPES, *_COLLECTION_TYPES) and value is not dataset
        ]


def hash_attribute(value: Any) -> str:
    return hash_value(value, is_sampled=getattr(value, "nbytes", _MAX_FULLY_HASHED_BYTES) >= _MAX_FULLY_HASHED_BYTES)


def _is_object_list(value: Any) -> bool:
    return type(value) is list and bool(value) and not _is_numeric(value[0])


def _is_numeric(value: Any) -> bool:
    """Strings do not count, because a path is valid only in its own process."""
    if type(value) is dict:
        return all(type(key) in (int, str) and _is_numeric(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return set(map(type, value)) <= set(_NUMBER_TYPES) or all(map(_is_numeric, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in (*_NUMBER_TYPES, torch.Tensor)


def _encode_attribute(value: Any, initial_items: list[Any] | None) -> tuple[str, Any] | None:
    """Return None for a value that cannot be stored. If the sample order depends on it, the order's digest differs."""
    if initial_items is not None and type(value) is list:
        index_by_id = {id(item): index for index, item in enumerate(initial_items)}
        indexes = [index_by_id.get(id(item), -1) for item in value]
        return None if -1 in indexes else ("permutation", to_index_tensor(indexes))
    if type(value) is list and value and all(isinstance(item, int | np.integer) for item in value):
        return "list", to_index_tensor(value)
    return ("value", copy.deepcopy(value)) if _is_numeric(value) else None


def to_index_tensor(indexes: Any) -> torch.Tensor:
    """Return the integers with 4 bytes each if they fit."""
    array = np.asarray(indexes, dtype=np.int64)
    return torch.from_numpy(array if np.abs(array).max(initial=0) >= 2**31 else array.astype(np.int32))
