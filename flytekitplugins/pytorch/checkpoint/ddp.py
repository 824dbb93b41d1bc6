"""The state of DDP itself: the order in which it reduces gradients, and the state of its communication hook.

With three or more ranks, the last bits of a sum depend on that order, and a hook keeps its state by bucket. DDP
rebuilds its buckets after its first backward pass, so a resumed model would take one step with the initial order.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..loaders.generators import get_state_accessors
from .state_entries import StateEntry
from .tensors import StatePath, TensorMetadata, allocate_tensor, select_device

_rebuilt_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


class BucketOrderEntry(StateEntry):
    key = "DDP's buckets"
    needs_same_world_size = True

    def __init__(self, model: torch.nn.Module) -> None:
        self._ddp_modules = [module for module in model.modules() if _rebuilds_buckets(module)]

    def get_state(self) -> Any:
        return [_get_rebuilt_order(ddp) for ddp in self._ddp_modules]

    def restore(self, state: Any) -> None:
        for ddp, order in zip(self._ddp_modules, state, strict=False):
            if order and not ddp._has_rebuilt_buckets and len(order) == len(_get_bucket_order(ddp)):
                _replay_order(ddp, order)


class BufferSyncEntry(StateEntry):
    """Whether the next forward pass broadcasts the buffers. A new DDP model would always do so."""

    key = "DDP's buffer synchronization"
    needs_same_world_size = True

    def __init__(self, model: torch.nn.Module) -> None:
        self._ddp_modules = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]

    def get_state(self) -> Any:
        return [ddp.require_forward_param_sync for ddp in self._ddp_modules]

    def restore(self, state: Any) -> None:
        for ddp, is_required in zip(self._ddp_modules, state, strict=False):
            ddp.require_forward_param_sync = is_required


class CommunicationHookEntry(StateEntry):
    """At a different world size a hook starts anew, because its state holds each rank's own compression error."""

    key = "DDP's communication hooks"
    needs_same_world_size = True

    def __init__(self, model: torch.nn.Module) -> None:
        self._hook_states = [state for module in model.modules() for state in _list_hook_states(module)]

    def get_state(self) -> Any:
        return [
            (
                type(state).__name__,
                {name: _get_attribute_state(value) for name, value in _list_attributes(state).items()},
            )
            for state in self._hook_states
        ]

    def allocate(self, path: StatePath, stored: TensorMetadata) -> torch.Tensor:
        return allocate_tensor(stored, None).to(select_device(stored.device))

    def restore(self, state: Any) -> None:
        for hook_state, (class_name, values) in zip(self._hook_states, state, strict=False):
            attributes = _list_attributes(hook_state)
            for name, value in values.items() if class_name == type(hook_state).__name__ else ():
                if accessors := get_state_accessors(attributes.get(name)):
                    accessors[1](value)
                elif isinstance(hook_state, dict | list):
                    hook_state[name] = value
                else:
                    setattr(hook_state, name, value)


def _list_hook_states(module: Any) -> list[Any]:
    hooks = module._comm_hooks if isinstance(module, DistributedDataParallel) else ()
    return [state for _, state in hooks if state is not None and not isinstance(state, dist.ProcessGroup)]


def _list_attributes(hook_state: Any) -> dict[Any, Any]:
    """Process groups, functions and references to the model are part of the program, and not state."""
    if isinstance(hook_state, dict | list):
        attributes = dict(hook_state if isinstance(hook_state, dict) else enumerate(hook_state))
    else:
        slots = (name for base in type(hook_state).__mro__ for name in getattr(base, "__slots__", ()))
        attributes = {name: getattr(hook_state, name, None) for name in [*slots, *getattr(hook_state, "__dict__", ())]}
    return {
        name: value
        for name, value in attributes.items()
        if not (callable(value) or isinstance(value, dist.ProcessGroup | torch.Stream))
    }


def _get_attribute_state(value: Any) -> Any:
    return accessors[0]() if (accessors := get_state_accessors(value)) else value


def _rebuilds_buckets(module: Any) -> bool:
    if not isinstance(module, DistributedDataParallel):
        return False
    if module.process_group.size() < 3 and not _list_hook_states(module):
        return False
    return not (module.find_unused_parameters or module.static_graph or module._use_python_reducer)


def _get_rebuilt_order(ddp: Any) -> list[int] | None:
    # As DDP's next forward pass would.
    ddp._has_rebuilt_buckets = ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets()
    if ddp._has_rebuilt_buckets and ddp not in _rebuilt_orders:
        _rebuilt_orders[ddp] = _get_bucket_order(ddp)
    return _rebuilt_orders.get(ddp)


def _get_bucket_order(ddp: Any) -> list[int]:
    """Return DDP's indexes of the parameters, in the order in which they appear in its buckets."""
    parameter_ids = [
        id(parameter) for bucket in ddp.reducer._get_zeros_like_grad_buckets() for parameter in bucket.parameters()
    ]
    bucketed_ids = set(parameter_ids)
    index_by_id = {
        key: i for i, key in enumerate(key for key in map(id, ddp.module.parameters()) if key in bucketed_ids)
    }
    return [index_by_id[key] for key in parameter_ids]


def _replay_order(ddp: Any, order: list[int]) -> None:
    """Run a backward pass without gradients that marks the parameters as ready in `order`."""

    def mark_ready(_: torch.Tensor) -> None:
        for parameter_index in order:
            ddp.reducer._autograd_hook(parameter_index)

    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    anchor = torch.zeros((), requires_grad=True)
    anchor.register_hook(mark_ready)
    anchor.backward()
    ddp.zero_grad(set_to_none=True)
