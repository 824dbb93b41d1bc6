"""Compares, encodes and decodes the values of attributes. docs/frameworks.md lists the types that can be stored."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from ..checkpoint import tensors
from ..checkpoint.modules import ModuleContents
from ..digests import SCALAR_TYPES, hash_value
from ..loaders import generators
from ..loaders.inspection import has_state_dict
from ..loaders.owned_state import hash_attribute

type Encoded = tuple[Any, ...]  # A tag, followed by tensors, arrays and plain data.

_MAX_COMPARED_ITEMS, _MAX_DEPTH = 1000, 8
# The keys are stored in checkpoints.
_TYPES: dict[str, Any] = {
    value_type.__name__: value_type
    for value_type in (list, tuple, set, deque, dict, OrderedDict, Counter, defaultdict, int, float)
}
_SEQUENCE_TYPES = (list, tuple, set, deque)


class UnstorableError(Exception):
    pass


class ModelTensors:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    @cached_property
    def by_name(self) -> dict[str, torch.Tensor]:
        contents = ModuleContents({"model": self._model})
        return {
            name: tensor
            for (_, name), tensor in contents.tensors.items()
            if is_readable_tensor(tensor) and tensor.numel()
        }

    @cached_property
    def _names_by_memory(self) -> dict[Any, str]:
        return {tensors.get_memory_key(tensor): name for name, tensor in self.by_name.items()}

    @cached_property
    def _storage_addresses(self) -> set[int]:
        return {tensor.untyped_storage().data_ptr() for tensor in self.by_name.values()}

    def is_shared(self, value: Any) -> bool:
        return is_readable_tensor(value) and value.untyped_storage().data_ptr() in self._storage_addresses

    def find_name(self, tensor: torch.Tensor) -> str | None:
        """Raise `UnstorableError` for a view of a part, which changes with the model."""
        name = self._names_by_memory.get(tensors.get_memory_key(tensor))
        if name is None and self.is_shared(tensor):
            raise UnstorableError
        return name


def is_container(value: Any) -> bool:
    return type(value) in _SEQUENCE_TYPES or isinstance(value, dict)


def is_readable_tensor(value: Any) -> bool:
    """A view of a sharded model's parameter has no memory between two steps."""
    if not (tensors.is_dense(value) and not tensors.is_sharded(value)) or value.is_meta:
        return False
    return bool(value.untyped_storage().nbytes()) or not value.numel()


def _read_state(value: Any) -> Any:
    """Return the state of a random generator or of a helper with `state_dict`, and otherwise None."""
    is_helper = has_state_dict(value) and not isinstance(value, torch.nn.Module | Iterable | type)
    if is_helper or generators.get_generator_kind(value):
        with suppress(TypeError, NotImplementedError):
            return generators.get_state_accessors(value)[0]()  # type: ignore[index]
    return None


def take_fingerprint(value: Any, is_sampled: bool, depth: int = 0) -> Any:
    """Return a value that differs, within one process, after `value` was changed or replaced."""
    if type(value) in SCALAR_TYPES or isinstance(value, np.generic):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, np.ndarray) or is_readable_tensor(value):
        is_sampled = is_sampled or isinstance(value, torch.nn.Parameter)  # An update changes all of its elements.
        version = value._version if torch.is_tensor(value) and not value.is_inference() else 0
        return hash_value(value, is_sampled=True) if is_sampled else hash_attribute(value), version
    if is_container(value):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        if len(items) > _MAX_COMPARED_ITEMS or depth > _MAX_DEPTH:
            return hash(tuple(map(id, items)))
        return [take_fingerprint(item, is_sampled, depth + 1) for item in items]
    return id(value) if (state := _read_state(value)) is None else take_fingerprint(state, is_sampled, depth + 1)


def encode(value: Any, model_tensors: ModelTensors, depth: int = 0) -> Encoded:
    """Tensors and arrays are not copied. One that shares memory with the model is stored as a reference to it."""

    def encode_item(item: Any) -> Encoded:
        if isinstance(item, torch.nn.Parameter) or depth > _MAX_DEPTH:
            raise UnstorableError
        return encode(item, model_tensors, depth + 1)

    def encode_items(items: Any) -> Encoded:
        items = list(items)
        return ("scalars", items) if set(map(type, items)) <= SCALAR_TYPES else ("items", list(map(encode_item, items)))

    if type(value) in SCALAR_TYPES:
        return "scalar", value
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return "array", value
    if is_readable_tensor(value) and (name := model_tensors.find_name(value)):
        return "reference", name
    if is_readable_tensor(value):
        return "tensor", value.detach(), value.device.type, value.requires_grad and value.is_leaf
    if type(value) in _SEQUENCE_TYPES:
        return "sequence", type(value).__name__, encode_items(value), getattr(value, "maxlen", None)
    if isinstance(value, dict):
        factory_name = getattr(getattr(value, "default_factory", None), "__name__", None)
        return "mapping", type(value).__name__, encode_items(value), encode_items(value.values()), factory_name
    if (state := _read_state(value)) is not None:
        return "state", generators.get_generator_kind(value), encode_item(state)
    raise UnstorableError


def decode(encoded: Encoded, live: Any, model_tensors: ModelTensors, convert_text: Callable[[str], str]) -> Any:
    """`live` is the attribute's current value. It supplies what cannot be stored, such as the class of a mapping."""

    def decode_items(items: Encoded, get_live: Callable[[int], Any] = lambda _: None) -> list[Any]:
        if items[0] == "scalars":
            return [convert_text(item) if type(item) is str else item for item in items[1]]
        return [decode(item, get_live(index), model_tensors, convert_text) for index, item in enumerate(items[1])]

    match encoded:
        case "scalar", value:
            return convert_text(value) if type(value) is str else value
        case "array", value:
            return value.copy()
        case "tensor", value, device_type, requires_grad:
            return value.to(tensors.select_device(device_type), copy=True).requires_grad_(requires_grad)
        case "reference", name:
            tensor = model_tensors.by_name.get(name)
            if tensor is None or not isinstance(live, torch.nn.Parameter):
                return live if tensor is None else tensor.detach()
            live.data = tensor.data
            return live
        case "sequence", type_name, items, max_length:
            live_items = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            values = decode_items(items, live_items.get)
            return deque(values, max_length) if type_name == "deque" else _TYPES[type_name](values)
        case "mapping", type_name, encoded_keys, items, factory_name:
            keys, is_same_type = decode_items(encoded_keys), type(live).__name__ == type_name
            mapping = copy.copy(live) if is_same_type else _TYPES.get(type_name, dict)()
            if isinstance(mapping, defaultdict):
                mapping.default_factory = mapping.default_factory or _TYPES.get(factory_name)
            has_default = bool(getattr(mapping, "default_factory", None))
            values = decode_items(items, lambda i: mapping[keys[i]] if has_default else mapping.get(keys[i]))
            mapping.clear()
            for key, value in zip(keys, values, strict=True):
                mapping[key] = value
            return mapping
    _, generator_kind, state = encoded
    if generator_kind and generators.get_generator_kind(live) != generator_kind:
        live = generators.GENERATOR_FACTORIES[generator_kind]()
    if not (accessors := generators.get_state_accessors(live)):
        raise UnstorableError
    accessors[1](decode(state, None, model_tensors, convert_text))
    return live


def count_bytes(encoded: Encoded) -> int:
    """Return the size of the tensors and arrays."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in tensors.get_leaves(encoded).values())


def describe_callable(value: Any) -> str | None:
    """A wrapper of the model, such as DDP, is set up by the framework."""
    is_wrapper = isinstance(value, DistributedDataParallel) or hasattr(value, "_orig_mod")
    return getattr(value, "__qualname__", type(value).__qualname__) if callable(value) and not is_wrapper else None
