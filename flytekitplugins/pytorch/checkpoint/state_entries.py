"""`StateEntry`, and the entries of the model, of plain values and of the global random generators."""

import itertools
import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from ..loaders import generators
from ..repository.layout import MismatchError
from .tensors import StatePath, TensorMetadata, allocate_tensor, is_sharded

_WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")


def format_names(names: Collection[Any]) -> str:
    sorted_names = sorted(map(str, names))
    return ", ".join(sorted_names[:10]) + (f" and {len(sorted_names) - 10} more" if len(sorted_names) > 10 else "")


class StateEntry:
    """One named part of the training state. A new instance is created for each save and each load."""

    key: str  # The entry's key in the stored index. It must never change.
    needs_same_world_size = False  # If True, the entry is skipped at a different world size.
    # Whether a different world size may load it, provided that it was equal in all ranks.
    is_reshardable = True
    takes_rank_zero_state = False  # If True, all ranks of a different world size get rank 0's state.

    @property
    def label(self) -> str:
        """The name of this entry in error messages."""
        return self.key

    def get_state(self) -> Any:
        raise NotImplementedError

    def get_rank_zero_authoritative_paths(self) -> Collection[StatePath]:
        """Return the tensors that may differ between ranks. At a different world size, all ranks get rank 0's."""
        return ()

    def is_optimizer_state(self, path: StatePath) -> bool:
        """Return whether the tensor at `path` may be copied during the next forward and backward pass."""
        return False

    def allocate(self, path: StatePath, stored: TensorMetadata) -> torch.Tensor:
        """Return the tensor into which the stored tensor at `path` is read."""
        return allocate_tensor(stored, None)

    def validate(self, state: Any) -> None:
        """Raise `MismatchError` if `restore` would fail or be incomplete. No state has been changed yet."""

    def name_tensors(self, state: Any) -> dict[str, Any]:
        """Return the tensors of a state that was read, by their names in the live state."""
        return {}

    def restore(self, state: Any) -> None:
        raise NotImplementedError


def _is_fabric_module(module: Any) -> TypeGuard[Any]:
    return type(module).__name__ == "_FabricModule"


@contextmanager
def _remove_fabric_wrappers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Their `state_dict` has other keys than their parameters, which torch's functions do not expect."""
    root = torch.nn.ModuleList([model])
    wrappers = [
        (parent, name, child)
        for parent in root.modules()
        for name, child in parent._modules.items()
        if _is_fabric_module(child)
    ]
    try:
        for parent, name, wrapper in wrappers:
            parent._modules[name] = wrapper._forward_module
        yield root[0]
    finally:
        for parent, name, wrapper in wrappers:
            parent._modules[name] = wrapper


def iterate_modules(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield each module with the prefix of its tensors' names, which omits wrappers."""
    yield prefix, module
    is_wrapper = isinstance(module, DistributedDataParallel | torch.nn.DataParallel)
    children = [("_forward_module", module._forward_module)] if _is_fabric_module(module) else module.named_children()
    for name, child in children:
        yield from iterate_modules(child, prefix if is_wrapper or name in _WRAPPER_ATTRIBUTES else f"{prefix}{name}.")


def get_named_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """A tied parameter appears under each of its names."""
    return {
        prefix + name: parameter
        for prefix, module in iterate_modules(model)
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


def is_data_parallel(model: torch.nn.Module) -> bool:
    return any(
        isinstance(module, DistributedDataParallel | FSDPModule | FullyShardedDataParallel)
        for module in model.modules()
    )


def get_device_mesh(model: torch.nn.Module) -> Any:
    return next((parameter.device_mesh for parameter in model.parameters() if hasattr(parameter, "device_mesh")), None)


def get_buffer_paths(module: torch.nn.Module, state: dict[str, Any]) -> set[StatePath]:
    buffers = {buffer.data_ptr() for buffer in module.buffers() if type(buffer) is torch.Tensor}
    return {(key,) for key, value in state.items() if type(value) is torch.Tensor and value.data_ptr() in buffers}


def get_model_state(model: torch.nn.Module) -> dict[str, Any]:
    """torch's function rejects a model without weights, which a loop that only processes data may have."""
    has_weights = any(True for _ in itertools.chain(model.parameters(), model.buffers()))
    with _remove_fabric_wrappers(model) as module:
        return get_model_state_dict(module) if has_weights else module.state_dict()


class ModelEntry(StateEntry):
    key = "model"

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._state = model, get_model_state(model)

    def get_state(self) -> Any:
        return self._state

    def get_rank_zero_authoritative_paths(self) -> Collection[StatePath]:
        return get_buffer_paths(self._model, self._state) if is_data_parallel(self._model) else ()

    def allocate(self, path: StatePath, stored: TensorMetadata) -> torch.Tensor:
        current = self._state.get(path[0])
        if is_sharded(current) and tuple(current.shape) != stored.shape:  # type: ignore[union-attr]
            raise MismatchError(f"has the shape {stored.shape} for {path[0]}, and the model {tuple(current.shape)}.")  # type: ignore[union-attr]
        return allocate_tensor(stored, current)

    def validate(self, state: Any) -> None:
        problems = [
            f"{description} {format_names(keys)}"
            for description, keys in (
                ("the model lacks", set(state) - set(self._state)),
                ("the checkpoint lacks", set(self._state) - set(state)),
                ("the meta device has", [key for key, value in self._state.items() if getattr(value, "is_meta", 0)]),
            )
            if keys
        ]
        if problems:
            raise MismatchError(f"does not fit the model: {', and '.join(problems)}.")

    def name_tensors(self, state: Any) -> dict[str, Any]:
        return dict(state)

    def restore(self, state: Any) -> None:
        self._state.update(state)
        if self._state:
            with _remove_fabric_wrappers(self._model) as module:
                set_model_state_dict(module, self._state)


class ValueEntry(StateEntry):
    """A plain value that the caller uses itself."""

    def __init__(self, key: str, value: Any, takes_rank_zero_state: bool = False) -> None:
        self.key, self._value, self.takes_rank_zero_state = key, value, takes_rank_zero_state

    def get_state(self) -> Any:
        return self._value


class RandomStateEntry(StateEntry):
    key = "random"
    label = "the random generators' state"
    takes_rank_zero_state = True

    def __init__(self, seed_inputs: tuple[int, ...] | None = None) -> None:
        """At a different world size, the generators are seeded from `seed_inputs` and the stored state."""
        self._seed_inputs = seed_inputs

    def get_state(self) -> Any:
        return generators.get_global_state()

    def restore(self, state: Any) -> None:
        if self._seed_inputs is None:
            return generators.set_global_state(state)
        seed = generators.derive_seed(state["torch"].tolist(), self._seed_inputs)
        generators.seed_generators([random, np.random, torch], seed)
