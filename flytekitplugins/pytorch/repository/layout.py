"""`CheckpointRepository`: lists, commits and prunes the checkpoints of one training run.

docs/checkpoints.md describes the layout.
"""

import itertools
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from ..errors import StorageError
from ..log import log
from ..storage import call_with_retries, call_with_timeout, has_protocol, list_names, read_json
from .manifest import CorruptionError, Manifest, NewerFormatError, decode_manifest, encode_manifest, is_pack_name
from .node_memory import NodeMemory, SharedDownloads
from .transfers import map_concurrently

_UNKNOWN_SIZE = 8 << 20  # For the timeout of a read without a range.
_MANIFEST_FILE = "manifest.json"
_BEST_SUFFIX = "-best"
_CHECKPOINT_NAME = re.compile(rf"(\d{{8,}})-[0-9a-f]{{8}}({_BEST_SUFFIX})?")
_PACK_DIRECTORY = "packs"
_SAVES_PER_WRITER = 10**8
_should_continue = ContextVar[Callable[[StorageError], bool]]("should_continue", default=lambda _: False)


class MismatchError(ValueError):
    """A checkpoint is intact but does not fit the objects to load. The message follows "The checkpoint PATH"."""


class CheckpointRepository:
    def __init__(self, filesystem: Any, directories: list[str]) -> None:
        """New checkpoints go into `directories[0]`. The other directories belong to earlier attempts."""
        self.filesystem, self.directories = filesystem, directories
        self.is_local = isinstance(filesystem, LocalFileSystem)
        # In a rank with a supervisor, blocks are read from these if possible.
        self.memory: NodeMemory | None = None
        self.shared_downloads: SharedDownloads | None = None
        # After a write, denied access is an outage, because tokens expire.
        self._has_written = False
        self._references: dict[str, set[str]] = {}  # By checkpoint, the names of its packs and of its best checkpoint.

    def allocate_writer(self) -> tuple[int, str]:
        """Return `(sequence_base, writer_id)`.

        `sequence_base` exceeds every sequence number that an earlier writer can use, even one that is still running.
        """
        latest_generation = max(map(parse_sequence_number, self._list_checkpoints()), default=0) // _SAVES_PER_WRITER
        # The clock orders this writer only against one that has not started its first save.
        return max(latest_generation + 1, time.time_ns() // 10**6) * _SAVES_PER_WRITER, uuid.uuid4().hex[:8]

    def get_checkpoint_path(self, sequence_number: int, writer_id: str, is_best: bool = False) -> str:
        return f"{self.directories[0]}/{sequence_number}-{writer_id}" + _BEST_SUFFIX * is_best

    def find_latest(self, excluded_paths: Collection[str] = (), is_best: bool = False) -> str | None:
        """Return the path of the newest committed checkpoint that is not in `excluded_paths`."""
        return next((path for path in self.iterate_committed(is_best) if path not in excluded_paths), None)

    def iterate_committed(self, is_best: bool = False) -> Iterator[str]:
        """Yield the checkpoints from which a training can resume, or else those that have a score, newest first."""
        return filter(
            self._is_committed, (path for path in self._list_checkpoints() if is_best_checkpoint(path) == is_best)
        )

    def iterate_manifests(self, is_best: bool = False) -> Iterator[tuple[str, Manifest]]:
        """Yield the paths of `iterate_committed` with their manifests, and skip those that are corrupt."""
        for path in self.iterate_committed(is_best):
            try:
                manifest = self.read_manifest(path)
            except CorruptionError:
                continue
            yield path, manifest

    def _iterate_steps(self) -> Iterator[tuple[str, int]]:
        manifests = itertools.chain(self.iterate_manifests(), self.iterate_manifests(is_best=True))
        return ((path, manifest["step"]) for path, manifest in manifests)

    def find_step(self, step: int) -> str | None:
        """Return the path of the newest checkpoint of `step`."""
        return next((path for path, stored_step in self._iterate_steps() if stored_step == step), None)

    def list_steps(self) -> list[int]:
        return sorted({step for _, step in self._iterate_steps()})

    def read_manifest(self, path: str) -> Manifest:
        try:
            return decode_manifest(self.read_bytes(f"{path}/{_MANIFEST_FILE}"))
        except NewerFormatError as error:
            raise ValueError(f"{path} {error}") from None

    def list_names(self, directory: str) -> list[str]:
        return self._call_with_retries(lambda: list_names(self.filesystem, directory), f"list {directory}")

    def list_subdirectories(self, directory: str) -> list[str]:
        with suppress(FileNotFoundError):
            entries = self._call_with_retries(lambda: self.filesystem.ls(directory, detail=True), f"list {directory}")
            names = (os.path.basename(entry["name"].rstrip("/")) for entry in entries if entry["type"] == "directory")
            return [f"{directory}/{name}" for name in sorted(names)]
        return []

    def read_json(self, path: str) -> Any:
        return self._call_with_retries(lambda: read_json(self.filesystem, path), f"read {path}")

    def find_enclosing_training(self) -> str | None:
        """If the parent of `directories[0]` is a training's directory or lies within one, return that directory."""
        root = self.directories[0].rpartition("/")[0]
        components = root.split("/")
        names = self.list_names(root)
        candidates = [
            *("/".join(components[:length]) for length in range(2, len(components) + 1)),
            *(f"{root}/{name}" for name in names),
        ]
        checkpoints = (path for path in candidates if _CHECKPOINT_NAME.fullmatch(path.rpartition("/")[2]))
        return next((path.rpartition("/")[0] for path in checkpoints if self._is_committed(path)), None)

    def read_bytes(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        def read() -> bytes:
            try:
                return self.filesystem.cat_file(path, start=start, end=end)
            except Exception as error:
                # Some stores reject a range that starts beyond the file's end.
                if start and not isinstance(error, FileNotFoundError) and self.filesystem.size(path) <= start:
                    return b""
                raise

        try:
            return self._call_with_retries(read, f"read {path}", end - (start or 0) if end else _UNKNOWN_SIZE)
        except FileNotFoundError:
            raise CorruptionError(f"{os.path.basename(path)} is missing") from None

    def get_file_size(self, path: str) -> int | None:
        with suppress(FileNotFoundError):
            return self._call_with_retries(lambda: self.filesystem.size(path), f"get the size of {path}")
        return None

    def list_file_sizes(self, directory: str) -> dict[str, int]:
        with suppress(FileNotFoundError):
            self.filesystem.invalidate_cache()
            entries = self._call_with_retries(lambda: self.filesystem.ls(directory, detail=True), f"list {directory}")
            return {os.path.basename(entry["name"]): entry["size"] for entry in entries}
        return {}

    def write_file(self, path: str, buffers: Iterable[Any]) -> None:
        """An object store gets `buffers` in one request."""
        if not self.is_local:
            data = b"".join(buffers)
            self._call_with_retries(partial(self.filesystem.pipe_file, path, data), f"write {path}", len(data))
            self._has_written = True
            return
        with self.filesystem.open(path, "wb") as file:
            for buffer in buffers:
                file.write(buffer)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, path: str, file_names: Collection[str], manifest: Manifest) -> None:
        """Write the manifest atomically, which makes the checkpoint visible. All of `file_names` must exist."""
        if missing_names := set(file_names) - set(self.list_file_sizes(path)):
            raise FileNotFoundError(
                f"Rank 0 cannot see {sorted(missing_names)[:5]} in {path}. Pass a `folder` that all nodes share."
            )
        self.complete_packs(path, manifest.get("packs", ()))
        self.write_atomically(f"{path}/{_MANIFEST_FILE}", [encode_manifest(manifest)])
        self._references[path] = list_references(manifest)

    def write_atomically(self, path: str, buffers: Iterable[Any]) -> None:
        write_path = f"{path}.{uuid.uuid4().hex[:8]}.tmp" if self.is_local else path
        self.write_file(write_path, buffers)
        if self.is_local:
            os.replace(write_path, path)

    def complete_packs(self, checkpoint_path: str, names: Collection[str]) -> None:
        """Copy packs from the directories of earlier attempts, so that each directory is complete by itself."""
        missing_names = set(names)
        for directory in self.directories:
            found_names = missing_names & set(self._list_packs(directory) if missing_names else ())
            missing_names -= found_names
            if directory != self.directories[0]:
                map_concurrently(partial(self._copy_pack, directory, checkpoint_path), found_names)
        if missing_names:
            raise FileNotFoundError(
                f"The packs {sorted(missing_names)[:5]} are missing in {self.directories[0]}. Pass a `folder` that all "
                "nodes share, and check that no lifecycle rule deletes the files of a live training."
            )

    def _copy_pack(self, source_directory: str, checkpoint_path: str, name: str) -> None:
        source, destination = f"{source_directory}/{_PACK_DIRECTORY}/{name}", get_pack_path(checkpoint_path, name)
        if self.is_local:
            self.write_atomically(destination, [self.read_bytes(source)])
        else:
            self._call_with_retries(lambda: self.filesystem.cp_file(source, destination), f"copy {source}")

    def _list_packs(self, directory: str) -> list[str]:
        return list(filter(is_pack_name, self.list_names(f"{directory}/{_PACK_DIRECTORY}")))

    def prune(
        self,
        committed_path: str,
        keep: int,
        corrupt_paths: Collection[str] = (),
        pinned_paths: Collection[str] = (),
        pinned_names: Collection[str] = (),
    ) -> None:
        """Delete checkpoints older than `committed_path` until `keep` remain, and then what none of those refers to.

        Newer ones belong to a newer attempt, or are not uploaded yet. `pinned_names` count as references.
        """
        try:
            committed_number, is_best = parse_sequence_number(committed_path), is_best_checkpoint(committed_path)
            older_paths = [path for path in self._list_checkpoints() if parse_sequence_number(path) < committed_number]
            candidates = [path for path in older_paths if not (is_best_checkpoint(path) or path in corrupt_paths)]
            usable_paths = list(itertools.compress(candidates, map_concurrently(self._is_committed, candidates)))
            kept_paths = [committed_path, *usable_paths[: keep - (not is_best)], *pinned_paths]
            self._references = {path: self._get_references(path) for path in kept_paths}
            referenced_names = set(pinned_names).union(*self._references.values())
            map_concurrently(
                self._delete_checkpoint,
                [
                    path
                    for path in older_paths
                    if not (path in kept_paths or os.path.basename(path) in referenced_names)
                ],
            )
            for directory in () if is_best else self.directories:
                self._prune_packs(directory, committed_number)
        except Exception as error:
            log.warning("The checkpoint was saved, but older ones could not be deleted: %r", error)

    def _get_references(self, path: str) -> set[str]:
        with suppress(CorruptionError):
            return self._references[path] if path in self._references else list_references(self.read_manifest(path))
        return set()

    def _prune_packs(self, directory: str, committed_number: int) -> None:
        used_names = set().union(*(names for path, names in self._references.items() if get_parent(path) == directory))
        self._delete_files(
            f"{directory}/{_PACK_DIRECTORY}/{name}"
            for name in self._list_packs(directory)
            if name not in used_names and parse_sequence_number(name) <= committed_number
        )

    def _delete_files(self, paths: Iterable[str]) -> None:
        """One file at a time, because fsspec's `rm` treats brackets in a path as a glob pattern."""
        map_concurrently(lambda path: call_with_timeout(partial(self.filesystem.rm_file, path)), paths)

    def _delete_checkpoint(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._delete_files([f"{path}/{_MANIFEST_FILE}"])  # First, so a partly deleted checkpoint is not visible.
        if self.is_local:
            return shutil.rmtree(path, ignore_errors=True)
        self._delete_files(call_with_timeout(partial(self.filesystem.find, path)))
        # With a hierarchical namespace, a directory outlives its files.
        remove_directory = self.filesystem.rm_file if has_protocol(self.filesystem, "abfs") else self.filesystem.rmdir
        with suppress(FileNotFoundError):
            if not has_protocol(self.filesystem, "s3"):
                call_with_timeout(partial(remove_directory, path))

    def _is_committed(self, path: str) -> bool:
        return _MANIFEST_FILE in self.list_file_sizes(path)

    def _list_checkpoints(self) -> list[str]:
        """Return the paths of all checkpoints, committed or not, newest first."""

        def list_paths() -> list[str]:
            return [
                f"{directory}/{name}"
                for directory in self.directories
                for name in list_names(self.filesystem, directory)
                if _CHECKPOINT_NAME.fullmatch(name)
            ]

        paths = self._call_with_retries(list_paths, f"list {self.directories[0]}")
        return sorted(paths, key=parse_sequence_number, reverse=True)

    def _call_with_retries[T](self, operation: Callable[[], T], description: str, byte_count: int = 0) -> T:
        if self.is_local:
            return operation()
        return call_with_retries(
            operation,
            description,
            non_retryable=(FileNotFoundError,),
            byte_count=byte_count,
            is_denial_final=not self._has_written,
            should_continue=_should_continue.get(),
        )


@contextmanager
def tolerate_outage(should_continue: Callable[[StorageError], bool]) -> Iterator[None]:
    """In this block, a repository's operations pass `should_continue` to `call_with_retries`."""
    token = _should_continue.set(should_continue)
    try:
        yield
    finally:
        _should_continue.reset(token)


def parse_sequence_number(path: str) -> int:
    return int(path.rpartition("/")[2].partition("-")[0])


def is_newer(path: str | None, other_path: str | None) -> bool:
    """Any checkpoint is newer than none."""
    return bool(path and (not other_path or parse_sequence_number(path) > parse_sequence_number(other_path)))


def is_best_checkpoint(path: str) -> bool:
    return path.endswith(_BEST_SUFFIX)


def list_references(manifest: Manifest) -> set[str]:
    return {*manifest.get("packs", ()), *([manifest["best"]["name"]] if "best" in manifest else [])}


def is_checkpoint_name(name: str) -> bool:
    return bool(_CHECKPOINT_NAME.fullmatch(name))


def get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def get_pack_path(checkpoint_path: str, name: str) -> str:
    """The checkpoints of a training share their packs."""
    return f"{get_parent(checkpoint_path)}/{_PACK_DIRECTORY}/{name}"
