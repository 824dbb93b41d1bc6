"""Finds the LR schedulers that drive a training's optimizers, and saves those that the user has not named."""

import gc
import sys
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ..loaders.inspection import has_state_dict
from .optimizers import unwrap_optimizer
from .state_entries import StateEntry
from .subclasses import iterate_subclasses


class SchedulerFinder:
    """An optimizer has no reference to its schedulers, and some leave no trace in it, so the collector is asked."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._references: list[weakref.ref[Any]] = []
        self._class_reference_counts: list[int] | None = None

    def find_schedulers(self) -> list[Any]:
        """A search takes milliseconds, so it is repeated only if a scheduler has been created or deleted since."""
        schedulers = [reference() for reference in self._references]
        # Each instance holds a reference to its class.
        counts = list(map(sys.getrefcount, iterate_subclasses(LRScheduler)))
        if self._optimizers and (counts != self._class_reference_counts or None in schedulers):
            schedulers = self._search()
            self._references, self._class_reference_counts = list(map(weakref.ref, schedulers)), counts
        return schedulers

    def _search(self) -> list[Any]:
        holders = gc.get_referrers(*self._optimizers, *map(unwrap_optimizer, self._optimizers))
        # An instance may refer to the optimizer through its `__dict__`.
        if dicts := [holder for holder in holders if type(holder) is dict and "optimizer" in holder]:
            holders += gc.get_referrers(*dicts)
        schedulers = {id(holder): holder for holder in holders if self.is_scheduler(holder)}
        # `SequentialLR` and `ChainedScheduler` save their parts.
        part_ids = {id(part) for scheduler in schedulers.values() for part in getattr(scheduler, "_schedulers", ())}
        return [scheduler for key, scheduler in schedulers.items() if key not in part_ids]

    def is_scheduler(self, value: Any) -> bool:
        """Other libraries, such as timm, have their own base class."""
        return (
            any(base.__name__.endswith("Scheduler") for base in type(value).__mro__)
            and has_state_dict(value)
            and get_optimizer_index(value, self._optimizers) is not None
        )


def get_optimizer_index(scheduler: Any, optimizers: Sequence[Any]) -> int | None:
    optimizer = unwrap_optimizer(getattr(scheduler, "optimizer", None))
    return next((index for index, candidate in enumerate(optimizers) if unwrap_optimizer(candidate) is optimizer), None)


def name_schedulers(
    schedulers: Collection[Any], optimizers: Sequence[Any], extra_keys: dict[int, str]
) -> dict[str, Any]:
    """Return the schedulers by entry key. `extra_keys` has the keys of the objects in `extras`, by ID."""
    schedulers_by_key: dict[str, Any] = {}
    for scheduler in schedulers:
        description = f"{type(scheduler).__name__} of optimizer{get_optimizer_index(scheduler, optimizers)}"
        if schedulers_by_key.setdefault(extra_keys.get(id(scheduler), description), scheduler) is not scheduler:
            raise ValueError(f"There is more than one {description}. Pass each in `extras`, under its own name.")
    return dict(sorted(schedulers_by_key.items()))


class SchedulerEntry(StateEntry):
    def __init__(self, key: str, scheduler: Any) -> None:
        self.key, self._scheduler = key, scheduler

    def get_state(self) -> Any:
        # A function is part of the program, and a scheduler keeps the attributes that a state lacks.
        return {name: value for name, value in self._scheduler.state_dict().items() if not callable(value)}

    def restore(self, state: Any) -> None:
        self._scheduler.load_state_dict(state)
