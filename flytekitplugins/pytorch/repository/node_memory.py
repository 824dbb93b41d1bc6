"""`NodeMemory`: memory that a node's ranks share. It belongs to their supervisor, so it outlives a round.

It is one sparse anonymous file, which counts towards the cgroup's limit, but not towards the size of /dev/shm. The
kernel frees it with the last process that uses it. Small files in the node's directory say what it holds.
"""

import ctypes
import fcntl
import itertools
import json
import mmap
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from ..node_paths import NodePaths, replace_text

BUFFER_BYTES = 1 << 40
REGION_BYTES = 4 * BUFFER_BYTES
_FILE_BYTES = 1 << 62
_MFD_CLOEXEC = 1
_PUNCH_HOLE_MODE = 0b11  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


@dataclass
class SnapshotTable:
    """One rank's share of a checkpoint. It is written after the bytes, and deleted before they are overwritten."""

    path: str  # The checkpoint's path in the store, where it may not be committed yet.
    rank: int
    world_size: int
    extents: dict[str, tuple[int, int]]  # By digest, the offset and size of each block that this rank holds.
    file_digests: list[str]  # The blocks of this rank's file, in order.
    part_size: int
    commit: dict[str, Any] | None  # In rank 0, a serialized `Commit`.


class NodeMemory:
    def __init__(self, directory: Path, descriptor: int) -> None:
        self._directory, self._descriptor = directory, descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False

    @classmethod
    @contextmanager
    def create(cls, paths: NodePaths) -> Iterator[Self | None]:
        """A supervisor calls this. It yields None where the system has no such memory."""
        # Python's own `memfd_create` is missing from builds for an old glibc.
        create_file = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
        descriptor, memory = create_file(b"flyte-pytorch-snapshots", _MFD_CLOEXEC) if create_file else -1, None
        with suppress(OSError):
            os.fstat(descriptor)
            created = cls(paths.snapshots, descriptor)
            os.ftruncate(descriptor, _FILE_BYTES)
            created.free(0)  # Some sandboxes cannot.
            paths.snapshots.mkdir(parents=True)
            (paths.snapshots / "memory-path").write_text(f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}")
            memory = created
        try:
            yield memory
        finally:
            shutil.rmtree(paths.snapshots, ignore_errors=True)
            if memory:
                memory.free(0, _FILE_BYTES)  # A fork of this process may still have the file open.
                memory._descriptor = -1
                memory._close()

    @classmethod
    def open(cls, paths: NodePaths | None) -> Self | None:
        """A rank calls this. It returns None without a supervisor."""
        with suppress(OSError):
            if paths:
                return cls(paths.snapshots, os.open((paths.snapshots / "memory-path").read_text(), os.O_RDWR))
        return None

    def allocate_region(self, name: str) -> int:
        """Return the offset of `REGION_BYTES` that belong to `name`, in every round."""
        digest = xxhash.xxh3_128_hexdigest(os.fsencode(name))
        for region in itertools.count(0, REGION_BYTES):
            with suppress(FileExistsError):
                (self._directory / f"{region}.region").symlink_to(digest)
            if os.readlink(self._directory / f"{region}.region") == digest:
                break
        return region

    def map(self, offset: int, size: int, is_writable: bool = False) -> memoryview:
        padding, writes = offset % mmap.ALLOCATIONGRANULARITY, mmap.PROT_WRITE * is_writable
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        pages = mmap.mmap(self._descriptor, padding + size, flags, mmap.PROT_READ | writes, offset=offset - padding)
        return memoryview(pages)[padding:]

    def map_rank_file(self, table: SnapshotTable) -> list[memoryview]:
        """Return its blocks. Each buffer is mapped once, because a mapping holds a file descriptor."""
        extents = [table.extents[digest] for digest in table.file_digests]
        ends = {offset // BUFFER_BYTES: offset % BUFFER_BYTES + size for offset, size in sorted(extents)}
        buffers = {index: self.map(index * BUFFER_BYTES, end) for index, end in ends.items()}
        return [buffers[offset // BUFFER_BYTES][offset % BUFFER_BYTES :][:size] for offset, size in extents]

    def write(self, offset: int, data: Any) -> None:
        remaining = memoryview(data)
        while remaining:
            count = os.pwrite(self._descriptor, remaining, offset)
            offset, remaining = offset + count, remaining[count:]

    def free(self, offset: int, size: int = REGION_BYTES) -> None:
        fallocate = ctypes.CDLL(None, use_errno=True).fallocate
        if fallocate(self._descriptor, _PUNCH_HOLE_MODE, ctypes.c_int64(offset), ctypes.c_int64(size)):
            raise OSError(ctypes.get_errno(), "Could not free a snapshot's memory.")

    def free_unlisted_regions(self) -> None:
        """Call this when no rank runs. It frees incomplete snapshots, and those for which there is no room."""
        for link in self._directory.glob("*.region"):
            if not link.with_suffix(".json").exists():
                self.free(int(link.stem))
        shutil.rmtree(self._directory / "downloads", ignore_errors=True)

    def write_table(self, region: int, table: SnapshotTable) -> None:
        replace_text(self._directory / f"{region}.json", json.dumps(vars(table)))

    def delete_table(self, region: int) -> None:
        (self._directory / f"{region}.json").unlink(missing_ok=True)

    def read_table(self, region: int) -> SnapshotTable | None:
        with suppress(FileNotFoundError):
            return SnapshotTable(**json.loads((self._directory / f"{region}.json").read_text()))
        return None

    def read_tables(self) -> list[SnapshotTable]:
        return list(filter(None, (self.read_table(int(path.stem)) for path in self._directory.glob("[0-9]*.json"))))

    @contextmanager
    def share_downloads(self, local_rank: int, local_rank_count: int) -> Iterator["SharedDownloads"]:
        """No rank of the node may still be reading when one leaves the block."""
        (directory := self._directory / "downloads").mkdir(exist_ok=True)
        region = self.allocate_region(f"downloads {local_rank}")
        downloads = SharedDownloads(self, directory, region, local_rank / local_rank_count)
        try:
            yield downloads
        finally:
            for path in downloads.lock_paths:
                path.unlink(missing_ok=True)
            self.free(region)


class SharedDownloads:
    """The first rank that needs a range downloads it into the node's memory. A lock file holds its extent."""

    def __init__(self, memory: NodeMemory, directory: Path, region: int, start_fraction: float) -> None:
        """Each rank begins at its own `start_fraction` of a list of ranges, so that all download at once."""
        self._memory, self._directory, self._free_offset = memory, directory, region
        self._lock, self.lock_paths, self.start_fraction = threading.Lock(), list[Path](), start_fraction

    def read(self, name: str, download: Callable[[], bytes]) -> bytes | memoryview:
        path = self._directory / xxhash.xxh3_128_hexdigest(os.fsencode(name))
        with path.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # The holder's download has a timeout.
            try:
                file.seek(0)
                if extent := file.read():
                    return self._memory.map(*json.loads(extent))
                self.lock_paths.append(path)
                if data := download():
                    with self._lock:
                        offset, self._free_offset = self._free_offset, self._free_offset + len(data)
                    self._memory.write(offset, data)
                    print([offset, len(data)], file=file, flush=True)
                return data
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not release it in a fork.
