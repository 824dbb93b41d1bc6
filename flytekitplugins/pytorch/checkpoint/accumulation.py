"""Detects from a loop's optimizers whether it is accumulating gradients, and saves those that no update has used."""

import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from .optimizers import name_parameters, unwrap_optimizer
from .state_entries import StateEntry
from .tensors import StatePath, TensorMetadata, allocate_tensor


class AccumulationTracker(ExitStack):
    """A batch in which any optimizer steps ends an update. An optimizer that is idle therefore blocks no save."""

    def __init__(self, optimizers: Iterable[Any], model: torch.nn.Module) -> None:
        super().__init__()
        self._optimizers = list(optimizers)
        # Without synchronization, FSDP2 accumulates in parameters that the optimizer does not have.
        self._may_hide_gradients = any(isinstance(module, FSDPModule) for module in model.modules())
        self._stepped_indexes, self._updated_indexes = (
            set[int](),
            set[int](),
        )  # In this batch, and in the latest update.
        self._node_count = _count_autograd_nodes()
        self._gradient: tuple[weakref.ref[Any], int] | None = None  # The first one and its version, between updates.
        self._is_between_updates = self._was_previous_batch_used = True
        self.has_stepped = False
        for index, optimizer in enumerate(self._optimizers):
            hook = unwrap_optimizer(optimizer).register_step_pre_hook(partial(self._before_step, index))
            self.callback(hook.remove)

    def _before_step(self, index: int, *_: object) -> None:
        self._stepped_indexes.add(index)
        self.has_stepped = True

    @property
    def _has_built_graph(self) -> bool:
        return _count_autograd_nodes() != self._node_count

    @property
    def is_batch_unused(self) -> bool:
        """Whether a loop that trains on its batches has not yet begun to train on the current one."""
        return (
            bool(self._optimizers)
            and self._was_previous_batch_used
            and not (self._stepped_indexes or self._has_built_graph)
        )

    def end_batch(self, is_real_batch: bool = True) -> bool:
        """Return whether no gradients are being accumulated. Code between epochs is not a real batch."""
        if is_real_batch:
            self._was_previous_batch_used = bool(self._stepped_indexes) or self._has_built_graph
        if self._stepped_indexes:
            self._updated_indexes, self._gradient, self._is_between_updates = self._stepped_indexes, None, True
        elif self._optimizers and self._has_built_graph:
            self._updated_indexes, self._is_between_updates = set(), not self._is_accumulating()
        self._stepped_indexes, self._node_count = set(), _count_autograd_nodes()
        return self._is_between_updates

    def _is_accumulating(self) -> bool:
        gradients = (parameter.grad for parameter in self._iterate_parameters(range(len(self._optimizers))))
        gradient: Any = next(filter(torch.is_tensor, gradients), None)
        previous = self._gradient
        if gradient is None:
            self._gradient = None
            return self._may_hide_gradients
        self._gradient = weakref.ref(gradient), gradient._version
        if previous is None:
            return True
        if previous[0]() is not gradient:  # The previous batch's was discarded, although no optimizer has stepped.
            return False
        return previous[1] != self._gradient[1] or self._may_hide_gradients

    def list_pending_parameters(self) -> list[Any]:
        """Return the parameters with a gradient that no optimizer has applied, so that a later step may use it."""
        settled_indexes = self._stepped_indexes or (set() if self._has_built_graph else self._updated_indexes)
        other_indexes = [index for index in range(len(self._optimizers)) if index not in settled_indexes]
        settled_ids = set(map(id, self._iterate_parameters(settled_indexes))) if other_indexes else set()
        parameters = self._iterate_parameters(other_indexes)
        return [
            parameter for parameter in parameters if parameter.grad is not None and id(parameter) not in settled_ids
        ]

    def _iterate_parameters(self, indexes: Iterable[int]) -> Iterator[Any]:
        for index in indexes:
            for group in self._optimizers[index].param_groups:
                yield from group["params"]


def _count_autograd_nodes() -> int:
    return torch.autograd._get_sequence_nr()  # The count is of this thread.


class GradientsEntry(StateEntry):
    key = "gradients"
    needs_same_world_size = True

    def __init__(
        self, optimizers: Iterable[Any], model: torch.nn.Module, pending_parameters: Collection[Any] = ()
    ) -> None:
        self._optimizers, self._model, self._pending_ids = list(optimizers), model, set(map(id, pending_parameters))

    def _get_parameters(self) -> dict[tuple[int, str], Any]:
        return {
            (index, name): parameter
            for index, optimizer in enumerate(self._optimizers)
            for name, parameter in name_parameters(optimizer, self._model).items()
        }

    def get_state(self) -> Any:
        parameters = self._get_parameters() if self._pending_ids else {}
        return {name: parameter.grad for name, parameter in parameters.items() if id(parameter) in self._pending_ids}

    def allocate(self, path: StatePath, stored: TensorMetadata) -> torch.Tensor:
        return allocate_tensor(stored, self._get_parameters().get(path[0]) if stored.placements else None)

    def restore(self, state: Any) -> None:
        for name, parameter in (self._get_parameters() if state else {}).items():
            if type(gradient := state.get(name)) is type(parameter.detach()):
                parameter.grad = gradient.to(parameter.device, parameter.dtype)
