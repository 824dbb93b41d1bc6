"""Finds the tensors in nested state, their local shards and their bytes."""

import io
import itertools
import math
import pickle
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..api.world import get_world

type StatePath = tuple[Any, ...]  # The keys and indexes that lead to a leaf of nested state.
type Region = tuple[tuple[int, ...], tuple[slice, ...]]  # An offset in the full tensor, and slices of the local one.
type LayoutCache = dict[Any, list[Region]]  # The local regions of DTensors, which are slow to compute.

_load_lock = threading.Lock()
_NUMPY_DTYPES = [np.dtype(code) for code in "?bBhHiIlLqQefdFD"]
_NUMPY_GLOBALS = [
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float64().__reduce__()[0],
    *map(type, _NUMPY_DTYPES),
]


@dataclass(frozen=True)
class TensorMetadata:
    """What a checkpoint's index records about a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str = "cpu"  # The device type.
    placements: tuple[int | str, ...] = ()  # Of a DTensor. See `describe_placements`.


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is read only on request, whole and on the CPU."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def map_leaves(tree: Any, transform: Callable[[StatePath, Any], Any], path: StatePath = ()) -> Any:
    if type(tree) in (dict, OrderedDict, defaultdict):
        dict_type = OrderedDict if type(tree) is OrderedDict else dict
        return dict_type((key, map_leaves(value, transform, (*path, key))) for key, value in tree.items())
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, transform, (*path, i)) for i, value in enumerate(tree))
    return transform(path, tree)


def get_leaves(tree: Any) -> dict[StatePath, Any]:
    leaves: dict[StatePath, Any] = {}
    map_leaves(tree, leaves.__setitem__)
    return leaves


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor | ShardedTensor)


def is_dense(value: Any) -> bool:
    """Return whether `value` is a plain or sharded tensor with an element at each position."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_sharded(value) or (is_plain and value.layout is torch.strided and not value.is_quantized)


def get_local_shards(
    tensor: Any, layout_cache: LayoutCache | None = None, as_one_piece: bool = False
) -> list[tuple[tuple[int, ...], torch.Tensor]]:
    """Return views of this rank's non-empty contiguous parts of `tensor`, each with its offset in the full tensor."""
    if isinstance(tensor, DTensor):
        layout_cache, local = {} if layout_cache is None else layout_cache, tensor._local_tensor.detach()
        cache_key = (tensor.shape, tensor.placements, id(tensor.device_mesh))
        # A subclass may define its own offsets.
        if cache_key not in layout_cache or type(local) is not torch.Tensor:
            is_strided = local.numel() and any(hasattr(placement, "split_factor") for placement in tensor.placements)
            layout_cache[cache_key] = (
                _list_strided_regions(tensor)
                if is_strided and not as_one_piece
                else [(tuple(tensor.__create_chunk_list__()[0].offsets), ())]
            )
        shards = [(offset, local[slices] if slices else local) for offset, slices in layout_cache[cache_key]]
    elif isinstance(tensor, ShardedTensor):
        shards = [(tuple(shard.metadata.shard_offsets), shard.tensor.detach()) for shard in tensor.local_shards()]
    else:
        shards = [((0,) * tensor.dim(), tensor.detach())]
    return [(offset, shard) for offset, shard in shards if shard.numel()]


def _list_strided_regions(tensor: Any) -> list[Region]:
    """torch reports a strided shard as one chunk, so its placements are applied to the tensor's indexes instead."""
    mesh, indexes = tensor.device_mesh, [torch.arange(length, device="cpu") for length in tensor.shape]
    for mesh_dimension, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim"):
            column = indexes[placement.dim].view(*[1] * placement.dim, -1)
            chunks, _ = placement._split_tensor(column, mesh.size(mesh_dimension), with_padding=False)
            indexes[placement.dim] = chunks[mesh.get_coordinate()[mesh_dimension]].flatten()
    if tuple(map(len, indexes)) != tuple(tensor._local_tensor.shape):
        raise TypeError(f"A DTensor's local shape does not follow from its placements, {tensor.placements}.")
    runs_by_dimension = []
    for own_indexes in indexes:
        bounds = [0, *((own_indexes.diff() != 1).nonzero().flatten() + 1).tolist(), len(own_indexes)]
        runs_by_dimension.append(
            [(int(own_indexes[start]), slice(start, end)) for start, end in itertools.pairwise(bounds)]
        )
    return [
        (tuple(offset for offset, _ in runs), tuple(local_slice for _, local_slice in runs))
        for runs in itertools.product(*runs_by_dimension)
    ]


def get_memory_key(tensor: Any) -> Any:
    """Return a value that is equal for live tensors that view the same memory in the same way."""
    if isinstance(tensor, ShardedTensor):
        return id(tensor), tuple(get_memory_key(shard.tensor) for shard in tensor.local_shards())
    if isinstance(tensor, DTensor):
        return tensor.shape, tensor.placements, get_memory_key(tensor._local_tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        return type(tensor), tuple(get_memory_key(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def describe_placements(tensor: Any) -> list[int | str]:
    """Return, for each mesh dimension, the sharded tensor dimension, "copy", or the reduce operation."""
    return [
        getattr(placement, "dim", getattr(placement, "reduce_op", "copy"))
        for placement in getattr(tensor, "placements", ())
    ]


def allocate_tensor(stored: TensorMetadata, like: Any, mesh: Any = None) -> torch.Tensor:
    """Allocate a tensor that is sharded like `like`, or else on `mesh` as it was stored, or else whole on the CPU."""
    if is_sharded(like) and tuple(like.shape) == stored.shape:
        return torch.empty_like(like, dtype=stored.dtype) if isinstance(like, DTensor) else like
    if mesh is None or len(stored.placements) != mesh.ndim:
        return torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    placements = [
        Shard(placement) if isinstance(placement, int) else Replicate() if placement == "copy" else Partial(placement)
        for placement in stored.placements
    ]
    return torch.distributed.tensor.empty(stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=placements)


def select_device(stored_device_type: str) -> torch.device:
    """Return this rank's device for a tensor that was stored from one of that type, and otherwise the CPU."""
    device = get_world().device
    return device if device.type == stored_device_type else torch.device("cpu")


def serialize(tree: Any) -> bytes:
    torch.save(tree, buffer := io.BytesIO())
    return buffer.getvalue()


def deserialize(data: bytes) -> Any:
    """Load tensors, NumPy arrays and plain data, without executing code from `data`."""
    with _load_lock:  # torch's allow-list is global to the process.
        added: list[Any] = [item for item in _NUMPY_GLOBALS if item not in torch.serialization.get_safe_globals()]
        with torch.serialization.safe_globals(added):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def serialize_canonically(tree: Any) -> bytes:
    """Return bytes that are equal for equal plain data, regardless of object identity within it."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True
    pickler.dump(tree)
    return buffer.getvalue()
