"""Reads and writes safetensors files one tensor at a time, which the safetensors library does not do for a URL."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ..repository.layout import CheckpointRepository
from .tensors import StoredTensor

_DTYPE_NAMES = {
    **{
        getattr(torch, f"{kind}{bits}"): f"{kind[0].upper()}{bits}"
        for kind in ("float", "int", "uint")
        for bits in (8, 16, 32, 64)
        if hasattr(torch, f"{kind}{bits}")
    },
    **{torch.bfloat16: "BF16", torch.bool: "BOOL", torch.complex64: "C64"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def is_supported(dtype: torch.dtype) -> bool:
    return dtype in _DTYPE_NAMES


def sort_for_alignment[T](state: Mapping[str, T]) -> dict[str, T]:
    """Sorting by descending element size keeps every tensor aligned."""
    return dict(sorted(state.items(), key=lambda item: -item[1].dtype.itemsize))  # type: ignore[attr-defined]


def build_header(state: Mapping[str, Any]) -> bytes:
    """The values need only a shape and a dtype. Their bytes follow the header in the order of `state`."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, value in state.items():
        if not is_supported(value.dtype):
            raise ValueError(f"safetensors cannot hold {name}, whose dtype is {value.dtype}.")
        start, end = end, end + torch.Size(value.shape).numel() * value.dtype.itemsize
        entries[name] = {"dtype": _DTYPE_NAMES[value.dtype], "shape": list(value.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def open_safetensors(repository: CheckpointRepository, path: str) -> dict[str, StoredTensor]:
    def read_tensor(shape: tuple[int, ...], dtype: torch.dtype, start: int, end: int) -> torch.Tensor:
        if start == end:
            return torch.empty(shape, dtype=dtype, device="cpu")
        data = bytearray(repository.read_bytes(path, data_start + start, data_start + end))
        return torch.frombuffer(data, dtype=dtype).view(shape)

    if (file_size := repository.get_file_size(path)) is None:
        raise FileNotFoundError(f"There is no file {path}.")
    dtypes, weights = {name: dtype for dtype, name in _DTYPE_NAMES.items()}, {}
    data_start = 8 + int.from_bytes(repository.read_bytes(path, 0, 8), "little")
    try:
        header = json.loads(repository.read_bytes(path, 8, min(data_start, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            shape, dtype, (start, end) = tuple(entry["shape"]), dtypes[entry["dtype"]], entry["data_offsets"]
            weights[name] = StoredTensor(shape, dtype, partial(read_tensor, shape, dtype, start, end))
            if end - start != weights[name].nbytes or data_start + end > file_size:
                raise ValueError(name)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a complete safetensors file.") from None
    return weights
