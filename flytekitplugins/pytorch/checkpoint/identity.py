"""Decides whether a checkpoint belongs to this training: by its name, its writer and the task's inputs."""

import os
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from .. import validation
from ..api.world import get_world
from ..digests import hash_file, hash_value, iterate_leaves
from ..errors import TrainingConflictError
from ..loaders.description import Difference
from ..node_paths import NodePaths, get_rank_node_paths
from ..rank_context import get_job_context, get_rank_context
from ..report.formatting import format_clauses
from ..repository.lease import Lease, Writer
from ..repository.node_memory import NodeMemory
from .output_history import OutputHistory
from .slots import SlotPair

_MAX_HASHED_FILE_BYTES = 256 << 20


class Access(Enum):
    START = auto()  # A loop, or a load of optimizers or of files.
    LOAD = auto()
    SAVE = auto()


@dataclass
class Claim:
    """One object's claim to be the unnamed training in a directory."""

    references: list[weakref.ref[Any]]  # The model and the optimizers, if they are known.
    is_open: bool = True  # False once its `with` block has ended.

    def is_continued_by(self, other: "Claim") -> bool:
        """Some programs create a `Checkpoints` for each save, with the same model, and its optimizers or none."""
        if not (self.is_open and other.references):
            return False
        compared = self.references[:1] if len(other.references) == 1 else self.references
        objects = [reference() for reference in compared]
        return list(map(id, objects)) == [id(reference()) for reference in other.references]


@dataclass
class TrainingRegistry:
    """The trainings of this call of the task, by directory."""

    unnamed: dict[str, Claim] = field(default_factory=dict)
    output_histories: dict[NodePaths, OutputHistory] = field(default_factory=dict)
    slot_pairs: dict[str, SlotPair] = field(default_factory=dict)
    leases: weakref.WeakValueDictionary[str, Lease] = field(default_factory=weakref.WeakValueDictionary)

    @cached_property
    def node_memory(self) -> NodeMemory | None:
        return NodeMemory.open(get_rank_node_paths())

    @cached_property
    def input_descriptions(self) -> dict[str, str]:
        """They are taken once, because the task may change an input, such as a model."""
        return {name: _describe_input(value) for name, value in get_rank_context().task_inputs.items()}


def get_registry() -> TrainingRegistry:
    context = get_rank_context()
    context.trainings = context.trainings or TrainingRegistry()
    return context.trainings


def is_in_job() -> bool:
    return get_rank_context().job_context is not None


def get_writer() -> Writer:
    world = get_world()
    return Writer(
        world.run_id,
        get_job_context().get_attempt_number() if is_in_job() else 0,
        world.restart_count,
    )


def claim_unnamed_training(directory: str, claim: Claim, access: Access, is_recorded: bool) -> None:
    unnamed = get_registry().unnamed
    owner = unnamed.setdefault(directory, claim) if is_recorded else unnamed.get(directory, claim)
    if owner is not claim and (access is Access.START or not owner.is_continued_by(claim)):
        raise TrainingConflictError(
            f"`name` is required: this task already has a training without one in {directory}. Give each training "
            'its own, such as name=f"fold-{fold}". To read what the first one has saved, call `load(required=True)` '
            'or pass name="default".'
        )


def parse_accepted_changes(value: Any) -> frozenset[str]:
    names = value.split(",") if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(name, str) for name in names):
        raise validation.make_value_error("accept_changes", value, 'a list of names, such as ["lr", "batch_size"]')
    return frozenset(name.strip() for name in names)


def reject_differences(
    path: str,
    differences: Sequence[Difference],
    accepted: Collection[str],
    problem: str = "is from a different training",
) -> None:
    if rejected := [difference for difference in differences if difference.name not in accepted]:
        names = sorted({difference.name for difference in rejected})
        raise TrainingConflictError(
            f"The checkpoint {path} {problem}: {format_differences(rejected)}. To start a new training, pass another "
            f"`name` or `folder`. To continue this one with the change, pass accept_changes={names}."
        )


def format_differences(differences: Sequence[Difference]) -> str:
    return format_clauses([difference.description for difference in differences], 10)


def list_input_differences(inputs: dict[str, str], stored_inputs: dict[str, str]) -> list[Difference]:
    def describe(name: str) -> str:
        values = inputs[name], stored_inputs[name]
        has_digest = any(value.startswith("#") for value in values)
        return f"the input {name} " + ("has changed" if has_digest else "is {}, and was {}".format(*values))

    return [
        Difference(name, describe(name)) for name in inputs if stored_inputs.get(name, inputs[name]) != inputs[name]
    ]


def _describe_input(value: Any) -> str:
    """Return a number as text, and anything else as a digest, because a string may be a secret."""
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    is_path = get_job_context().is_path
    leaves = [
        (name, _describe_path(leaf) if is_path(leaf) else leaf)
        for name, leaf in iterate_leaves(value, "", is_leaf=is_path)
    ]
    return f"#{hash_value(leaves)}"


def _describe_path(value: Any) -> str:
    """A local file counts by its contents, because each execution may have its own copy."""
    path = str(get_job_context().unwrap_path(value))
    return hash_file(path) if os.path.isfile(path) and os.path.getsize(path) <= _MAX_HASHED_FILE_BYTES else path
