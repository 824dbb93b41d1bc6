"""Reads a checkpoint of format 1, which `torch.distributed.checkpoint` wrote, without executing code from it."""

import dataclasses
import enum
import io
import pickle
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ..repository.layout import CheckpointRepository, MismatchError
from ..repository.manifest import CorruptionError, Manifest
from . import tensors
from .state_entries import StateEntry

if torch.__version__ >= "2.16":
    from torch.distributed.checkpoint import FsspecReader
else:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

# What unpickling and torch's reader raise for damaged data.
_UNREADABLE = (
    pickle.UnpicklingError,
    EOFError,
    RuntimeError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    FileNotFoundError,
)
_ALLOCATION_FAILURE = re.compile(r"alloc|out of memory|not enough memory", re.IGNORECASE)


@contextmanager
def _report_corruption(description: str) -> Iterator[None]:
    """torch raises `RuntimeError` for a lack of memory too. After that, an older checkpoint must not be loaded."""
    try:
        yield
    except _UNREADABLE as error:
        if isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(str(error)):
            raise
        raise CorruptionError(f"{description} cannot be read: {error}") from error


class Format1Reader:
    is_same_world_size = True  # Format 1 has no per-rank state.
    world_size = 0  # It is not recorded.

    def __init__(self, path: str, manifest: Manifest, repository: CheckpointRepository) -> None:
        self._path, self._repository = path, repository
        self.indexes: dict[str, Any] = {}
        self._extra_keys = {f"extras[{key!r}]": key for key in manifest["extras"]}
        self.keys = ["model", *(f"optimizer{i}" for i in range(manifest["optimizers"])), *self._extra_keys]
        with _report_corruption(".metadata"):
            self._index: dcp.Metadata = _IndexUnpickler(io.BytesIO(repository.read_bytes(f"{path}/.metadata"))).load()
            if unknown_keys := self._index.planner_data.keys() - self._index.state_dict_metadata.keys():
                raise LookupError(f"it does not describe {min(unknown_keys)}")

    def read(self, entry: StateEntry) -> Any:
        if entry.key in self._extra_keys:
            state = self._extras[self._extra_keys[entry.key]]
            if any(tensors.is_sharded(v) and v.to_local().shape != v.shape for v in tensors.get_leaves(state).values()):
                raise MismatchError(
                    f"has format 1, which kept only rank 0's shards of {entry.label}. Remove it from `extras`."
                )
            return state
        paths = {key: tuple(path[1:]) for key, path in self._index.planner_data.items() if path[0] == entry.key}
        flat: dict[str, Any] = dict.fromkeys(paths)
        for key, path in paths.items():
            if isinstance(value := self._index.state_dict_metadata[key], dcp.TensorStorageMetadata):
                flat[key] = entry.allocate(path, tensors.TensorMetadata(tuple(value.size), value.properties.dtype))
        self._load(flat)
        nested: dict[Any, Any] = {}
        for key, path in paths.items():
            level = nested
            for path_key in path[:-1]:
                level = level.setdefault(path_key, {})
            level[path[-1]] = flat[key]
        return _restore_lists(nested)

    def read_lazily(self, entry: StateEntry) -> dict[str, tensors.StoredTensor]:
        """Return the tensors of `entry` by their names."""

        def read_tensor(key: str, stored: dcp.TensorStorageMetadata) -> torch.Tensor:
            self._load(flat := {key: torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")})
            return flat[key]

        return {
            ".".join(map(str, path[1:])): tensors.StoredTensor(
                tuple(stored.size), stored.properties.dtype, partial(read_tensor, key, stored)
            )
            for key, path in self._index.planner_data.items()
            if path[0] == entry.key
            and isinstance(stored := self._index.state_dict_metadata[key], dcp.TensorStorageMetadata)
        }

    @cached_property
    def _extras(self) -> Any:
        with _report_corruption("extras.pt"):
            return tensors.deserialize(self._repository.read_bytes(f"{self._path}/extras.pt"))

    def _load(self, flat: dict[str, Any]) -> None:
        index = self._index

        class Storage(FsspecReader):
            def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
                return index

        class Planner(dcp.DefaultLoadPlanner):
            def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
                flat[read_item.dest_index.fqn] = tensors.deserialize(value.getvalue())

        storage = Storage(".")  # From a URL it would create a file system that is not the SDK's.
        storage.path, storage.fs.fs = self._path, self._repository.filesystem  # type: ignore[attr-defined]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
                dcp.load(dict(flat), storage_reader=storage, planner=Planner(), no_dist=True)
        except dcp.CheckpointException as failed:
            [(error, _)] = failed.failures.values()
            with _report_corruption("a shard"):
                raise error from None


def _restore_lists(level: Any) -> Any:
    """Convert dicts with the keys 0 to n-1 to lists.

    torch stores dict keys as strings, so integers are list indexes.
    """
    if type(level) is not dict:
        return level
    if level and set(level) == set(range(len(level))):
        return [_restore_lists(level[i]) for i in range(len(level))]
    return {key: _restore_lists(value) for key, value in level.items()}


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles torch's `.metadata` file, allowing only the data types that it is known to contain."""

    def find_class(self, module: str, name: str) -> Any:
        """Nothing is imported: the allowed modules are already loaded, and `vars` bypasses lazy attributes."""
        is_checkpoint_module = module.startswith("torch.distributed.checkpoint.")
        value = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if (
            (
                is_checkpoint_module
                and isinstance(value, type)
                and (dataclasses.is_dataclass(value) or issubclass(value, enum.Enum))
            )
            or (module == "torch" and (isinstance(value, torch.dtype) or name == "Size"))
            or (module, name) == ("torch.serialization", "_get_layout")
        ):
            return value
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PurePosixPath
        raise pickle.UnpicklingError(f"A checkpoint's index must not contain {module}.{name}.")
