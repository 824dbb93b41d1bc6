"""The callbacks of a transformers Trainer whose effects `HookState` restores."""

import functools
import inspect
import re
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from ..loaders import inspection
from .attributes import Owners, name_callbacks


@functools.cache
def _list_assigned_names() -> frozenset[str]:
    """Return the attributes of the library's Trainer, so that those of a subclass remain."""
    return frozenset(re.findall(r"\bself\.(\w+)", inspect.getsource(inspect.getmodule(transformers.Trainer))))  # type: ignore[arg-type]


def _is_tracked(callback: Any) -> bool:
    """The library's own callbacks save their state, or describe the terminal or a service."""
    bases = set(type(callback).__mro__) - {transformers.TrainerCallback, ExportableState}
    return not any(base.__module__.startswith(("transformers.", "flytekitplugins.pytorch.")) for base in bases)


def list_owners(trainer: Any) -> Owners:
    others = {"trainer": trainer} | name_callbacks(filter(_is_tracked, trainer.callback_handler.callbacks))
    datasets = inspection.list_parts(trainer.train_dataset, ("dataset",))
    return Owners(trainer.model, others, datasets, {"trainer": _list_assigned_names()})
