"""`Restoration`: checks that a checkpoint is this training's, restores it, and verifies the result."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..loaders import generators
from ..loaders.description import Difference
from ..report.metrics import Phase
from ..report.recorder import get_recorder
from ..repository.discovery import BEST, StepSelector
from ..repository.layout import CheckpointRepository, MismatchError
from ..repository.manifest import Manifest
from . import identity, live_state
from .accumulation import GradientsEntry
from .ddp import BucketOrderEntry, BufferSyncEntry, CommunicationHookEntry
from .extras import ExtraEntry, get_extra_key
from .format_1 import Format1Reader
from .modules import OmittedWeightsEntry, RequiresGradEntry, TrainingModeEntry, TransientBuffersEntry
from .optimizers import GradientScalerEntry, OptimizerEntry
from .output_history import LoadPurpose
from .reader import CheckpointReader
from .state_entries import RandomStateEntry, StateEntry, ValueEntry
from .training_state import SETUP_KEY, TrainingState

SHARED_POSITION_KEY, RANK_POSITION_KEY = "position", "this rank's position"


@dataclass(frozen=True)
class LoadOptions:
    restores_random_state: bool
    has_loop: bool = False
    is_read_only: bool = False
    is_required: bool = False
    is_preloaded: bool = False  # If True, a framework loads the tensors, and `complete` reads only those that differ.
    step: StepSelector = None
    # Returns how the loop's data differs, so that one error can name all differences.
    list_data_differences: Callable[["Restoration"], list[Difference]] = lambda _: []


def load_checkpoint(state: TrainingState, options: LoadOptions) -> "Restoration | None":
    """All ranks call this. No state is changed until each has read and validated all of its own."""
    restorations: list[Restoration] = []
    manager = state.manager

    def read(repository: CheckpointRepository, path: str, manifest: Manifest) -> None:
        restorations.clear()
        restorations.append(Restoration(state, options, repository, path, manifest))

    def get_purpose(manifest: Manifest) -> LoadPurpose:
        if options.has_loop:
            return LoadPurpose.LOOP
        if options.step == BEST or (options.is_required and not manager.is_from_this_execution(manifest)):
            return LoadPurpose.READING
        if state.optimizers:
            return LoadPurpose.TRAINING
        return LoadPurpose.READING if "optimizer0" in manifest.get("entries", ()) else LoadPurpose.UNKNOWN

    state.begin_load()
    return restorations[0] if manager.load(read, get_purpose, options.is_read_only, options.step) else None


class Restoration:
    def __init__(
        self,
        state: TrainingState,
        options: LoadOptions,
        repository: CheckpointRepository,
        path: str,
        manifest: Manifest,
    ) -> None:
        if not manifest.keys() & {"optimizers", "indexes", "entries"}:
            raise MismatchError(
                "was saved by `resumable` or `FolderCheckpoints`. Load it with that, or use a new `name`."
            )
        manager = state.manager
        self._state, self._options, self._path, self._manifest = state, options, path, manifest
        self._reader = reader = (
            Format1Reader(path, manifest, repository)
            if manifest["format"] == 1
            else CheckpointReader(path, manifest, repository, manager.group.rank, manager.group.size)
        )
        self.step: int = manifest["step"]
        self.is_same_world_size, self.is_same_execution = (
            reader.is_same_world_size,
            manager.is_from_this_execution(manifest),
        )
        self.world_size_ratio = manager.group.size / (reader.world_size or manager.group.size)
        self._is_training = bool(state.optimizers) or options.has_loop
        self._verifier = live_state.StateVerifier(reader.indexes.get(live_state.INDEX_KEY, {}), self._is_training)
        self._setup = self._read_value(SETUP_KEY, takes_rank_zero_state=True)
        self.shared_position = self._read_value(SHARED_POSITION_KEY) if options.has_loop else {}
        self.rank_position = self._read_value(RANK_POSITION_KEY, takes_rank_zero_state=True) if options.has_loop else {}
        stored = self._setup.get("hyperparameters")
        differences = state.baseline.hyperparameters.list_differences(stored, self.world_size_ratio) if stored else []
        self.reject_differences(differences + self._list_missing_schedulers() + options.list_data_differences(self))
        self._has_restored = False
        self._pending = [] if options.is_preloaded else self._read_entries(self._list_entries())
        if options.is_preloaded:
            for entry in [state.create_model_entry(state.list_contents()), *state.list_optimizer_entries()]:
                self._reject_missing([entry])
                entry.validate(reader.read_lazily(entry))

    def _read_value(self, key: str, takes_rank_zero_state: bool = False) -> dict[str, Any]:
        return self._reader.read(ValueEntry(key, None, takes_rank_zero_state)) if key in self._reader.keys else {}

    def _list_missing_schedulers(self) -> list[Difference]:
        """Before format 3, a scheduler was saved only from `extras`. One that was not there has always started anew."""
        state, stored_keys = self._state, self._reader.keys
        unloaded_keys = {key for key in stored_keys if key.startswith("extras[")} - set(
            map(get_extra_key, state.extras)
        )
        is_comparable = not self._options.is_read_only and (self._setup or unloaded_keys)
        entries = state.list_scheduler_entries() if is_comparable else []
        advice = "if it was in `extras`, keep it there"
        return [
            Difference("scheduler", f"it has no {entry.key} ({advice})")
            for entry in entries
            if entry.key not in stored_keys
        ]

    def reject_differences(self, differences: Sequence[Difference]) -> None:
        self._state.manager.reject_differences(self._path, self._manifest, differences, self.is_same_world_size)

    def _reject_missing(self, entries: Sequence[StateEntry]) -> None:
        if missing_labels := [entry.label for entry in entries if entry.key not in self._reader.keys]:
            raise MismatchError(f"holds no {', '.join(missing_labels)}. Pass what was saved, or a new `name`.")

    def _list_entries(self) -> list[StateEntry]:
        """Return the entries to load, in the order in which they must be restored."""
        state, reader, contents = self._state, self._reader, self._state.list_contents()
        extra_names = dict.fromkeys([*state.extras, *self._manifest.get("plain", ())]) if state.has_extras else ()
        kept_paths = self._setup.get("kept", ())
        required: list[StateEntry] = [
            state.create_model_entry(contents),
            *state.list_optimizer_entries(),
            *(
                ExtraEntry(state.extras, name, state.model, [path[1:] for path in kept_paths if path[0] == name])
                for name in extra_names
            ),
        ]
        self._reject_missing(required)
        optional: list[StateEntry] = [OmittedWeightsEntry(contents)]
        if self._is_training:
            optional += [
                *state.list_scheduler_entries(),
                RequiresGradEntry(contents, {}),
                TrainingModeEntry(contents, {}),
                TransientBuffersEntry(contents, {}, self.is_same_execution and self.is_same_world_size),
                BucketOrderEntry(state.model),
                BufferSyncEntry(state.model),
                CommunicationHookEntry(state.model),
                GradientScalerEntry(state.list_all_optimizers().values()),
                GradientsEntry(state.list_all_optimizers().values(), state.model),
            ]
        if self._options.restores_random_state:
            group = state.manager.group
            optional.append(RandomStateEntry(None if self.is_same_world_size else (self.step, group.rank, group.size)))
        return required + [
            entry
            for entry in optional
            if entry.key in reader.keys and (self.is_same_world_size or not entry.needs_same_world_size)
        ]

    def _read_entries(self, entries: Sequence[StateEntry]) -> list[tuple[StateEntry, Any]]:
        pending = []
        for entry in entries:
            entry.validate(stored := self._reader.read(entry))
            pending.append((entry, stored))
        return pending

    def restore(self) -> None:
        """All ranks call this, unless they call `restore_for_epoch_start`."""
        with get_recorder().record_duration(Phase.LOADING):
            self._restore_pending()
            self._state.manager.group.run_on_all_ranks(lambda: self._verify(self._list_differences()))
            self._apply_changes()

    def restore_for_epoch_start(self, random_state: Any, group_counts: Sequence[int]) -> None:
        """Restore the state for the code at the start of the checkpoint's epoch, which runs a second time.

        That code must draw the same numbers as before, and may add parameter groups. `complete` undoes all else.
        """
        counts = {f"optimizer{index}": count for index, count in enumerate(group_counts)}
        for entry, _ in self._pending:
            if isinstance(entry, OptimizerEntry):
                entry.max_group_count = counts.get(entry.key)
        with get_recorder().record_duration(Phase.LOADING):
            self._restore_pending()
        if self._options.restores_random_state:
            generators.set_global_state(random_state)

    def complete(self) -> None:
        """Load again what may have changed since `restore_for_epoch_start`. This is not a collective."""
        with get_recorder().record_duration(Phase.LOADING):
            differences = self._list_differences()
            large_keys = self._reader.indexes.get(live_state.INDEX_KEY, {}).keys()
            # The small entries restore flags and non-persistent buffers.
            changed_keys = {
                key
                for key, items in differences.items()
                if any(item.name not in live_state.FLAG_NAMES for item in items)
            }
            skipped_keys = {
                *([BucketOrderEntry.key] if self._has_restored else []),
                *(large_keys - changed_keys),
                *([] if changed_keys else [OmittedWeightsEntry.key]),
            }
            try:
                self._pending = self._read_entries(
                    [entry for entry in self._list_entries() if entry.key not in skipped_keys]
                )
            except MismatchError as error:
                raise ValueError(f"The checkpoint {self._path} {error}") from None
            self._restore_pending()
            self._verify(self._list_differences(differences))
            self._apply_changes()

    def _restore_pending(self) -> None:
        pending, self._pending, self._has_restored = self._pending, [], True
        loaded_tensors = {entry.key: entry.name_tensors(stored) for entry, stored in pending}
        for entry, stored in pending:
            entry.restore(stored)
        state = self._state.collect_live_state(self._state.list_contents())
        for key, tensors in loaded_tensors.items():
            self._verifier.adopt_resharded(state, key, tensors)

    def _list_differences(self, keys: Collection[str] | None = None) -> dict[str, list[Difference]]:
        contents = self._state.list_contents()
        state = self._state.collect_live_state(contents)
        # They are not loaded for inference, and a constant may depend on the rank.
        ignored = () if self._is_training and self.is_same_world_size else contents.transient_buffers
        return self._verifier.list_differences(
            {key: state[key] for key in state if keys is None or key in keys}, ignored
        )

    def _verify(self, differences_by_key: dict[str, list[Difference]]) -> None:
        accepted = self._state.manager.accepted_changes
        if differences := [
            item for items in differences_by_key.values() for item in items if item.name not in accepted
        ]:
            names = sorted({difference.name for difference in differences})[:10]
            raise ValueError(
                f"After loading {self._path}, the state is not what it was at the save: "
                f"{identity.format_differences(differences)}. Set it up as that training did, and check any "
                f"`state_dict` or `load_state_dict` of your own. If this is intended, pass accept_changes={names}."
            )

    def _apply_changes(self) -> None:
        if stored := self._setup.get("hyperparameters"):
            state = self._state
            follows_new_schedule = self.is_same_world_size and not self.is_same_execution
            state.baseline.hyperparameters.apply_changes(
                stored, state.optimizers, state.find_schedulers(), follows_new_schedule
            )
