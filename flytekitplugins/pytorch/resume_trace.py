"""The trace that ranks write under `FLYTE_PYTORCH_VERIFY_RESUME`, and that `launcher/verification.py` compares."""

import json
import os
import signal
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import env_vars
from .digests import hash_file, hash_value, iterate_leaves
from .rank_context import get_job_context
from .serialization import JsonModel

type Digests = Mapping[str, str]  # By the name of a tensor, a value or a file.


@dataclass(frozen=True)
class TraceSettings(JsonModel):
    directory: str
    kill_step: int | None = None

    @property
    def kill_marker(self) -> Path:
        return Path(self.directory, "killed")

    def list_trace_files(self) -> list[tuple[int, int, Path]]:
        """Return the round, the rank and the path of each."""
        paths = Path(self.directory).glob("trace-*.jsonl")
        return sorted((int(path.stem.split("-")[1]), int(path.stem.split("-")[2]), path) for path in paths)

    def append(self, record: dict[str, Any]) -> None:
        name = f"trace-{os.environ['TORCHELASTIC_RESTART_COUNT']}-{os.environ['RANK']}.jsonl"
        with Path(self.directory, name).open("a") as file:
            file.write(json.dumps(record) + "\n")


def _get_settings() -> TraceSettings | None:
    return TraceSettings.from_json(text) if (text := os.environ.get(env_vars.TRACE)) else None


class TrainingTrace:
    def __init__(self, settings: TraceSettings, folder: str, name: str) -> None:
        self._settings, self._name = settings, name
        self._kill_step = None if settings.kill_marker.exists() else settings.kill_step
        self._names: list[str] = []
        self.checkpoint_root = f"{settings.directory}/checkpoints/{hash_value(folder)}"

    def record_step(self, step: int, digests: Digests) -> None:
        record = {"training": self._name, "root": self.checkpoint_root, "step": step, "digests": list(digests.values())}
        if list(digests) != self._names:
            record["names"] = self._names = list(digests)
        self._settings.append(record)

    def is_kill_due(self, step: int) -> bool:
        return self._kill_step is not None and step >= self._kill_step

    def kill(self) -> None:
        self._settings.kill_marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def open_trace(folder: str, name: str) -> TrainingTrace | None:
    """Return None unless a resume is being verified."""
    return TrainingTrace(settings, folder, name) if (settings := _get_settings()) else None


def record_return(value: Any, is_rank_zero: bool) -> None:
    if settings := _get_settings():
        digests = dict(_hash_leaves(value, "the output")) if is_rank_zero else {}
        settings.append({"outputs": digests, "output_directory": os.environ[env_vars.OUTPUT_DIRECTORY]})


def _hash_leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    job_context = get_job_context()
    for leaf_name, leaf in iterate_leaves(value, name, is_leaf=job_context.is_path):
        path = str(job_context.unwrap_path(leaf)) if job_context.is_path(leaf) else None
        if path is None:
            yield leaf_name, repr(leaf) if type(leaf) in (bool, int, float) else f"#{hash_value(leaf)}"
        # Other ranks may still be writing to the output directory, which is compared after they have exited.
        elif not Path(path).is_relative_to(os.environ[env_vars.OUTPUT_DIRECTORY]):
            yield from hash_files(Path(path), leaf_name)


def hash_files(path: Path, name: str) -> Iterator[tuple[str, str]]:
    """Yield digests of a file, or of the files in a directory."""
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            yield from _hash_contents(file, f"the file {file.relative_to(path)} in {name}" if file != path else name)


def _hash_contents(file: Path, name: str) -> list[tuple[str, str]]:
    """`torch.save` can write equal values as different bytes, so its files count by their values."""
    if zipfile.is_zipfile(file):
        import torch

        with suppress(Exception):  # It is another kind of archive, or holds objects that are unsafe to load.
            value = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            return [(leaf_name, f"#{hash_value(leaf)}") for leaf_name, leaf in iterate_leaves(value, f"{name} at ")]
    return [(name, f"#{hash_file(file)}")]
