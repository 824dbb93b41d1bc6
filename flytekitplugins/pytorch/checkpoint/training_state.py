"""`TrainingState`: the objects that a `Checkpoints` was given, as the entries of a checkpoint."""

import gc
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils.weak import WeakIdKeyDictionary

from ..digests import hash_value
from ..loaders import generators, inspection
from ..report.metrics import Phase
from ..report.recorder import get_recorder
from ..repository.manifest import Manifest
from . import live_state
from .ddp import BucketOrderEntry, BufferSyncEntry, CommunicationHookEntry
from .extras import ExtraEntry, get_extra_key, get_object_ids, list_kept_paths
from .hyperparameters import Hyperparameters
from .manager import CheckpointManager
from .modules import (
    ModuleContents,
    OmittedWeightsEntry,
    RequiresGradEntry,
    TrainingModeEntry,
    TransientBuffersEntry,
    format_name,
)
from .optimizers import GradientScalerEntry, OptimizerEntry
from .save import Contents
from .schedulers import SchedulerEntry, SchedulerFinder, name_schedulers
from .snapshot import Snapshot, is_stored_as_blocks
from .state_entries import ModelEntry, RandomStateEntry, StateEntry, ValueEntry, format_names
from .tensors import StatePath

SETUP_KEY = "setup"

# By model and directory. Some programs create a `Checkpoints` for each save, long after the training has started.
_baselines: WeakIdKeyDictionary = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Baseline:
    """The state as the program sets it up. A restarted program does that again, so only changes must be restored."""

    optimizer_ids: list[int]
    hyperparameters: Hyperparameters
    requires_grad_flags: dict[str, bool]
    object_ids: dict[StatePath, int]
    # These are known only if the training began with a load.
    training_flags: dict[str, bool]
    tensor_digests: dict[str, str]


class TrainingState:
    def __init__(
        self, model: torch.nn.Module, optimizers: list[Any], extras: dict[str, Any] | None, manager: CheckpointManager
    ) -> None:
        self.model, self.optimizers, self.manager = model, optimizers, manager
        self.has_extras, self.extras = extras is not None, {} if extras is None else extras
        self._scheduler_finder = SchedulerFinder(optimizers)
        self._keys_at_load: set[str] | None = None
        self._keys_of_epoch: set[str] = set()
        shared = _baselines.get(model, {}).get(manager.repository.directories[0])
        is_same_training = shared and shared.optimizer_ids == list(map(id, optimizers))
        self.baseline: Baseline = shared if is_same_training else self._take_baseline(None)

    def _take_baseline(self, schedulers: dict[str, Any] | None) -> Baseline:
        """`schedulers` is None before any load."""
        contents = self.list_contents()
        baseline = Baseline(
            list(map(id, self.optimizers)),
            Hyperparameters(self.optimizers, schedulers or {}),
            contents.get_requires_grad_flags(),
            get_object_ids(self.extras),
            {} if schedulers is None else contents.get_training_flags(),
            {} if schedulers is None else contents.hash_rebuilt_tensors(),
        )
        baselines = _baselines.setdefault(self.model, {})
        if self.optimizers or self.manager.repository.directories[0] not in baselines:
            baselines[self.manager.repository.directories[0]] = baseline
        return baseline

    def begin_load(self) -> None:
        """Record what exists at the first load, because a restarted program has nothing else at that point."""
        if self._keys_at_load is None:
            schedulers = self.find_schedulers()
            self._keys_at_load = self._list_stateful_keys(schedulers)
            if not self.manager.has_saved:  # Otherwise this load rolls back a training that is under way.
                self.baseline = self._take_baseline(schedulers)

    def begin_steps(self) -> None:
        """What the code at an epoch's start has created is restored too, because that code runs again."""
        self._keys_of_epoch = self._list_stateful_keys(self.find_schedulers())

    def end_epoch(self) -> None:
        self._keys_of_epoch = set()
        self._reject_late_objects()

    def _reject_late_objects(self) -> None:
        def list_late_keys() -> set[str]:
            keys = self._list_stateful_keys(self.find_schedulers())
            return set() if self._keys_at_load is None else keys - self._keys_at_load - self._keys_of_epoch

        if not list_late_keys():
            return
        gc.collect()  # A deleted scheduler may be part of a reference cycle.
        if late_keys := list_late_keys():
            raise ValueError(
                f"{format_names(late_keys)} did not exist when the training began, so a restart could not restore it. "
                "Create it before `load`, `steps` or `epochs`. One that lasts a single epoch may be created before "
                "that epoch's `steps`, and deleted after it."
            )

    def _reject_shuffle_buffers(self) -> None:
        for name, value in self.extras.items():
            if isinstance(value, Iterable) and inspection.has_shuffle_buffer(value):
                raise ValueError(
                    f"The state of {get_extra_key(name)} omits its shuffle buffer, so a resume would lose samples. "
                    "Iterate over it with `Checkpoints.steps`, which replays it."
                )

    def _list_stateful_keys(self, schedulers: Collection[str]) -> set[str]:
        return {
            *schedulers,
            *(get_extra_key(name) for name, value in self.extras.items() if generators.get_state_accessors(value)),
        }

    def find_schedulers(self) -> dict[str, Any]:
        extra_keys = {id(value): get_extra_key(name) for name, value in self.extras.items()}
        # One in `extras` may refer to a wrapper of the optimizer, where the finder does not look.
        in_extras = filter(self._scheduler_finder.is_scheduler, self.extras.values())
        return name_schedulers([*self._scheduler_finder.find_schedulers(), *in_extras], self.optimizers, extra_keys)

    def list_all_optimizers(self) -> dict[str, Any]:
        """Return them by entry key, including those in `extras`."""
        in_extras = {
            get_extra_key(name): value
            for name, value in self.extras.items()
            if isinstance(value, torch.optim.Optimizer)
        }
        return {f"optimizer{index}": optimizer for index, optimizer in enumerate(self.optimizers)} | in_extras

    def list_contents(self) -> ModuleContents:
        roots = {"model": self.model} | {
            get_extra_key(name): value for name, value in self.extras.items() if isinstance(value, torch.nn.Module)
        }
        for root in roots.values():
            for module in root.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()  # After a forward pass, it may hold gathered parameters.
        return ModuleContents(roots)

    def collect_live_state(self, contents: ModuleContents) -> live_state.LiveState:
        optimizers = [
            OptimizerEntry(optimizer, key, self.model) for key, optimizer in self.list_all_optimizers().items()
        ]
        return live_state.collect_live_state(contents, optimizers)

    def list_optimizer_entries(self) -> list[StateEntry]:
        return [OptimizerEntry(item, f"optimizer{index}", self.model) for index, item in enumerate(self.optimizers)]

    def list_scheduler_entries(self) -> list[StateEntry]:
        extra_keys = set(map(get_extra_key, self.extras))
        return [
            SchedulerEntry(key, scheduler) for key, scheduler in self.find_schedulers().items() if key not in extra_keys
        ]

    def take_snapshot(self, loop_entries: Sequence[StateEntry]) -> Snapshot:
        """The snapshot refers to the live tensors. This is not a collective."""
        self._reject_late_objects()
        if not loop_entries:
            self._reject_shuffle_buffers()
        baseline, snapshot, contents = self.baseline, Snapshot(), self.list_contents()
        setup = {
            "hyperparameters": baseline.hyperparameters.description,
            "kept": list_kept_paths(self.extras, baseline.object_ids),
        }
        with generators.preserve_global_state():  # The timing of saves must not affect the result.
            for entry in [
                RandomStateEntry(),
                *loop_entries,
                ValueEntry(SETUP_KEY, setup),
                self.create_model_entry(contents),
                *self.list_optimizer_entries(),
                *(ExtraEntry(self.extras, name, self.model) for name in self.extras),
                *self.list_scheduler_entries(),
                RequiresGradEntry(contents, baseline.requires_grad_flags),
                TrainingModeEntry(contents, baseline.training_flags),
                TransientBuffersEntry(contents, baseline.tensor_digests),
                BufferSyncEntry(self.model),
                CommunicationHookEntry(self.model),
                GradientScalerEntry(self.list_all_optimizers().values()),
            ]:
                snapshot.add(entry)
        snapshot.add(OmittedWeightsEntry(contents, self._list_omitted_weights(contents, snapshot)))
        live_state.add_live_state(snapshot, self.collect_live_state(contents))
        snapshot.forget_memory()
        return snapshot

    def create_model_entry(self, contents: ModuleContents) -> StateEntry:
        return ModelEntry(self.model)

    def _list_omitted_weights(self, contents: ModuleContents, snapshot: Snapshot) -> list[Any]:
        weights = contents.parameters | contents.persistent_buffers
        return self._select_needed(
            contents, {name: tensor for name, tensor in weights.items() if not snapshot.find_record(tensor)}
        )

    def _select_needed(self, contents: ModuleContents, weights: dict[Any, Any]) -> list[Any]:
        """Return the names of those that a restarted program does not rebuild."""

        def is_rebuilt(name: Any, tensor: Any) -> bool:
            if name not in contents.parameters or tensor.requires_grad:
                return False
            digest = hash_value(tensor, is_sampled=True)
            is_initially_frozen = not self.baseline.requires_grad_flags.get(format_name(name), True)
            return is_initially_frozen and self.baseline.tensor_digests.get(format_name(name), digest) == digest

        return [
            name for name, tensor in weights.items() if is_stored_as_blocks(tensor) and not is_rebuilt(name, tensor)
        ]

    def save(
        self,
        step: int,
        loop_entries: Sequence[StateEntry],
        wait: bool,
        snapshot: Snapshot | None = None,
        score: float | None = None,
    ) -> None:
        """All ranks call this. Save the live state, or a `snapshot` that was taken earlier."""
        manager = self.manager
        with get_recorder().record_duration(Phase.SAVING):
            manager.begin_save(wait)
            snapshot = snapshot.copy() if snapshot else self.take_snapshot(loop_entries)
            fields = self.complete_snapshot(snapshot)
            manager.save(step, Contents(snapshot, lambda _: ([], fields)), wait, score)

    def complete_snapshot(self, snapshot: Snapshot) -> Manifest:
        """All ranks call this. It returns fields for the manifest."""
        snapshot.add(BucketOrderEntry(self.model))  # This may be a collective, unlike `take_snapshot`.
        plain_names = [
            name
            for name, value in self.extras.items()
            if not generators.get_state_accessors(value) and get_extra_key(name) in snapshot.indexes
        ]
        return {"plain": plain_names}

    def record_trace(self, step: int, digests: dict[str, str]) -> None:
        if self.manager.trace:
            self.manager.trace.record_step(
                step, digests | live_state.hash_live_state(self.collect_live_state(self.list_contents()))
            )
