"""The optimizers' initial hyperparameters: they identify a training, and an accepted change replaces stored ones."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..digests import SCALAR_TYPES, hash_value
from ..loaders.description import Difference
from ..log import log
from .optimizers import unwrap_optimizer
from .schedulers import SchedulerEntry, get_optimizer_index

# They select an implementation or describe the parameters.
_IGNORED_KEYS = ("params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable")

type Description = dict[str, Any]  # It is stored as the entry "hyperparameters".


class Hyperparameters:
    """Create this before a load overwrites the optimizers and the schedulers."""

    def __init__(self, optimizers: Sequence[Any], schedulers: Mapping[str, Any]) -> None:
        self._groups = [
            [
                {
                    key: copy.deepcopy(value)
                    for key, value in group.items()
                    if key != "params" and _to_plain(value) is not ...
                }
                for group in optimizer.param_groups
            ]
            for optimizer in optimizers
        ]
        self._scheduler_states = {
            key: copy.deepcopy(SchedulerEntry(key, scheduler).get_state())
            for key, scheduler in schedulers.items()
            if _depends_only_on_step(scheduler)
        }
        self.description: Description = {
            "optimizers": [
                {"class": type(unwrap_optimizer(optimizer)).__name__, "groups": list(map(_describe_group, groups))}
                for optimizer, groups in zip(optimizers, self._groups, strict=True)
            ],
            "schedulers": {key: hash_value(state) for key, state in self._scheduler_states.items()},
        }

    def list_differences(self, stored: Description, world_size_ratio: float) -> list[Difference]:
        """A learning rate that follows the world size, linearly or by its square root, is not a difference."""
        differences = []
        for index, (live, old) in enumerate(zip(self.description["optimizers"], stored["optimizers"], strict=False)):
            if live["class"] != old["class"]:
                differences.append(
                    Difference("optimizer", f"optimizer{index} is {live['class']}, and was {old['class']}")
                )
            for group_index, key, value, old_value in _list_changes(live, old):
                ratios = (world_size_ratio, math.sqrt(world_size_ratio))
                if not (
                    key.endswith("lr") and old_value and any(_is_close(value, old_value, ratio) for ratio in ratios)
                ):
                    group = f", group {group_index}," * (len(live["groups"]) > 1)
                    differences.append(
                        Difference(key, f"{key} of optimizer{index}{group} is {value}, and was {old_value}")
                    )
        return differences

    def apply_changes(
        self, stored: Description, optimizers: Sequence[Any], schedulers: Mapping[str, Any], follows_new_schedule: bool
    ) -> None:
        """After a load, put back the values that differ from the stored training's.

        With `follows_new_schedule`, that includes a scheduler's settings, such as its length after more epochs.
        """
        for index, (optimizer, old) in enumerate(zip(optimizers, stored["optimizers"], strict=False)):
            own_schedulers = {
                key: item for key, item in schedulers.items() if get_optimizer_index(item, optimizers) == index
            }
            changes = _list_changes(self.description["optimizers"][index], old)
            for group_index, key, value, old_value in changes:
                _set_value(optimizer.param_groups[group_index], self._groups[index][group_index], key, value, old_value)
            digests = self.description["schedulers"]
            has_new_schedule = any(
                stored["schedulers"].get(key, digests.get(key)) != digests.get(key) for key in own_schedulers
            )
            if has_new_schedule and (changes or follows_new_schedule) and own_schedulers.keys() <= digests.keys():
                self._replay_schedules(optimizer, self._groups[index], own_schedulers)

    def _replay_schedules(
        self, optimizer: Any, initial_groups: list[dict[str, Any]], schedulers: dict[str, Any]
    ) -> None:
        """Most schedulers compute each rate from the previous one, so only a replay gives the new schedule's."""
        for group, initial_group in zip(optimizer.param_groups, initial_groups, strict=False):
            group.update(
                {key: copy.deepcopy(value) for key, value in initial_group.items() if key in ("lr", "initial_lr")}
            )
        for key, scheduler in schedulers.items():
            step_count = _get_step_count(scheduler)
            scheduler.load_state_dict(copy.deepcopy(self._scheduler_states[key]))
            log.warning(
                "The settings of %s have changed. It continues at step %d of the new schedule.", key, step_count
            )
            with warnings.catch_warnings(action="ignore"):  # It warns that the optimizer has not stepped.
                for _ in range(step_count - _get_step_count(scheduler)):
                    scheduler.step()


def _depends_only_on_step(scheduler: Any) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def _get_step_count(scheduler: Any) -> int:
    return int(scheduler.last_epoch if hasattr(scheduler, "last_epoch") else scheduler._schedulers[0].last_epoch)


def _describe_group(group: dict[str, Any]) -> dict[str, Any]:
    """A scheduler has already changed "lr", in a way that may depend on the number of epochs."""
    values = group | {"lr": group["initial_lr"]} if "initial_lr" in group else group
    return {key: _to_plain(value) for key, value in values.items() if key not in _IGNORED_KEYS}


def _to_plain(value: Any) -> Any:
    """Return scalars and lists of them, or `...` for any other value."""
    if isinstance(value, np.generic) or (torch.is_tensor(value) and value.numel() == 1):
        return value.item()
    if isinstance(value, list | tuple):
        items = list(map(_to_plain, value))
        return ... if any(item is ... for item in items) else items
    return value if type(value) in SCALAR_TYPES else ...


def _list_changes(live: Description, stored: Description) -> list[tuple[int, str, Any, Any]]:
    """Return the group's index, the key, the value and the stored value. Another torch may have other keys."""
    return [
        (index, key, value, old_group[key])
        for index, (group, old_group) in enumerate(zip(live["groups"], stored["groups"], strict=False))
        for key, value in group.items()
        if key in old_group and value != old_group[key]
    ]


def _is_close(value: Any, old_value: Any, ratio: float) -> bool:
    return ratio != 1 and {type(value), type(old_value)} <= {int, float} and math.isclose(value, old_value * ratio)


def _set_value(group: dict[str, Any], initial_group: dict[str, Any], key: str, value: Any, old_value: Any) -> None:
    if key == "lr" and value is not None and old_value:
        group["lr"] = group["lr"] * (value / old_value)  # This keeps any decay so far.
    else:
        group[key] = copy.deepcopy(initial_group[key])
    if key == "lr" and "initial_lr" in initial_group:
        group["initial_lr"] = copy.deepcopy(initial_group["initial_lr"])
