"""The state of modules that their `state_dict` omits: flags, non-persistent buffers, and anything that a hook drops."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from ..digests import hash_value
from ..repository.layout import MismatchError
from .state_entries import StateEntry, format_names, iterate_modules
from .tensors import StatePath, TensorMetadata, allocate_tensor, is_sharded, select_device

type TensorName = tuple[str, str]  # The module's entry key, and the name within it.


class ModuleContents:
    """The live parts of the model and of the modules in `extras`, by their names without wrapper prefixes."""

    def __init__(self, roots: Mapping[str, torch.nn.Module]) -> None:
        self.submodules: list[tuple[TensorName, torch.nn.Module]] = []  # A wrapper has the name of its module.
        self.parameters: dict[TensorName, Any] = {}
        self.persistent_buffers: dict[TensorName, Any] = {}
        self.transient_buffers: dict[TensorName, Any] = {}
        for key, root in roots.items():
            prefixed_modules = list(iterate_modules(root))
            self.submodules += [((key, prefix), module) for prefix, module in prefixed_modules]
            # FSDP1's parameters are flattened, and only its `state_dict` has their values.
            if any(isinstance(module, FullyShardedDataParallel) for _, module in prefixed_modules):
                continue
            for prefix, module in prefixed_modules:
                for name, tensor in (module._parameters | module._buffers).items():
                    if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                        self._select_group(module, name)[key, prefix + name] = tensor

    def _select_group(self, module: torch.nn.Module, name: str) -> dict[TensorName, Any]:
        if name in module._parameters:
            return self.parameters
        return self.transient_buffers if name in module._non_persistent_buffers_set else self.persistent_buffers

    @cached_property
    def tensors(self) -> dict[TensorName, Any]:
        return self.parameters | self.persistent_buffers | self.transient_buffers

    def get_requires_grad_flags(self) -> dict[str, bool]:
        return {format_name(name): parameter.requires_grad for name, parameter in self.parameters.items()}

    def get_training_flags(self) -> dict[str, bool]:
        return {format_name(name): module.training for name, module in self.submodules}

    def hash_rebuilt_tensors(self) -> dict[str, str]:
        """Return digests of the tensors that a restarted program may rebuild itself, unless training changes them."""
        frozen = {name: parameter for name, parameter in self.parameters.items() if not parameter.requires_grad}
        return {
            format_name(name): hash_value(tensor, is_sampled=name in frozen)
            for name, tensor in (frozen | self.transient_buffers).items()
        }


def format_name(name: TensorName) -> str:
    """The model's names have no prefix."""
    return name[1] if name[0] == "model" else ".".join(name)


class _FlagsEntry(StateEntry):
    """The flags that were changed during training. A resumed run skips the steps that did so."""

    def __init__(self, contents: ModuleContents, initial_flags: Mapping[str, bool]) -> None:
        self._contents, self._initial_flags = contents, initial_flags

    def _select_changed(self, flags: dict[str, bool]) -> dict[str, bool]:
        return {name: flag for name, flag in flags.items() if flag != self._initial_flags.get(name)}


class RequiresGradEntry(_FlagsEntry):
    key = "requires_grad"

    def get_state(self) -> Any:
        return self._select_changed(self._contents.get_requires_grad_flags())

    def restore(self, state: Any) -> None:
        for name, parameter in self._contents.parameters.items():
            parameter.requires_grad_(state.get(format_name(name), parameter.requires_grad))


class TrainingModeEntry(_FlagsEntry):
    key = "training"
    takes_rank_zero_state = True

    def get_state(self) -> Any:
        return self._select_changed(self._contents.get_training_flags())

    def restore(self, state: Any) -> None:
        for name, module in self._contents.submodules:
            module.training = state.get(format_name(name), module.training)


class OmittedWeightsEntry(StateEntry):
    """Parameters and persistent buffers whose live values are in no `state_dict`, and cannot be rebuilt."""

    key = "omitted weights"

    def __init__(self, contents: ModuleContents, names: Collection[TensorName] = ()) -> None:
        self._contents, self._names = contents, names

    def get_state(self) -> Any:
        return {name: self._contents.tensors[name] for name in self._names}

    def get_rank_zero_authoritative_paths(self) -> Collection[StatePath]:
        return {(name,) for name in self._names if name not in self._contents.parameters}

    def allocate(self, path: StatePath, stored: TensorMetadata) -> torch.Tensor:
        return allocate_tensor(stored, self._contents.tensors.get(path[0]))

    def restore(self, state: Any) -> None:
        for name, value in state.items():
            if (tensor := self._contents.tensors.get(name)) is not None and tensor.shape == value.shape:
                tensor.detach().copy_(value)


class TrainedWeightsEntry(OmittedWeightsEntry):
    """It replaces the model's entry where the frozen base of an adapter is too large to store with each save."""

    key = "model"

    def get_state(self) -> Any:
        return {name: tensor for (_, name), tensor in super().get_state().items()}

    def get_rank_zero_authoritative_paths(self) -> Collection[StatePath]:
        return {(name,) for ((_, name),) in super().get_rank_zero_authoritative_paths()}

    def allocate(self, path: StatePath, stored: TensorMetadata) -> torch.Tensor:
        return super().allocate(((self.key, path[0]),), stored)

    def validate(self, state: Any) -> None:
        shapes = {name: tensor.shape for (_, name), tensor in self._contents.tensors.items()}
        names = {name for name, tensor in state.items() if shapes.get(name) != tensor.shape}
        if names := names | ({name for _, name in self._names} - state.keys()):
            raise MismatchError(f"does not fit the model in {format_names(names)}.")

    def restore(self, state: Any) -> None:
        super().restore({(self.key, name): tensor for name, tensor in state.items()})


class TransientBuffersEntry(StateEntry):
    """Non-persistent buffers. Most are constants, which another execution may compute differently on purpose."""

    key = "non-persistent buffers"
    takes_rank_zero_state = True

    def __init__(
        self, contents: ModuleContents, initial_digests: Mapping[str, str], restores_constants: bool = False
    ) -> None:
        self._contents, self._initial_digests, self._restores_constants = contents, initial_digests, restores_constants

    def get_state(self) -> Any:
        return {
            name: (buffer, buffer.device.type, self._initial_digests.get(format_name(name)))
            for name, buffer in self._contents.transient_buffers.items()
            if not (is_sharded(buffer) or buffer.is_meta)
        }

    def restore(self, state: Any) -> None:
        modules = dict(self._contents.submodules)
        for (key, name), (value, device_type, initial_digest) in state.items():
            prefix, separator, attribute = name.rpartition(".")
            module = modules.get((key, prefix + separator))
            live: Any = self._contents.tensors.get((key, name))
            has_same_form = live is not None and (live.shape, live.dtype) == (value.shape, value.dtype)
            # Another processor may round a constant differently.
            is_close = has_same_form and value.layout is torch.strided and torch.allclose(live.cpu(), value)
            if module is None or not (self._restores_constants or is_close or hash_value(value) != initial_digest):
                continue
            if has_same_form:
                live.detach().copy_(value)
            elif attribute in module._buffers or not hasattr(module, attribute):
                module.register_buffer(attribute, value.to(select_device(device_type)), persistent=False)
