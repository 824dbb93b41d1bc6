"""Packs: the objects that hold the blocks of stored files. Many small files share one, and a large file has many."""

import contextvars
import shutil
import tempfile
import threading
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from .layout import CheckpointRepository, get_pack_path
from .manifest import CorruptionError
from .transfers import MAX_CONCURRENT_TRANSFERS, MAX_PART_BYTES, map_concurrently

BLOCK_BYTES = 4 << 20
PACK_BYTES = MAX_PART_BYTES


class Block(NamedTuple):
    pack: str
    offset: int
    size: int
    digest: str  # XXH3-128, in hex.


class PackWriter(ABC):
    def __init__(self, sequence_number: int) -> None:
        """`sequence_number` is at most that of the checkpoint which will refer to the packs."""
        self.pack_sizes: dict[str, int] = {}
        self._name_prefix = f"{sequence_number}-{uuid.uuid4().hex[:8]}"
        self._buffers: list[bytes] = []
        self._size = 0

    @property
    def _name(self) -> str:
        return f"{self._name_prefix}-{len(self.pack_sizes)}"

    def add_block(self, data: bytes, digest: str) -> Block:
        if self._size + len(data) > PACK_BYTES:
            self.end_pack()
        block = Block(self._name, self._size, len(data), digest)
        self._buffers.append(data)
        self._size += len(data)
        return block

    def end_pack(self) -> None:
        if self._buffers:
            self._store(self._name, self._buffers)
            self.pack_sizes[self._name], self._buffers, self._size = self._size, [], 0

    @abstractmethod
    def _store(self, name: str, buffers: list[bytes]) -> None: ...


class StagingPackWriter(PackWriter):
    """Writes packs to the local disk, so that the files may change during the upload."""

    def __init__(self, sequence_number: int, scratch_directory: Path) -> None:
        super().__init__(sequence_number)
        self._scratch_directory = scratch_directory
        self._directory: Path | None = None

    def _store(self, name: str, buffers: list[bytes]) -> None:
        self._directory = self._directory or make_staging_directory(self._scratch_directory)
        with (self._directory / name).open("wb") as file:
            file.writelines(buffers)

    def upload(self, repository: CheckpointRepository, checkpoint_path: str) -> None:
        def upload_pack(path: Path) -> None:
            repository.write_file(get_pack_path(checkpoint_path, path.name), [path.read_bytes()])
            path.unlink()

        if self._directory:
            map_concurrently(upload_pack, list(self._directory.iterdir()))
        self.discard()

    def discard(self) -> None:
        if directory := self._directory:
            shutil.rmtree(directory, ignore_errors=True)
        self._directory = None


class StreamingPackWriter(PackWriter):
    """Uploads each pack from memory. It needs no disk space, but the files must not change meanwhile."""

    def __init__(self, sequence_number: int, repository: CheckpointRepository, checkpoint_path: str) -> None:
        super().__init__(sequence_number)
        self._repository, self._checkpoint_path = repository, checkpoint_path
        self._pool = ThreadPoolExecutor(MAX_CONCURRENT_TRANSFERS)
        self._free_slots = threading.Semaphore(MAX_CONCURRENT_TRANSFERS)
        self._uploads: list[Future[None]] = []

    def _store(self, name: str, buffers: list[bytes]) -> None:
        self._free_slots.acquire()
        self._uploads = [upload for upload in self._uploads if not upload.done() or upload.result()]  # It may raise.
        path = get_pack_path(self._checkpoint_path, name)
        upload = self._pool.submit(contextvars.copy_context().run, self._repository.write_file, path, buffers)
        upload.add_done_callback(lambda _: self._free_slots.release())
        self._uploads.append(upload)

    def wait(self) -> None:
        """Return once all packs are in the repository."""
        self._pool.shutdown()
        for upload in self._uploads:
            upload.result()


def make_staging_directory(scratch_directory: Path) -> Path:
    scratch_directory.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="staging-", dir=scratch_directory))


def read_blocks[Tag](
    repository: CheckpointRepository,
    checkpoint_path: str,
    blocks: Iterable[tuple[Block, Tag]],
    consume: Callable[[memoryview, Tag], object],
) -> None:
    """Pass each verified block and its tag to `consume`, in several threads. One request reads a pack's blocks."""
    blocks_by_pack = defaultdict(list)
    for block, tag in blocks:
        blocks_by_pack[block.pack].append((block, tag))

    def read_pack(name: str) -> None:
        start = min(block.offset for block, _ in blocks_by_pack[name])
        end = max(block.offset + block.size for block, _ in blocks_by_pack[name])
        path = get_pack_path(checkpoint_path, name)
        if (repository.get_file_size(path) or 0) < end:
            raise CorruptionError(f"the pack {name} is missing or truncated")
        data = memoryview(repository.read_bytes(path, start, end))
        for block, tag in blocks_by_pack[name]:
            block_data = data[block.offset - start :][: block.size]
            if xxhash.xxh3_128_hexdigest(block_data) != block.digest:
                raise CorruptionError(f"the pack {name} does not match its checksum")
            consume(block_data, tag)

    map_concurrently(read_pack, blocks_by_pack)
