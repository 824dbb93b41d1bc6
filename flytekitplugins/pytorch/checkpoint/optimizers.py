"""The checkpoint entry of an optimizer: its `state_dict`, with parameters keyed by name instead of by index."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from ..repository.layout import MismatchError
from .state_entries import StateEntry, format_names, get_named_parameters
from .tensors import StatePath, TensorMetadata, allocate_tensor, get_leaves, get_memory_key, is_dense, is_sharded

_OUTSIDE_PARAMETERS_KEY = "parameters outside the model"


def unwrap_optimizer(optimizer: Any) -> Any:
    """accelerate's wrapper supports no hooks, and a scheduler may refer to either object."""
    return getattr(optimizer, "optimizer", optimizer)


def _get_fabric_optimizer(optimizer: Any) -> Any:
    """Its wrapper's `state_dict` may gather all ranks' state, in a layout that depends on the strategy."""
    return optimizer.optimizer if "_strategy" in vars(optimizer) else optimizer


class GradientScalerEntry(StateEntry):
    """The scalers that accelerate and Fabric have attached to their optimizers."""

    key = "gradient scalers"
    takes_rank_zero_state = True

    def __init__(self, optimizers: Iterable[Any]) -> None:
        owners = (getattr(vars(optimizer).get("_strategy"), "precision", optimizer) for optimizer in optimizers)
        scalers = (getattr(owner, "scaler", None) for owner in owners)
        self._scalers = [
            scaler for scaler in scalers if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled()
        ]

    def get_state(self) -> Any:
        return [scaler.state_dict() for scaler in self._scalers]

    def restore(self, state: Any) -> None:
        for scaler, scaler_state in zip(self._scalers, state, strict=False):
            scaler.load_state_dict(scaler_state)


def name_parameters(optimizer: Optimizer, model: torch.nn.Module) -> dict[str, Any]:
    """Return the optimizer's parameters by their first name in `model`. Any others are numbered."""
    names = {id(parameter): name for name, parameter in reversed(get_named_parameters(model).items())}
    outside_numbers = itertools.count()
    parameters = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
    return {names.get(key) or f"<outside {next(outside_numbers)}>": parameter for key, parameter in parameters.items()}


class OptimizerEntry(StateEntry):
    max_group_count: int | None = None  # If set, `restore` adds no groups beyond it.

    def __init__(self, optimizer: Optimizer, key: str, model: torch.nn.Module) -> None:
        self.key = key
        self._optimizer = optimizer = _get_fabric_optimizer(optimizer)
        self._model_parameters, own_parameters = get_named_parameters(model), name_parameters(optimizer, model)
        self._names = names = {id(parameter): name for name, parameter in own_parameters.items()}
        self._outside_parameters = {
            name: parameter for name, parameter in own_parameters.items() if name not in self._model_parameters
        }
        self._names_by_group = [
            [names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups
        ]
        self._parameters = self._model_parameters | self._outside_parameters
        distributed_optim = sys.modules.get("torch.distributed.optim")
        # ZeroRedundancyOptimizer's own `state_dict` would gather all ranks' state in one rank, with pickle.
        self._zero_partition = (
            optimizer.optim
            if distributed_optim and isinstance(optimizer, distributed_optim.ZeroRedundancyOptimizer)
            else None
        )

    def get_state(self) -> Any:
        if self._zero_partition:
            self._optimizer.state = self._zero_partition.state
        state = Optimizer.state_dict(self._optimizer) if self._zero_partition else self._optimizer.state_dict()
        if [len(group["params"]) for group in state.get("param_groups", ())] != list(map(len, self._names_by_group)):
            raise TypeError(
                f"The `state_dict` of {type(self._optimizer).__name__} does not have torch's layout. "
                "Pass it in `extras`."
            )
        groups = list(zip(state["param_groups"], self._names_by_group, strict=True))
        names = {
            index: name
            for group, group_names in groups
            for index, name in zip(group["params"], group_names, strict=True)
        }
        named_state = {names.get(key, key): state["state"][key] for key in sorted(state["state"], key=str)}
        if type(self._optimizer).state_dict is not Optimizer.state_dict:
            self._reject_omitted_state(named_state)
        return state | {
            "state": named_state,
            "param_groups": [group | {"params": group_names} for group, group_names in groups],
            _OUTSIDE_PARAMETERS_KEY: self._outside_parameters,
        }

    def _reject_omitted_state(self, named_state: dict[str, Any]) -> None:
        saved = _flatten_state(named_state)
        saved_memory = {get_memory_key(value) for value in saved.values() if is_dense(value)}
        live = _flatten_state(self._get_live_state()).items()
        if omitted := [
            name
            for name, value in live
            if is_dense(value) and name not in saved and get_memory_key(value) not in saved_memory
        ]:
            raise TypeError(
                f"The `state_dict` of {self.label} omits {format_names(omitted)}, so it could not be restored."
            )

    def _get_live_state(self) -> dict[str, Any]:
        state = getattr(self._zero_partition or self._optimizer, "state", {})
        return {
            self._names[id(parameter)]: values for parameter, values in state.items() if id(parameter) in self._names
        }

    def get_live_values(self) -> dict[str, Any]:
        groups = {
            f"param_groups.{index}": {
                key: value for key, value in group.items() if key not in ("params", "param_names")
            }
            for index, group in enumerate(self._optimizer.param_groups)
        }
        return _flatten_state(self._get_live_state() | groups) | self._outside_parameters

    def is_optimizer_state(self, path: StatePath) -> bool:
        return path[0] == "state"

    def name_tensors(self, state: Any) -> dict[str, Any]:
        return _flatten_state(state.get("state", {})) | state.get(_OUTSIDE_PARAMETERS_KEY, {})

    def allocate(self, path: StatePath, stored: TensorMetadata) -> torch.Tensor:
        parameter: Any = self._parameters.get(path[1]) if len(path) > 1 else None
        if is_sharded(parameter):
            return allocate_tensor(
                stored, parameter if stored.shape or stored.placements else None, parameter.device_mesh
            )
        if parameter is not None and tuple(parameter.shape) == stored.shape != ():
            # Fused kernels need the parameter's strides.
            return torch.empty_like(parameter, dtype=stored.dtype)
        is_on_device = path[0] == "param_groups" and stored.device == "cuda" and torch.cuda.is_available()
        return allocate_tensor(stored, None).to("cuda" if is_on_device else "cpu")

    def validate(self, state: Any) -> None:
        stored = [set(group["params"]) for group in state["param_groups"]]
        if len(stored) < len(self._names_by_group):
            raise MismatchError(
                f"has {len(stored)} parameter groups for {self.label}, which has {len(self._names_by_group)}."
            )
        for index, names in enumerate(stored):
            is_added = index >= len(self._names_by_group)
            if (
                differing_names := names - set(self._model_parameters)
                if is_added
                else names ^ set(self._names_by_group[index])
            ):
                raise MismatchError(
                    f"differs from {self.label} in these parameters of group {index}: {format_names(differing_names)}."
                )

    def restore(self, state: Any) -> None:
        optimizer = self._optimizer
        if self.max_group_count is not None:
            kept_groups = state["param_groups"][: max(self.max_group_count, len(self._names_by_group))]
            dropped_names = {name for group in state["param_groups"][len(kept_groups) :] for name in group["params"]}
            kept_state = {name: values for name, values in state["state"].items() if name not in dropped_names}
            state = state | {"param_groups": kept_groups, "state": kept_state}
        # Groups that were added during training.
        for group in state["param_groups"][len(self._names_by_group) :]:
            parameters = [self._model_parameters[name] for name in group["params"]]
            named = list(zip(group.get("param_names", ()), parameters, strict=False))
            optimizer.add_param_group({"params": named or parameters})
            self._names_by_group.append(group["params"])
        for name, value in state.pop(_OUTSIDE_PARAMETERS_KEY, {}).items():
            self._outside_parameters[name].detach().copy_(value)
        groups = [
            group | {"params": group_names}
            for group, group_names in zip(state["param_groups"], self._names_by_group, strict=True)
        ]
        state = {"state": {}} | state | {"param_groups": groups}
        optimizer.zero_grad(set_to_none=True)
        if self._zero_partition:
            Optimizer.load_state_dict(optimizer, state)
            self._zero_partition.state = defaultdict(dict, optimizer.state)
        else:
            optimizer.load_state_dict(state)
        self._undo_casts(state["state"])

    def _undo_casts(self, stored: dict[str, Any]) -> None:
        """`load_state_dict` casts all state to its parameter's dtype, which would round fp32 state for bf16 weights."""
        for name in stored.keys() & self._parameters.keys():
            parameter = self._parameters[name]
            loaded = getattr(self._optimizer, "state", {}).get(parameter, {})
            for key, value in stored[name].items():
                is_cast = torch.is_tensor(loaded.get(key)) and (key == "step" or loaded[key].dtype == parameter.dtype)
                if is_cast and torch.is_tensor(value) and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)


def _flatten_state(state: dict[str, Any]) -> dict[str, Any]:
    return {".".join(map(str, path)): value for path, value in get_leaves(state).items()}
