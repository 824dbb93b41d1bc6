"""`HookState`: what a framework's callbacks and hooks have done to a training, apart from changing its weights.

Changed attributes are stored. Objects cannot be, so the hooks at an epoch's start run again: those of the resumed
epoch, and those of each earlier one that has created an object that is still in use, such as a scheduler.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..checkpoint.state_entries import StateEntry
from ..loaders import generators
from .attributes import AttributeTracker, Observation, Owners

TRAINING_START = -1  # In place of an epoch's index.
_CURRENT_EPOCH = ""  # In place of an object's path.


class HookState:
    def __init__(
        self,
        list_owners: Callable[[], Owners],
        list_objects: Callable[[], Mapping[str, Any]],
        convert_text: Callable[[str], str],
        stored: dict[str, Any] | None,
    ) -> None:
        """`list_objects` returns the framework's objects that a hook may replace, such as its optimizers."""
        self.attributes = AttributeTracker(list_owners, convert_text)
        self._list_objects, self.stored = list_objects, stored
        self._epochs_by_path: dict[str, int] = dict(stored["epochs"]) if stored else {}
        self._starts: dict[int, dict[str, Any]] = dict(stored["starts"]) if stored else {}
        self._epoch_end: Observation | None = None
        self.attributes.replayed_paths.update(self._epochs_by_path)

    def get_state(self) -> dict[str, Any]:
        return {"attributes": self.attributes.capture(), "epochs": self._epochs_by_path, "starts": self._starts}

    def record_epoch_end(self) -> None:
        """Call this before the hooks at an epoch's end."""
        self._epoch_end = self.attributes.observe()

    @contextmanager
    def record_start(self, epoch: int, context: dict[str, Any]) -> Iterator[None]:
        """Call the hooks in this block. `context` has the values of the framework's that they may read."""
        before, objects = self.attributes.observe(), self._list_objects()
        self.attributes.mark_changes(self._epoch_end or before, before, is_dataset=True)
        random_state = generators.get_global_state()
        start = {"random": random_state, "attributes": self.attributes.capture(before), "context": context}
        yield
        if epoch == TRAINING_START:
            self.attributes.accept_setup(before)
        after, self._epoch_end = self.attributes.observe(), None
        paths = after.list_replaced_objects(before)
        paths |= {path for path, value in self._list_objects().items() if objects.get(path) is not value}
        if epoch != TRAINING_START:
            self.attributes.mark_changes(before, after, is_dataset=False)
            self.attributes.mark_changes(before, after, is_dataset=True)
            paths.add(_CURRENT_EPOCH)
        self.attributes.replayed_paths |= paths
        self._epochs_by_path = {
            path: max(epoch, self._epochs_by_path.get(path, epoch)) if path in paths else self._epochs_by_path[path]
            for path in sorted(paths | self._epochs_by_path.keys())
        }
        starts = self._starts | {epoch: start}
        self._starts = {epoch: starts[epoch] for epoch in sorted(set(self._epochs_by_path.values()))}

    def count_started_epochs(self) -> int:
        return self._epochs_by_path.get(_CURRENT_EPOCH, -1) + 1

    def list_replayed_epochs(self, is_in_epoch: bool) -> list[int]:
        epochs = self.stored["epochs"] if self.stored else {}
        return sorted({epoch for path, epoch in epochs.items() if is_in_epoch or path != _CURRENT_EPOCH})

    def replay(self, epoch: int, call_hooks: Callable[[int, dict[str, Any]], None]) -> None:
        assert self.stored is not None
        start = self.stored["starts"][epoch]
        self.attributes.restore(start["attributes"], self.stored["attributes"])
        with generators.preserve_global_state():
            generators.set_global_state(start["random"])
            call_hooks(epoch, start["context"])

    def restore(self) -> list[str]:
        """Call this after the replays. Return descriptions of what could not be restored."""
        return self.attributes.restore(self.stored["attributes"]) if self.stored else []


class HookStateEntry(StateEntry):
    key = "hooks' state"
    takes_rank_zero_state = True

    def __init__(self, hook_state: HookState | None = None) -> None:
        self._hook_state = hook_state

    def get_state(self) -> Any:
        return self._hook_state and self._hook_state.get_state()
