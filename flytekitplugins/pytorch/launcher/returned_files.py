"""`ReturnedFiles`: the local files and directories among rank 0's outputs.

The supervisor uploads them after every rank has exited. Each file is then complete and closed, and the output directory
can include every node's files.
"""

import gc
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ..node_paths import NodePaths
from ..storage import link_or_copy
from .output_directories import Upload


class ReturnedFiles:
    """Create it before the task function runs."""

    def __init__(self, paths: NodePaths, merged_directory: str) -> None:
        self.uploads: list[Upload] = []
        self._output_directory, self._scratch_directory = paths.output.resolve(), paths.scratch
        self._merged_directory = merged_directory
        self._temporary_directory = Path(tempfile.gettempdir()).resolve()
        self._preexisting_temporary_names = set(os.listdir(self._temporary_directory))

    @cached_property
    def _deleted_at_exit(self) -> list[Path]:
        return _list_temporary_directories()

    def is_in_output_directory(self, source: Path) -> bool:
        return source.is_relative_to(self._output_directory)

    def create_if_missing(self, directory: Path) -> None:
        """Only other nodes may have written to a returned directory."""
        if self.is_in_output_directory(directory) and not directory.exists():
            directory.mkdir(parents=True)

    def add_upload(self, source: Path, destination: str, may_change_destination: bool, **options: Any) -> str:
        """Record the upload of the resolved path `source`, and return its destination."""
        if not self.is_in_output_directory(source):
            self.uploads.append(Upload(self.preserve(source, str(source)), destination, options))
            return destination
        relative_path = source.relative_to(self._output_directory)
        if may_change_destination:
            destination = "/".join([self._merged_directory, *relative_path.parts])
        self.uploads.append(Upload(str(source), destination, options, str(relative_path)))
        return destination

    def preserve(self, source: Path, name: str) -> str:
        """Return `name`, or a hard-linked copy if `source` may be deleted when this process exits."""
        temporary_parts = (
            source.relative_to(self._temporary_directory).parts
            if source.is_relative_to(self._temporary_directory)
            else ()
        )
        is_new = bool(temporary_parts) and temporary_parts[0] not in self._preexisting_temporary_names
        if not source.exists() or not (is_new or any(map(source.is_relative_to, self._deleted_at_exit))):
            return name
        self._scratch_directory.mkdir(parents=True, exist_ok=True)
        preserved_path = Path(tempfile.mkdtemp(dir=self._scratch_directory), os.path.basename(name))
        if source.is_dir():
            shutil.copytree(source, preserved_path, copy_function=link_or_copy)
        else:
            link_or_copy(str(source), str(preserved_path))
        return str(preserved_path)


def find_instances(value: Any, classes: tuple[type, ...]) -> Iterator[Any]:
    """Yield the instances of `classes` that `value` holds, in containers and objects of any type."""
    visited_ids, level = {id(value)}, [value]
    while level:
        yield from (item for item in level if issubclass(type(item), classes))
        holders = [item for item in level if not issubclass(type(item), (type, ModuleType, FunctionType, *classes))]
        children = {id(item): item for item in gc.get_referents(*holders) if type(item) not in (int, float, str)}
        level = [item for key, item in children.items() if key not in visited_ids]
        visited_ids.update(children)


def _list_temporary_directories() -> list[Path]:
    """Return the path of each live `TemporaryDirectory`. Its finalizer deletes it when this process exits."""
    finalizers = [finalizer.peek() for finalizer in list(weakref.finalize._registry)]  # type: ignore[attr-defined]
    owners = [finalizer[0] for finalizer in finalizers if finalizer]
    return [Path(owner.name).resolve() for owner in owners if issubclass(type(owner), tempfile.TemporaryDirectory)]
