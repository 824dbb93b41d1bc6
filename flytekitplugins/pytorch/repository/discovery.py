"""Finds checkpoints from outside their training, by the path of one, of its training, or of a directory above."""

import posixpath
from contextlib import suppress
from typing import Any, Literal

from ..storage import redact_url
from ..validation import parse_int
from .layout import CheckpointRepository, get_parent, is_best_checkpoint, is_checkpoint_name
from .manifest import CorruptionError

DEFAULT_NAME = "default"
BEST = "best"
_MAX_DEPTH = 2  # From an attempt's raw output prefix to a training.
_MAX_SEARCHED_DIRECTORIES = 1000

type StepSelector = int | Literal["best"] | None  # None selects the latest checkpoint.


def parse_step_selector(step: Any) -> StepSelector:
    if step is None or (text := str(step).strip().lower()) == "latest":
        return None
    return "best" if text == BEST else parse_int("step", step, maximum=2**63, alternatives=', "latest" or "best"')


def make_missing_step_error(repository: CheckpointRepository, step: StepSelector) -> FileNotFoundError:
    directory = redact_url(repository.directories[0])
    if step == BEST:
        return FileNotFoundError(f"There is no best checkpoint in {directory}. Only `save_best` writes one.")
    if step is not None and (steps := repository.list_steps()):
        return FileNotFoundError(
            f"{directory} has no checkpoint of step {step}, only of the steps {steps}. `keep` sets how many stay."
        )
    return FileNotFoundError(f"There is no checkpoint in {directory}. Also check `name`.")


def _is_checkpoint(path: str) -> bool:
    return is_checkpoint_name(posixpath.basename(path))


def find_trainings(filesystem: Any, path: str, name: str | None = None) -> list[CheckpointRepository]:
    """Return the trainings at or below `path` that have a complete checkpoint. Raise if there is none."""
    directories, trainings = [get_parent(path) if _is_checkpoint(path) else path], []
    for depth in range(_MAX_DEPTH + 1):
        if len(directories) > _MAX_SEARCHED_DIRECTORIES:
            raise ValueError(f"{redact_url(path)} has too many subdirectories. Pass a training's own path.")
        repositories = [CheckpointRepository(filesystem, [directory]) for directory in directories]
        trainings = [item for item in repositories if item.find_latest() or item.find_latest(is_best=True)]
        if trainings or _is_checkpoint(path) or depth == _MAX_DEPTH:
            break
        directories = [child for item in repositories for child in item.list_subdirectories(item.directories[0])]
    if not trainings:
        raise FileNotFoundError(
            f"There is no complete checkpoint in {redact_url(path)}. If the task was retried, use the path that its "
            "last attempt names."
        )
    if selected := [training for training in trainings if name in (None, get_training_name(training))]:
        return selected
    raise FileNotFoundError(f"{redact_url(path)} has no training {name!r}, only {_list_names(trainings)}.")


def get_training_name(training: CheckpointRepository) -> str:
    return posixpath.basename(training.directories[0])


def _list_names(trainings: list[CheckpointRepository]) -> list[str]:
    return list(map(get_training_name, trainings))


def list_checkpoints(filesystem: Any, path: str, name: str | None = None) -> list[tuple[CheckpointRepository, str]]:
    """Return `path` if it is a checkpoint, and otherwise all complete ones below it."""
    if _is_checkpoint(path):
        return [select_checkpoint(filesystem, path, name, None)]
    return [
        (training, checkpoint)
        for training in find_trainings(filesystem, path, name)
        for checkpoint in sorted([*training.iterate_committed(), *training.iterate_committed(is_best=True)])
    ]


def select_checkpoint(
    filesystem: Any, path: str, name: str | None, step: StepSelector
) -> tuple[CheckpointRepository, str]:
    trainings = find_trainings(filesystem, path, name)
    if len(trainings) > 1 and _list_names(trainings).count(name or DEFAULT_NAME) != 1:
        raise ValueError(f"{redact_url(path)} has the trainings {_list_names(trainings)}. Select one by its name.")
    training = trainings[_list_names(trainings).index(name or DEFAULT_NAME) if len(trainings) > 1 else 0]
    if step is None and _is_checkpoint(path):
        if path not in training.iterate_committed(is_best=is_best_checkpoint(path)):
            raise FileNotFoundError(
                f"{redact_url(path)} is incomplete or has been deleted. For the latest checkpoint, pass "
                f"{redact_url(get_parent(path))}"
            )
        return training, path
    if isinstance(step, int):
        checkpoint = training.find_step(step)
    else:
        checkpoint = _find_best(training) if step == BEST else training.find_latest()
        checkpoint = checkpoint or (training.find_latest(is_best=True) if step is None else None)
    if checkpoint is None:
        raise make_missing_step_error(training, step)
    return training, checkpoint


def _find_best(training: CheckpointRepository) -> str | None:
    if checkpoint := training.find_latest(is_best=True):
        return checkpoint
    with suppress(CorruptionError):  # An earlier attempt may have saved it.
        if (latest := training.find_latest()) and (reference := training.read_manifest(latest).get("best")):
            return CheckpointRepository(training.filesystem, [get_parent(reference["path"])]).find_latest(is_best=True)
    return None
