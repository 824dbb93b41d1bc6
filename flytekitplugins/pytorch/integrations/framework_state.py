"""`FrameworkState`: the model and the optimizers of a Trainer, as the entries of a checkpoint."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..checkpoint import tensors
from ..checkpoint.manager import CheckpointManager
from ..checkpoint.modules import ModuleContents, TrainedWeightsEntry
from ..checkpoint.state_entries import StateEntry
from ..checkpoint.training_state import TrainingState


@dataclass(frozen=True)
class TrainerParts:
    """A callback may replace any of them."""

    wrapped_model: torch.nn.Module
    optimizers: list[Any]
    schedulers: list[Any]

    def name_schedulers(self) -> dict[str, Any]:
        return {f"scheduler{index}": scheduler for index, scheduler in enumerate(self.schedulers)}

    def list_objects(self) -> dict[str, Any]:
        """A load replaces the dict of a parameter group, so its first parameter represents it."""
        objects = self.name_schedulers() | dict(self.wrapped_model.named_parameters())
        for index, optimizer in enumerate(self.optimizers):
            objects[f"optimizer{index}"] = optimizer
            for group_index, group in enumerate(optimizer.param_groups):
                objects[f"optimizer{index}.{group_index}"] = next(iter(group["params"]), None)
        return objects


class FrameworkState(TrainingState):
    def __init__(
        self,
        get_parts: Callable[[], TrainerParts],
        manager: CheckpointManager,
        saves_schedulers: bool,
        omits_frozen_weights: bool,
    ) -> None:
        """With `omits_frozen_weights`, the program must rebuild those that neither training has changed nor the
        framework's own state holds.
        """
        self._get_parts, self._saves_schedulers = get_parts, saves_schedulers
        self._omits_frozen_weights = omits_frozen_weights
        self.framework_tensors: Collection[torch.Tensor] = ()
        parts = get_parts()
        super().__init__(parts.wrapped_model, list(parts.optimizers), None, manager)
        # A hook that runs again may set a module's mode, so all modes are stored.
        self.baseline = replace(self._take_baseline(self.find_schedulers()), training_flags={})

    def update_optimizers(self) -> None:
        self.optimizers = list(self._get_parts().optimizers)

    def find_schedulers(self) -> dict[str, Any]:
        return self._get_parts().name_schedulers()

    def list_scheduler_entries(self) -> list[StateEntry]:
        return super().list_scheduler_entries() if self._saves_schedulers else []

    def create_model_entry(self, contents: ModuleContents) -> StateEntry:
        if not self._omits_frozen_weights:
            return super().create_model_entry(contents)
        weights = contents.parameters | contents.persistent_buffers
        memory_keys = set(map(tensors.get_memory_key, self.framework_tensors))
        held_names = {
            name
            for name, tensor in weights.items()
            if tensors.is_dense(tensor) and tensors.get_memory_key(tensor) in memory_keys
        }
        needed_names = set(self._select_needed(contents, {name: weights[name] for name in weights.keys() - held_names}))
        return TrainedWeightsEntry(contents, [name for name in weights if name in held_names or name in needed_names])
