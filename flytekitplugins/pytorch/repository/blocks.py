"""Rank files. Each is a sequence of blocks, which a manifest or an index locates and checksums.

In an object store, a rank file is split into parts of equal size. One request uploads each, so a killed save leaves no
multipart upload.
"""

import json
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import xxhash

from .layout import CheckpointRepository
from .manifest import BlockLocation, CorruptionError, Manifest
from .transfers import map_concurrently

SMALL_BLOCK_BYTES = 16 << 10  # Smaller blocks are at the end of a file, and are read together.
_MAX_REQUEST_BYTES = 4 << 20
_MAX_GAP_BYTES = 256 << 10  # Reading this much takes less time than another request.
_UNSPLIT_PART_SIZE = 1 << 62

type Consumer = Callable[[int, Any], object]  # It gets the index of a location, and that block's verified bytes.


def get_part_name(rank: int, part: int) -> str:
    return f"rank-{rank}.{part}.bin" if part else f"rank-{rank}.bin"


def list_part_names(rank: int, file_size: int, part_size: int) -> list[str]:
    return [get_part_name(rank, part) for part in range(math.ceil(file_size / part_size))]


def _split_range(start: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    """Split it at the multiples of `step`."""
    for boundary in range(start - start % step, end, step):
        yield max(start, boundary), min(end, boundary + step)


def write_rank_file(
    repository: CheckpointRepository,
    checkpoint_path: str,
    rank: int,
    blocks: Sequence[Any],
    part_size: int,
    existing_names: Collection[str] = (),
) -> None:
    """Each part appears atomically, so one of `existing_names` is complete."""
    parts, offset = dict[str, list[memoryview]](), 0
    for block in (memoryview(data) for data in blocks):
        for start, end in _split_range(offset, offset + len(block), part_size):
            parts.setdefault(get_part_name(rank, start // part_size), []).append(block[start - offset : end - offset])
        offset += len(block)
    map_concurrently(
        lambda name: repository.write_atomically(f"{checkpoint_path}/{name}", parts[name]),
        [name for name in parts if name not in existing_names],
    )


@dataclass
class _Request:
    rank: int
    part: int
    start: int  # In the part.
    end: int
    # For each fragment, the index of its block, its offset in that block, and its range in the part.
    fragments: list[tuple[int, int, int, int]] = field(default_factory=list)


class BlockReader:
    """Reads the blocks of one checkpoint from the node's memory or else from its files, and verifies them."""

    def __init__(self, repository: CheckpointRepository, checkpoint_path: str, manifest: Manifest) -> None:
        self._repository, self._checkpoint_path = repository, checkpoint_path
        self._rank_files, self._prefetched = manifest.get("rank_files"), dict[str, bytes]()
        self._extents = {
            digest: extent
            for table in (repository.memory.read_tables() if repository.memory else ())
            if table.path == checkpoint_path
            for digest, extent in table.extents.items()
        }

    def prefetch(self, locations: Sequence[BlockLocation]) -> None:
        with suppress(CorruptionError):  # It matters only if that block is needed.
            self.read_blocks(
                locations, lambda index, data: self._prefetched.update({locations[index][-1]: bytes(data)})
            )

    def read_block(self, location: BlockLocation) -> bytes:
        blocks = []
        self.read_blocks([location], lambda _, data: blocks.append(bytes(data)))
        return blocks[0]

    def read_indexes(self, locations: Iterable[BlockLocation]) -> list[Any]:
        blocks: dict[int, bytes] = {}
        self.read_blocks(list(locations), lambda index, data: blocks.update({index: bytes(data)}))
        try:
            return [json.loads(blocks[index]) for index in sorted(blocks)]
        except ValueError:
            raise CorruptionError("manifest.json refers to an index that is not JSON") from None

    def read_blocks(self, locations: Sequence[BlockLocation], consume: Consumer, is_replicated: bool = False) -> None:
        """Call `consume` for each location, in any thread. With `is_replicated`, other ranks read them too."""
        stored_indexes: dict[tuple[Any, ...], list[int]] = {}
        for index, location in enumerate(locations):
            if (data := self._read_from_memory(location[-1])) is None:
                stored_indexes.setdefault(tuple(location), []).append(index)
            else:
                consume(index, data)
        stored = list(stored_indexes)
        buffers, missing_sizes, lock = dict[int, bytearray](), [size for _, _, size, _ in stored], threading.Lock()
        downloads = self._repository.shared_downloads if is_replicated else None

        def verify_and_consume(block_index: int, data: Any) -> None:
            rank, _, _, expected_digest = stored[block_index]
            if xxhash.xxh3_128_hexdigest(data) != expected_digest:
                raise CorruptionError(f"{get_part_name(rank, 0)} does not match its checksum")
            for index in stored_indexes[stored[block_index]]:
                consume(index, data)

        def run_request(request: _Request) -> None:
            path = f"{self._checkpoint_path}/{(name := get_part_name(request.rank, request.part))}"
            download = partial(self._repository.read_bytes, path, request.start, request.end)
            data = memoryview(downloads.read(str(download.args), download) if downloads else download())
            if len(data) < request.end - request.start:
                raise CorruptionError(f"{name} is missing or truncated")
            for index, offset, start, end in request.fragments:
                fragment, size = data[start - request.start : end - request.start], stored[index][2]
                if len(fragment) == size:
                    verify_and_consume(index, fragment)
                    continue
                with lock:
                    buffer = buffers[index] = buffers.get(index) or bytearray(size)
                    buffer[offset : offset + len(fragment)] = fragment
                    missing_sizes[index] -= len(fragment)
                    is_complete = not missing_sizes[index]
                if is_complete:
                    verify_and_consume(index, buffers.pop(index))

        requests = self._plan_requests(stored)
        first = int(len(requests) * downloads.start_fraction) if downloads else 0
        map_concurrently(run_request, requests[first:] + requests[:first])

    def _read_from_memory(self, digest: str) -> Any:
        if digest in self._prefetched or not (self._repository.memory and digest in self._extents):
            return self._prefetched.get(digest)
        data = self._repository.memory.map(*self._extents[digest])
        return data if xxhash.xxh3_128_hexdigest(data) == digest else None

    def _plan_requests(self, locations: Sequence[tuple[Any, ...]]) -> list[_Request]:
        """Merge neighbors within the cells of a fixed grid, so that ranks with similar needs make equal requests."""
        requests: list[_Request] = []
        for index, (rank, offset, size, _) in sorted(enumerate(locations), key=lambda item: item[1][:2]):
            file_size, part_size = self._get_layout(rank)
            if offset + size > file_size or not size:
                raise CorruptionError(f"{get_part_name(rank, 0)} is missing or truncated")
            cell_size = math.ceil(part_size / math.ceil(part_size / _MAX_REQUEST_BYTES))
            for part_start, part_end in _split_range(offset, offset + size, part_size):
                part, origin = part_start // part_size, part_start - part_start % part_size
                for start, end in _split_range(part_start - origin, part_end - origin, cell_size):
                    last = requests[-1] if requests else None
                    is_same_cell = last and (last.rank, last.part, last.start // cell_size) == (
                        rank,
                        part,
                        start // cell_size,
                    )
                    if not (last and is_same_cell and last.start <= start <= last.end + _MAX_GAP_BYTES):
                        requests.append(last := _Request(rank, part, start, end))
                    last.end = max(last.end, end)
                    last.fragments.append((index, origin + start - offset, start, end))
        return requests

    def _get_layout(self, rank: int) -> tuple[int, int]:
        """Return the size of a rank's file and of its parts."""
        if self._rank_files is None:  # Format 2 records neither.
            return self._unsplit_file_sizes.get(get_part_name(rank, 0), 0), _UNSPLIT_PART_SIZE
        return tuple(self._rank_files[rank]) if rank < len(self._rank_files) else (0, 1)

    @cached_property
    def _unsplit_file_sizes(self) -> dict[str, int]:
        return self._repository.list_file_sizes(self._checkpoint_path)
