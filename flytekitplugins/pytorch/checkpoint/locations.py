"""Finds the directories of a training's checkpoints."""

import os
import re
from typing import Any

from ..api.direct_call import get_call_directory
from ..rank_context import get_job_context
from ..repository.attempts import find_checkpoint_roots
from ..repository.discovery import DEFAULT_NAME
from ..repository.layout import CheckpointRepository
from ..storage import normalize_location
from ..validation import make_value_error


def parse_name(name: Any) -> str:
    if not re.fullmatch(r"[\w\[(][\w .,=+\[\]()-]*", text := str(name).strip()):
        raise make_value_error("name", text, "letters, digits, brackets, spaces and any of _ . , = + -")
    return text


def parse_directory(
    folder: Any, field_name: str = "folder", alternatives: str = ", or None for the task's own storage"
) -> str:
    path = get_job_context().unwrap_path(folder)
    text = os.fspath(path).strip() if isinstance(path, str | os.PathLike) else ""
    if not text:
        raise make_value_error(field_name, folder, f"a path, a URL or a FlyteDirectory{alternatives}")
    return normalize_location(text)


def find_roots(directory: str | None, name: str) -> list[str]:
    """Return the directories that hold the training `name`. New checkpoints go into the first."""
    if directory:
        if training := open_repository([directory], name).find_enclosing_training():
            root, _, found_name = training.rpartition("/")
            raise ValueError(
                f"folder={directory!r} points into the training {training}. Pass folder={root!r}"
                + f" and name={found_name!r}" * (found_name != DEFAULT_NAME)
                + ", which finds its latest checkpoint."
            )
        return [directory]
    if roots := find_checkpoint_roots(get_job_context()):
        return roots
    if call_directory := get_call_directory():
        return [f"{call_directory}/checkpoints"]
    raise ValueError("Outside a task and its `task_function`, `Checkpoints` needs a `folder`.")


def open_repository(roots: list[str], name: str) -> CheckpointRepository:
    return CheckpointRepository(get_job_context().get_filesystem(roots[0]), [f"{root}/{name}" for root in roots])
