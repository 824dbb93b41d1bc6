"""Digests of arbitrary Python values, which are equal for equal contents in any process."""

import enum
import hashlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

SCALAR_TYPES = frozenset({int, float, complex, bool, str, bytes, type(None)})
_SAMPLED_ITEMS, _SAMPLED_ELEMENTS = 64, 4096
_MAX_DEPTH = 12

type DigestPart = Any  # Bytes, or a small tensor on a GPU that has not been read yet.


def hash_value(value: Any, is_sampled: bool = False) -> str:
    """With `is_sampled`, only evenly spaced parts of large values count, and only the last component of a path."""
    return hash_parts(list_parts(value, is_sampled))


def hash_parts(parts: list[DigestPart], previous_digest: str = "") -> str:
    digest = xxhash.xxh3_64(previous_digest.encode())
    for part in parts:
        digest.update(part if isinstance(part, bytes) else to_bytes_array(part).data)
    return digest.hexdigest()


def list_parts(value: Any, is_sampled: bool = False) -> list[DigestPart]:
    """Return the input of `hash_parts`. This does not wait for a GPU, and later changes of `value` have no effect."""
    return [
        part
        for name, leaf in iterate_leaves(value, "", is_sampled)
        for part in (name.encode(errors="replace"), *_encode_leaf(leaf, is_sampled))
    ]


def hash_file(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def iterate_leaves(
    value: Any, name: str, is_sampled: bool = False, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """Yield the scalars, lists of numbers, tensors, arrays and paths in `value`, with names such as `name['a'][0]`."""
    visited: dict[int, Any] = {}  # It keeps the objects alive, so that no ID is reused.
    stack = [(value, name, 0)]
    while stack:
        item, item_name, depth = stack.pop()
        if _is_leaf(item, is_sampled) or is_leaf(item):
            yield item_name, item
        elif depth > _MAX_DEPTH or id(item) in visited or isinstance(item, Iterator | type):
            yield item_name, type(item).__name__
        elif (children := _list_children(item, is_sampled)) is None:
            yield item_name, item
        else:
            if not isinstance(item, list | tuple | dict):  # Equal containers may or may not be one object.
                visited[id(item)] = item
            stack += [(child, item_name + suffix, depth + 1) for suffix, child in reversed(children)]


def _is_leaf(value: Any, is_sampled: bool) -> bool:
    if isinstance(value, list | tuple):
        return set(map(type, _sample(value, is_sampled))) <= {int, float, bool}
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype != object
    if isinstance(value, dict):
        return not value
    return type(value) in SCALAR_TYPES or _is_tensor(value) or isinstance(value, os.PathLike | enum.Enum | range)


def _list_children(value: Any, is_sampled: bool) -> list[tuple[str, Any]] | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.nn.Module):
        return [(f".{key}", item) for key, item in value.state_dict().items()]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", value[key]) for key in _sample(sorted(value, key=repr), is_sampled)]
    if isinstance(value, Set):
        return [("", sorted(map(repr, value)))]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", value[index]) for index in _sample(range(len(value)), is_sampled)]
    if isinstance(value, np.ndarray):
        return [("", _sample(value, is_sampled).tolist() if value.ndim else value.item())]
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):  # A table or an image.
        with suppress(TypeError, ValueError, RuntimeError):  # Its columns may be ragged, or its data on a GPU.
            return [("", np.asarray(_sample(value, is_sampled) if hasattr(value, "columns") else value))]
    if inspect.isroutine(value):
        return [("", getattr(value, "__qualname__", type(value).__name__))]
    if hasattr(value, "__dict__"):
        return [(f".{key}", item) for key, item in sorted(vars(value).items())]
    return None


def _sample(sequence: Any, is_sampled: bool) -> Any:
    return sequence[:: -(-len(sequence) // _SAMPLED_ITEMS) or 1] if is_sampled else sequence


def _encode_leaf(leaf: Any, is_sampled: bool) -> list[DigestPart]:
    if _is_tensor(leaf):
        return [f"{leaf.dtype}{leaf.size(0) if leaf.is_nested else leaf.shape}".encode()] + [
            _encode_tensor(_sample_elements(part) if is_sampled else part) for part in _list_dense_tensors(leaf)
        ]
    if isinstance(leaf, np.ndarray):
        return [f"{leaf.dtype}{leaf.shape}".encode(), (_sample_elements(leaf) if is_sampled else leaf).tobytes()]
    if isinstance(leaf, list | tuple):
        return [repr([len(leaf), *_sample(leaf, is_sampled)]).encode()]
    if is_sampled and isinstance(leaf, str | os.PathLike):
        # Downloads have a new directory in each round. `os.fspath` would start the download of a `FlyteFile`.
        leaf = str(leaf).rpartition("/")[2]
    if isinstance(leaf, bytes):
        return [leaf]
    has_address = type(leaf).__repr__ is object.__repr__
    return [ascii(type(leaf).__name__ if has_address else leaf).encode()]


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _list_dense_tensors(tensor: Any) -> list[Any]:
    """Return the plain tensors that hold this rank's data of a tensor of any layout or subclass."""
    torch = sys.modules["torch"]
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        inner_values = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for inner in inner_values if _is_tensor(inner) for part in _list_dense_tensors(inner)]
    tensor = tensor.detach()
    if tensor.is_quantized:
        return [tensor.int_repr()]
    if tensor.is_sparse:
        return [tensor.coalesce().indices(), tensor.coalesce().values()]
    return [
        (tensor.values() if tensor.is_nested or tensor.layout is not torch.strided else tensor).as_subclass(
            torch.Tensor
        )
    ]


def _sample_elements(array: Any) -> Any:
    """Return a view of about `_SAMPLED_ELEMENTS` elements. The longest dimensions are thinned out first."""
    shape, steps = list(array.shape), [1] * array.ndim
    for dimension in sorted(range(array.ndim), key=shape.__getitem__, reverse=True):
        if (excess := math.prod(shape) // _SAMPLED_ELEMENTS) > 1:
            steps[dimension] = max(1, min(excess, shape[dimension] // 4))
            shape[dimension] //= steps[dimension]
    # The first and last rows of an image or a padded text are often constant.
    return array[tuple(slice(step // 2, None, step) for step in steps)] if max(steps, default=1) > 1 else array


def _encode_tensor(tensor: Any) -> DigestPart:
    return to_bytes_array(tensor).tobytes() if tensor.is_cpu else tensor.clone()


def to_bytes_array(tensor: Any) -> np.ndarray:
    """Return the tensor's bytes, for reading. They are not copied if it is a plain, contiguous CPU tensor."""
    torch = sys.modules["torch"]
    is_plain = type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg())
    if not (is_plain and tensor.is_cpu and tensor.is_contiguous()):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    # `numpy()` would copy a copy-on-write tensor, and mark its storage as not resizable.
    address = torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()
    interface = {"version": 3, "typestr": "|u1", "shape": (tensor.nbytes,), "data": (address, True)}
    return (
        np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))
        if tensor.nbytes
        else np.zeros(0, np.uint8)
    )
