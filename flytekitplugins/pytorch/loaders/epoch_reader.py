"""`EpochReader`: the part of resuming that loaders with indexes and streams have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from . import generators, inspection
from .owned_state import OwnedState

type ReaderState = dict[str, Any]  # One rank's. Any key may be missing, and all are at a different world size.


class EpochReader(ABC):
    """An epoch is resumed by replaying it from the state at its start. A digest proves that the replay is the same."""

    def __init__(self, loader: Any, order_owners: list[Any], accepts_other_order: bool) -> None:
        self._loader, self._accepts_other_order = loader, accepts_other_order
        self._owned = OwnedState(loader, order_owners)
        self._start_state: ReaderState = {}  # Of the latest pass over the loader.
        self._pass_count = 0

    @abstractmethod
    def read_epoch(self, epoch: int, previous_state: ReaderState) -> Iterator[Any]:
        """Start `epoch`. After a restart between two epochs, `previous_state` is the checkpoint's."""

    @abstractmethod
    def resume_epoch(self, epoch: int, skip_count: int, stored: ReaderState) -> Iterator[Any]:
        """Return the batches after the first `skip_count`, with all state as it was when `stored` was taken."""

    def get_state(self, consumed_count: int | None) -> ReaderState:
        """`consumed_count` is None between two epochs."""
        return self._start_state | {"passes": self._pass_count, "owned now": self._capture_owned(consumed_count)}

    def _capture_owned(self, consumed_count: int | None = None) -> dict[str, Any]:
        return {"generators": self._owned.capture_generators(), "attributes": self._owned.capture_attributes()}

    def restore_owned(self, owned: dict[str, Any] | None) -> None:
        if owned:
            self._owned.restore_attributes(owned["attributes"])
            self._owned.restore_generators(owned["generators"])

    def _record_start(self, epoch: int) -> None:
        self._owned.find_generators()
        self._start_state = {"epoch": epoch, "random": generators.get_global_state(), "owned": self._capture_owned()}

    def _return_to_start(self, stored: ReaderState) -> None:
        if "random" in stored:
            generators.set_global_state(stored["random"])
        self.restore_owned(stored.get("owned"))
        # Format 2 has only the torch generators that are an attribute `generator`.
        candidates = (getattr(part, "generator", None) for part in inspection.list_parts(self._loader))
        torch_generators = (candidate for candidate in candidates if hasattr(candidate, "get_state"))
        for generator, state in zip(torch_generators, stored.get("generators", ()), strict=False):
            generator.set_state(state)  # type: ignore[union-attr]

    def _return_to_save(self, stored: ReaderState) -> None:
        if "now" in stored:
            generators.set_global_state(stored["now"])
        self.restore_owned(stored.get("owned now"))

    def _make_order_error(self, epoch: int, count: int, remedy: str) -> ValueError:
        return ValueError(
            f"The first {count} batches of epoch {epoch} differ from those before the checkpoint, so resuming would "
            f"skip some samples and repeat others. {remedy} If the order does not matter, pass "
            'accept_changes=["data_order"].'
        )
