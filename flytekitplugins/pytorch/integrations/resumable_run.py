"""The framework-independent part of `resumable`: the data position, the random state and when to save."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import FolderCheckpoints, identity, live_state, tensors
from ..checkpoint.accumulation import AccumulationTracker, GradientsEntry
from ..checkpoint.ddp import BucketOrderEntry, CommunicationHookEntry
from ..checkpoint.hyperparameters import Hyperparameters
from ..checkpoint.modules import ModuleContents, RequiresGradEntry
from ..checkpoint.output_history import LoadPurpose
from ..checkpoint.reader import CheckpointReader, EntryIndex
from ..checkpoint.restoration import LoadOptions, Restoration
from ..checkpoint.save_scheduler import SaveScheduler
from ..checkpoint.snapshot import Snapshot
from ..checkpoint.state_entries import RandomStateEntry, StateEntry, format_names
from ..digests import hash_value
from ..loaders import generators
from ..loaders.cursor import DataCursor
from ..loaders.description import Difference
from ..repository.layout import CheckpointRepository, MismatchError
from ..repository.manifest import Manifest
from ..storage import link_or_copy
from .attributes import Owners
from .framework_state import FrameworkState, TrainerParts
from .hook_state import HookState, HookStateEntry

type ReadEntry = Callable[[CheckpointReader], EntryIndex]  # It returns the index of the entry that it has read.


@dataclass(frozen=True)
class ResumeOptions:
    save_interval: int | float | None
    name: str | None
    folder: Any
    same_samples: bool
    accepted_changes: frozenset[str]


class ResumableRun:
    """One call of `fit` or `train`. `write` saves the framework's checkpoint to a directory and returns metadata.

    The plugin's own writer saves the tensors if `set_up` was given a state, and otherwise the framework does.
    """

    def __init__(self, options: ResumeOptions, write: Callable[[Path], dict[str, Any]]) -> None:
        self._checkpoints = FolderCheckpoints(name=options.name, folder=options.folder)
        self._manager = self._checkpoints._manager
        self._manager.accepted_changes = options.accepted_changes
        self._manager.claim(identity.Access.START)
        self._manager.acquire_lease()
        self.options, self._write, self.group = options, write, self._manager.group
        self.owns_local_directory = self._checkpoints._owns_local_directory
        self.output_files = self._manager.output_files
        self.state: FrameworkState | None = None
        self.framework_entry: StateEntry | None = None  # `write` may set it, for the plugin's writer to save.
        self.manifest_notes: dict[str, Any] = {}  # What a restart must know before it loads.
        self.scheduler: SaveScheduler | None = None
        self._hyperparameters = Hyperparameters([], {})
        self.reset()

    def reset(self) -> None:
        """Start from step 0, as a framework does when it tries again with another batch size."""
        self._manager.wait()
        if self.scheduler:
            self.scheduler.close()
        self.loaded_directory: Path | None = None
        self._stored_state: dict[str, Any] = {}
        self.is_same_world_size = False
        self.metadata: dict[str, Any] = {}
        self.position: Any = None  # The cursor's state for the next save.
        self.scheduler = self.state = None
        self._stored_hook_state: dict[str, Any] | None = None
        self._open_restoration: Callable[[], Restoration] | None = None
        self.is_restored = False
        self._apply_changes: Callable[[], None] = lambda: None

    def read_latest_notes(self) -> dict[str, Any] | None:
        """Return the latest checkpoint's `manifest_notes`, or None unless the plugin's own writer has saved it."""
        return (self._manager.finder.read_latest_manifest() or {}).get("notes")

    def set_up(self, get_parts: Callable[[], TrainerParts], state_options: dict[str, bool] | None) -> None:
        """Call this before the optimizers are loaded. Without `state_options`, the framework saves the tensors."""
        self._get_parts = get_parts
        if state_options is not None:
            self.state = FrameworkState(get_parts, self._manager, **state_options)
        parts = get_parts()
        self._hyperparameters = hyperparameters = Hyperparameters(parts.optimizers, parts.name_schedulers())
        if stored := self._stored_state.get("hyperparameters"):
            self._reject_differences(hyperparameters.list_differences(stored, self._world_size_ratio))
            self._apply_changes = partial(
                hyperparameters.apply_changes, stored, parts.optimizers, parts.name_schedulers(), False
            )

    def track_hooks(self, list_owners: Callable[[], Owners]) -> None:
        """Call this after `load`, and before the hooks at the start of the training."""
        self.hooks = HookState(
            list_owners, lambda: self._get_parts().list_objects(), self.relocate, self._stored_hook_state
        )

    def load(self, read_framework_entry: ReadEntry | None = None) -> None:
        """Download the framework's files, and after `set_up` load the tensors. `restore` must follow.

        Before `set_up`, the framework itself must load the tensors that `read_framework_entry` reads.
        """
        restorations: list[Restoration] = []

        def read_entries(repository: CheckpointRepository, path: str, manifest: Manifest) -> None:
            restorations.clear()
            self._stored_hook_state = self._open_restoration = None
            if "entries" not in manifest:
                return
            reader = CheckpointReader(path, manifest, repository, self.group.rank, self.group.size)
            self._stored_hook_state = reader.read(HookStateEntry())
            if self.state:
                restorations.append(Restoration(self.state, LoadOptions(False), repository, path, manifest))
                self._open_restoration = lambda: restorations[0]
            elif read_framework_entry:
                reader.verify_blocks(read_framework_entry(CheckpointReader(path, manifest, repository, 0, None)))
                self._open_restoration = partial(self._open_preloaded, repository, path, manifest)

        self.loaded_directory = self._checkpoints._download(LoadPurpose.LOOP, read_entries)
        if not self.loaded_directory:
            return
        for restoration in restorations:
            restoration.restore_for_epoch_start(None, [0])  # The hooks that have added parameter groups run again.
        self._stored_state = self._read_rank_state(0)
        self.is_same_world_size = self._stored_state["ranks"] == self.group.size
        if self.is_same_world_size:
            self._stored_state = self._read_rank_state(self.group.rank)
        self.metadata = self._stored_state["notes"]
        self._stored_hook_state = self._stored_state.get("hook state", self._stored_hook_state)

    @property
    def has_loaded_entries(self) -> bool:
        """Whether the plugin's own writer has saved the loaded checkpoint's tensors."""
        return "entries" in (self._manager.loaded_manifest or {})

    def _open_preloaded(self, repository: CheckpointRepository, path: str, manifest: Manifest) -> Restoration:
        assert self.state is not None
        try:
            return Restoration(self.state, LoadOptions(False, is_preloaded=True), repository, path, manifest)
        except MismatchError as error:
            raise ValueError(f"The checkpoint {path} {error}") from None

    def restore(
        self,
        epochs: Sequence[int],
        call_hooks: Callable[[int, dict[str, Any]], None],
        load_optimizers: Callable[[], None] = lambda: None,
    ) -> None:
        """Run the hooks at the start of `epochs` again, and then give all state its stored values."""
        self.is_restored = True
        if not self.loaded_directory:
            return
        if epochs:
            self.output_files.restore()
            groups = [group for optimizer in self._get_parts().optimizers for group in optimizer.param_groups]
            loaded_groups = [] if self.has_loaded_entries else list(map(dict, groups))
            for epoch in epochs:
                self.hooks.replay(epoch, call_hooks)
            for group, loaded_group in zip(groups, loaded_groups, strict=False):
                group.update(loaded_group)
        if problems := self.hooks.restore():
            self.reject_lost_state(", and ".join(problems), "attributes")
        contents = ModuleContents({"model": self._get_parts().wrapped_model})
        RequiresGradEntry(contents, {}).restore(self._stored_state["requires_grad"])
        if self.state:
            self.state.update_optimizers()
        restoration = self._open_restoration() if self._open_restoration else None
        load_optimizers()
        if restoration:
            restoration.complete()
        self._open_restoration = None
        self._apply_changes()

    def _read_rank_state(self, rank: int) -> dict[str, Any]:
        return tensors.deserialize(Path(self.loaded_directory or "", f"flyte-rank-{rank}.pt").read_bytes())

    @property
    def _world_size_ratio(self) -> float:
        return self.group.size / self._stored_state["ranks"]

    def _reject_differences(self, differences: list[Difference]) -> None:
        path, manifest = str(self._manager.loaded_path), self._manager.loaded_manifest or {}
        self._manager.reject_differences(path, manifest, differences, self.is_same_world_size)

    def restore_cursor(self, cursor: DataCursor) -> DataCursor:
        if self._stored_state and self.scheduler is None:
            shared_state, rank_state = self._stored_state["position"]
            self._reject_differences(cursor.list_differences(rank_state, self._world_size_ratio))
            cursor.resume(shared_state, rank_state, self.is_same_world_size)
        return cursor

    def begin(
        self, wrapped_model: torch.nn.Module, model: torch.nn.Module, step: int, optimizers: Sequence[Any] = ()
    ) -> None:
        """Call this after `restore`, just before the first batch is fetched.

        `optimizers` are those that the user's own code steps.
        """
        self._wrapped_model, self._model, self._optimizers = wrapped_model, model, optimizers
        self.scheduler = SaveScheduler(self._manager, self.options.save_interval, step, self._save)
        self.accumulation = self.scheduler.enter_context(AccumulationTracker(optimizers, model))
        self.output_files.restore()
        stored = self._stored_state
        if self.is_same_world_size:
            digests = self._hash_parameters() if "parameters" in stored else {}
            if names := [name for name, digest in stored.get("parameters", {}).items() if digests.get(name) != digest]:
                self.reject_lost_state(f"it has not restored {format_names(names)}", "model")
            BucketOrderEntry(wrapped_model).restore(stored.get("buckets", []))
            CommunicationHookEntry(wrapped_model).restore(stored.get("hooks", []))
            GradientsEntry(optimizers, model).restore(stored.get("gradients", {}))
        if stored:
            seed_inputs = None if self.is_same_world_size else (step, self.group.rank, self.group.size)
            RandomStateEntry(seed_inputs).restore(stored["random"])

    def _hash_parameters(self) -> dict[str, str]:
        parameters = ModuleContents({"model": self._model}).parameters
        return {name: hash_value(parameter, is_sampled=True) for (_, name), parameter in parameters.items()}

    def reject_lost_state(self, problem: str, change_name: str) -> None:
        if change_name not in self.options.accepted_changes:
            raise ValueError(
                f"The framework has loaded {self._manager.loaded_path}, but {problem}. A callback or a hook may have "
                f"changed that during the training. To continue anyway, pass accept_changes={[change_name]}."
            )

    def should_save(self, step: int) -> bool:
        assert self.scheduler is not None
        if self._manager.trace:
            parameters = ModuleContents({"model": self._model}).parameters
            weights = {"model": {name: tensor for (_, name), tensor in parameters.items()}}
            self._manager.trace.record_step(step, live_state.hash_live_state(weights))
        return self.scheduler.should_save(step)

    def finish(self, step: int) -> None:
        """Save after the last step. If there was none, undo what the framework has written again."""
        if self.scheduler:
            # An epoch's end changes the state and the files, even if no step has followed the latest save.
            self.scheduler.finish(step, is_changed=None if self.metadata.get("ended") else True)
        if not self._manager.has_saved:
            self.output_files.restore()

    def relocate(self, path: str) -> str:
        """Return where a path of the saved run is now, if it was in that run's output directory."""
        stored_directory = self._stored_state.get("output")
        if stored_directory and self.output_files.paths and Path(path).is_relative_to(stored_directory):
            return str(self.output_files.paths.output.resolve() / Path(path).relative_to(stored_directory))
        return path

    def carry_along(self, source: str, destination: Path) -> None:
        """Add a file or directory to the checkpoint, unless it is among the output files."""
        paths = self.output_files.paths
        if self.owns_local_directory and not (paths and Path(source).resolve().is_relative_to(paths.output.resolve())):
            copy_if_missing(source, destination)

    def _save(self, step: int, wait: bool) -> None:
        def take_snapshot() -> tuple[Snapshot | None, Manifest]:
            if not (state := self.state):
                return None, {}
            state.update_optimizers()
            snapshot = state.take_snapshot(
                [HookStateEntry(self.hooks), gradients, *filter(None, [self.framework_entry])]
            )
            self.framework_entry, state.framework_tensors = None, ()
            return snapshot, state.complete_snapshot(snapshot) | {"notes": dict(self.manifest_notes)}

        random_state = RandomStateEntry().get_state()
        gradients = GradientsEntry(self._optimizers, self._model, self.accumulation.list_pending_parameters())
        # The timing of saves must not affect the result.
        with (
            generators.preserve_global_state(),
            self._checkpoints._save_directory(step, wait, take_snapshot) as directory,
        ):
            rank_state = {
                "ranks": self.group.size,
                "notes": self._write(directory),
                "position": self.position,
                "output": self.output_files.paths and str(self.output_files.paths.output.resolve()),
                "random": random_state,
                "requires_grad": ModuleContents({"model": self._model}).get_requires_grad_flags(),
            }
            if not self.state:
                rank_state |= {
                    "hyperparameters": self._hyperparameters.description,
                    "parameters": self._hash_parameters(),
                    "buckets": BucketOrderEntry(self._wrapped_model).get_state(),
                    "hooks": CommunicationHookEntry(self._wrapped_model).get_state(),
                    "gradients": gradients.get_state(),
                    "hook state": self.hooks.get_state(),
                }
            # Fail now, and not at a resume, if it cannot be loaded.
            tensors.deserialize(data := tensors.serialize(rank_state))
            (directory / f"flyte-rank-{self.group.rank}.pt").write_bytes(data)

    @contextmanager
    def close_on_exit(self) -> Iterator[None]:
        try:
            yield
            if not self._manager.has_saved:
                self._manager.reject_reused_name()
                self._manager.reject_foreign_result()
                if self.loaded_directory and self.owns_local_directory:
                    shutil.rmtree(self.loaded_directory, ignore_errors=True)
        finally:
            self._manager.close(is_clean_exit=sys.exception() is None)  # A save is still pending only after an error.
            if self.scheduler is not None:
                self.scheduler.close()
            self.state = None


def copy_if_missing(source: str | Path, destination: str | Path) -> None:
    """Copy a file or a directory if `source` exists and `destination` does not."""
    if os.path.isdir(source) and not os.path.exists(destination):
        shutil.copytree(source, destination, copy_function=link_or_copy)
    elif os.path.isfile(source) and not os.path.exists(destination):
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        link_or_copy(str(source), str(destination))
