"""Records digests of the live state at a save, and compares the live state with them after a load.

The live state is read from the modules and optimizers themselves, so a fault in a `state_dict`, in a
`load_state_dict` or in this package shows up as a difference.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from ..digests import SCALAR_TYPES, hash_value, to_bytes_array
from ..loaders.description import Difference
from . import tensors
from .modules import ModuleContents
from .optimizers import OptimizerEntry
from .snapshot import Snapshot, TensorRecord, is_stored_as_blocks

INDEX_KEY = "live state"
FLAG_NAMES = ("requires_grad", "training")

type LiveState = dict[str, dict[str, Any]]  # Tensors and scalars, by entry key and name.


class _Signature(NamedTuple):
    method: str  # "value" for a scalar, "blocks" for a stored tensor, and "sampled" or "full" for any other.
    digest: str
    dtype: str = ""
    layout: str = ""  # The shape, and the regions that this rank holds.


def collect_live_state(contents: ModuleContents, optimizers: Collection[OptimizerEntry]) -> LiveState:
    state: LiveState = {key: {} for (key, _), _ in contents.submodules}
    for (key, name), tensor in contents.tensors.items():
        state[key][name] = tensor
    for (key, name), parameter in contents.parameters.items():
        state[key][f"{name}.requires_grad"] = parameter.requires_grad
    for (key, prefix), module in contents.submodules:
        state[key][f"{prefix}training"] = module.training
    for optimizer in optimizers:
        values = optimizer.get_live_values().items()
        state[optimizer.key] = {
            name: value for name, value in values if type(value) in SCALAR_TYPES or torch.is_tensor(value)
        }
    return state


def add_live_state(snapshot: Snapshot, state: LiveState) -> None:
    """Call this after all entries are added. A tensor that one of them holds gets its digest from that block."""

    def describe(value: Any) -> Any:
        if not torch.is_tensor(value):
            return repr(value)
        # A frozen parameter that no entry holds may be a large base model, which the program loads itself.
        is_frozen = isinstance(value, torch.nn.Parameter) and not value.requires_grad
        return snapshot.find_record(value) or list(_sign(value, "sampled" if is_frozen else "full"))

    snapshot.indexes[INDEX_KEY] = {
        key: {name: describe(value) for name, value in values.items()} for key, values in state.items()
    }


def hash_live_state(state: LiveState) -> dict[str, str]:
    return {
        f"{key} {name}": f"#{hash_value(value)}" if torch.is_tensor(value) else repr(value)
        for key, values in state.items()
        for name, value in values.items()
    }


class StateVerifier:
    def __init__(self, index: dict[str, Any], is_training: bool) -> None:
        """Without `is_training`, only weights were loaded, possibly into a model of another dtype."""
        self._is_training, self._index = is_training, index
        self._expected = {
            key: {name: _read_signature(stored) for name, stored in values.items()} for key, values in index.items()
        }

    def adopt_resharded(self, state: LiveState, key: str, loaded_tensors: Mapping[str, Any]) -> None:
        """The stored digests are of other shards, so expect the tensors that the reader has assembled from them."""
        expected = self._expected.get(key, {})
        for name in expected.keys() & loaded_tensors.keys() & state.get(key, {}).keys():
            live, loaded = state[key][name], loaded_tensors[name]
            record = self._index[key][name]
            is_comparable = isinstance(record, dict) and is_stored_as_blocks(live) and is_stored_as_blocks(loaded)
            if (
                is_comparable
                and (record["placements"] or tensors.is_sharded(live))
                and expected[name].layout != _get_layout(live) == _get_layout(loaded)
            ):
                expected[name] = _sign(loaded, "blocks")

    def list_differences(self, state: LiveState, ignored: Collection[tuple[str, str]]) -> dict[str, list[Difference]]:
        """Return the differences by entry key. What was not live at the save is not compared."""
        differences: dict[str, list[Difference]] = {}
        for key, values in state.items():
            for name, expected in self._expected.get(key, {}).items():
                if (key, name) not in ignored and (
                    difference := self._compare(f"{key} {name}", name, values, expected)
                ):
                    differences.setdefault(key, []).append(difference)
        return differences

    def _compare(self, label: str, name: str, values: dict[str, Any], expected: _Signature) -> Difference | None:
        flag_name = (
            name.rpartition(".")[2] if expected.method == "value" and name.rpartition(".")[2] in FLAG_NAMES else None
        )
        if name not in values:
            return Difference(name, f"{label} is missing") if self._is_training and not flag_name else None
        actual = _sign(values[name], expected.method)
        if actual == expected or (flag_name and not self._is_training):
            return None
        if expected.method == "value":
            return Difference(flag_name or name, f"{label} is {actual.digest}, and was {expected.digest}")
        if actual.dtype != expected.dtype:
            return (
                Difference("dtype", f"{label} is {actual.dtype}, and was {expected.dtype}")
                if self._is_training
                else None
            )
        # With another layout, this is a constant that the program has built for another size.
        return Difference(name, f"{label} has other values") if actual.layout == expected.layout else None


def _sign(value: Any, method: str) -> _Signature:
    if not torch.is_tensor(value) or method == "value":
        return _Signature("value", repr(value), type(value).__name__ * (method != "value"))
    if method != "blocks" or not is_stored_as_blocks(value):
        layout = _get_layout(value) if is_stored_as_blocks(value) else str(value.shape)
        return _Signature(method, hash_value(value, is_sampled=method == "sampled"), str(value.dtype), layout)
    snapshot = Snapshot()
    return _sign_record(
        snapshot.add_tensor(value, "the live state"),
        lambda reference: xxhash.xxh3_128_hexdigest(to_bytes_array(snapshot.blocks[reference.position]).data),
    )


def _get_layout(tensor: torch.Tensor) -> str:
    return _sign_record(Snapshot().add_tensor(tensor, "the live state"), lambda _: "").layout


def _read_signature(stored: Any) -> _Signature:
    if isinstance(stored, dict):
        return _sign_record(stored, lambda location: location[-1])
    return _Signature("value", stored) if isinstance(stored, str) else _Signature(*stored)


def _sign_record(record: TensorRecord, get_digest: Callable[[Any], str]) -> _Signature:
    subclass = record.get("subclass", {})
    digests = [get_digest(piece["bytes"]) for piece in record["pieces"]]
    digests += [_sign_record(inner, get_digest).digest for inner in subclass.get("inner", {}).values()]
    regions = [(list(piece["offset"]), piece["shape"]) for piece in record["pieces"]]
    dtype = f"torch.{record['dtype']} {subclass.get('name', '')}".strip()
    return _Signature("blocks", " ".join(digests), dtype, str([record["shape"], regions]))
