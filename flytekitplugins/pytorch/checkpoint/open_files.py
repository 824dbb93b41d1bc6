"""Finds the files that this process has open for writing in a directory, flushes them and sets their positions."""

import fcntl
import gc
import io
import os
import re
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..serialization import JsonModel

_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)  # From the outermost.
# Their writers keep state, such as a compressor's or a table of contents, that a restored file would not match.
_STATEFUL_PACKAGES = {
    "bz2",
    "compression",
    "gzip",
    "h5py",
    "lzma",
    "pyarrow",
    "tarfile",
    "wave",
    "zipfile",
    "zstandard",
}
# TensorBoard queues events in a thread. Its files have a new name in each round.
_EVENT_THREAD_TYPES, _EVENT_WRITER_TYPE = {"_AsyncWriterThread", "_EventLoggerThread"}, "EventFileWriter"
_EVENT_FILE_MARKER = "tfevents"


class _Descriptor(NamedTuple):
    number: int
    inode: int
    path: str  # Relative to the directory.
    is_appending: bool


@dataclass
class OpenFiles(JsonModel):
    """All paths are relative to the directory."""

    positions: dict[str, int] = field(default_factory=dict)  # Of the files that are not in append mode.
    mapped_paths: list[str] = field(default_factory=list)
    stateful_paths: list[str] = field(default_factory=list)  # Their writers cannot continue a restored file.


class OpenFileFinder:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # A search of all objects is slow, so it is repeated only when a descriptor or a thread is new.
        self._files: dict[_Descriptor, weakref.ref[Any] | None] = {}
        self._stateful_descriptors: set[_Descriptor] = set()
        self._event_threads: set[int | None] = set()
        self._event_writers = weakref.WeakSet[Any]()

    def list_paths(self) -> set[str]:
        return {descriptor.path for descriptor in self._list_descriptors()}

    def flush(self) -> OpenFiles:
        files, result = self._find_files(), OpenFiles(mapped_paths=self._list_mapped_paths())
        for writer in list(self._event_writers):
            writer.flush()
        known_paths = {*result.mapped_paths, *(descriptor.path for descriptor, file in files.items() if file)}
        for descriptor, file in files.items():
            if _EVENT_FILE_MARKER in descriptor.path:
                continue
            if descriptor in self._stateful_descriptors or not (
                descriptor.is_appending or descriptor.path in known_paths
            ):
                result.stateful_paths.append(descriptor.path)
            elif file:
                with suppress(ValueError):  # Another thread has closed it.
                    file.flush()
                    if not descriptor.is_appending:
                        position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                        result.positions[descriptor.path] = max(position, result.positions.get(descriptor.path, 0))
        return result

    def seek(self, positions: Mapping[str, int]) -> None:
        """Move each file that is open for writing to its position in `positions`, or else to its end."""
        for descriptor, file in self._find_files().items():
            if file and descriptor not in self._stateful_descriptors:
                file.seek(positions[descriptor.path]) if descriptor.path in positions else file.seek(0, os.SEEK_END)

    def _list_descriptors(self) -> list[_Descriptor]:
        prefix, descriptors = f"{self._directory.resolve()}/", []
        for file in psutil.Process().open_files():
            with suppress(OSError):  # Another thread has closed it.
                if file.path.startswith(prefix) and (flags := fcntl.fcntl(file.fd, fcntl.F_GETFL)) & os.O_ACCMODE:
                    path, is_appending = file.path.removeprefix(prefix), bool(flags & os.O_APPEND)
                    descriptors.append(_Descriptor(file.fd, os.fstat(file.fd).st_ino, path, is_appending))
        return descriptors

    def _list_mapped_paths(self) -> list[str]:
        with suppress(FileNotFoundError):  # Only Linux has this file.
            mappings = os.fsdecode(Path("/proc/self/maps").read_bytes())
            if (prefix := f"{self._directory.resolve()}/") in mappings:
                return sorted(set(re.findall(rf"^\S+ .w.s [^/\n]*{re.escape(prefix)}(.+)$", mappings, re.MULTILINE)))
        return []

    def _find_files(self) -> dict[_Descriptor, Any]:
        """Return each descriptor's outermost file object, or None if it has none."""

        def is_known(descriptor: _Descriptor) -> bool:
            reference = self._files.get(descriptor)
            return not getattr(reference(), "closed", True) if reference else descriptor in self._files

        descriptors = self._list_descriptors()
        threads = {thread.ident for thread in threading.enumerate() if type(thread).__name__ in _EVENT_THREAD_TYPES}
        if threads != self._event_threads or not all(map(is_known, descriptors)):
            self._event_threads = threads
            self._search_objects(descriptors)
            is_incomplete = None in self._files.values() or (threads and not self._event_writers)
            if is_incomplete and gc.get_freeze_count():  # `gc.freeze()` hides objects.
                gc.unfreeze()
                self._search_objects(descriptors)
        self._files = {descriptor: self._files[descriptor] for descriptor in descriptors}
        return {descriptor: reference and reference() for descriptor, reference in self._files.items()}

    def _search_objects(self, descriptors: list[_Descriptor]) -> None:
        objects = gc.get_objects()
        types = set(map(type, objects))
        file_types = {candidate for candidate in types if issubclass(candidate, _FILE_TYPES)}
        stateful_types = {item for item in types if str(item.__module__).partition(".")[0] in _STATEFUL_PACKAGES}
        event_types = {candidate for candidate in types if candidate.__name__ == _EVENT_WRITER_TYPE}
        relevant_types = file_types | stateful_types | event_types
        objects = [candidate for candidate in objects if type(candidate) in relevant_types]
        self._event_writers = weakref.WeakSet(candidate for candidate in objects if type(candidate) in event_types)
        referents = gc.get_referents(*(candidate for candidate in objects if type(candidate) in stateful_types))
        referents += gc.get_referents(*(referent for referent in referents if type(referent) is dict))
        wrapped_ids, by_number = set(map(id, referents)), {descriptor.number: descriptor for descriptor in descriptors}
        self._files, self._stateful_descriptors = dict.fromkeys(descriptors), set()
        for file_type in reversed(_FILE_TYPES):
            for file in (item for item in objects if type(item) in file_types and isinstance(item, file_type)):
                with suppress(OSError, ValueError, AttributeError):  # It is closed, or has no descriptor.
                    if descriptor := by_number.get(file.fileno()):
                        self._files[descriptor] = weakref.ref(file)
                        self._stateful_descriptors |= {descriptor} if id(file) in wrapped_ids else set()
