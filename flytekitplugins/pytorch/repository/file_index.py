"""`FileIndex`: the stored description of one node's directory. docs/files.md describes its keys."""

import json
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from .layout import CheckpointRepository
from .manifest import CorruptionError, is_count, is_pack_name, is_relative_path, matches_schema
from .packs import Block, read_blocks
from .transfers import map_concurrently

type OnProgress = Callable[[int], object]  # It gets a number of bytes.
type IndexLocation = list[str]  # [file name within the checkpoint, XXH3-128 hex digest]

_SCHEMA = {
    "entries": {is_relative_path: (is_count, int, [(is_pack_name, is_count, is_count, str)], str, [int])},
    "packs": {is_pack_name: is_count},
    "deleted": {is_relative_path: int},
    "metadata": dict,
}


class FileEntry(NamedTuple):
    mode: int  # It tells files, directories and links apart.
    mtime_ns: int = 0
    blocks: tuple[Block, ...] = ()
    link_target: str = ""
    origin: tuple[int, ...] = ()  # Who or what changed it last. Each kind of directory defines this.

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)


type FileEntries = dict[str, FileEntry]  # By relative path.


@dataclass
class FileIndex:
    entries: FileEntries = field(default_factory=dict)
    pack_sizes: dict[str, int] = field(default_factory=dict)
    deleted: dict[str, int] = field(default_factory=dict)  # Relative paths, with a number that orders the deletion.
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def file_sizes(self) -> dict[str, int]:
        return {path: entry.size for path, entry in self.entries.items() if stat.S_ISREG(entry.mode)}


def write_index(repository: CheckpointRepository, checkpoint_path: str, name: str, index: FileIndex) -> IndexLocation:
    fields = {"entries": index.entries, "packs": index.pack_sizes, "deleted": index.deleted, "metadata": index.metadata}
    data = json.dumps(fields, separators=(",", ":")).encode()
    repository.write_file(f"{checkpoint_path}/{name}", [data])
    return [name, xxhash.xxh3_128_hexdigest(data)]


def read_indexes(
    repository: CheckpointRepository, checkpoint_path: str, locations: Iterable[IndexLocation]
) -> list[FileIndex]:
    def read_index(location: IndexLocation) -> FileIndex:
        name, expected_digest = location
        data = repository.read_bytes(f"{checkpoint_path}/{name}")
        if xxhash.xxh3_128_hexdigest(data) != expected_digest:
            raise CorruptionError(f"{name} does not match its checksum")
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError):
            fields = None
        if not matches_schema(fields, _SCHEMA):
            raise CorruptionError(f"{name} is not an index of files")
        entries = {
            path: FileEntry(mode, mtime_ns, tuple(Block(*block) for block in blocks), link_target, tuple(origin))
            for path, (mode, mtime_ns, blocks, link_target, origin) in fields["entries"].items()
        }
        return FileIndex(entries, fields["packs"], fields["deleted"], fields["metadata"])

    return map_concurrently(read_index, locations)


def make_index(entries: FileEntries, sources: Iterable[FileIndex]) -> FileIndex:
    """Return an index of `entries`, which come from `sources`. Each entry's parent is a directory in the result."""
    tree: FileEntries = {}
    for path in sorted(entries):
        parents = list_parents(path)
        # Nothing is written through a link, or below what another node holds as a file.
        if all(stat.S_ISDIR(tree[parent].mode) for parent in parents if parent in tree):
            tree |= {parent: FileEntry(stat.S_IFDIR) for parent in parents if parent not in tree}
            tree[path] = entries[path]
    pack_sizes = {name: size for source in sources for name, size in source.pack_sizes.items()}
    return FileIndex(
        tree, {block.pack: pack_sizes.get(block.pack, 0) for entry in tree.values() for block in entry.blocks}
    )


def merge_indexes(indexes: list[FileIndex]) -> FileIndex:
    """Return the files of all nodes. Of several with one path, the first node's is kept."""
    return make_index({path: entry for index in reversed(indexes) for path, entry in index.entries.items()}, indexes)


def list_parents(path: str) -> list[str]:
    parents = []
    while path := posixpath.dirname(path):
        parents.append(path)
    return parents


def download_contents(
    repository: CheckpointRepository,
    checkpoint_path: str,
    entries: Mapping[Path, FileEntry],
    on_progress: OnProgress = lambda _: None,
) -> None:
    """Write each entry's blocks to a new file at its key. `on_progress` gets the size of each block."""

    def write_block(data: memoryview, location: tuple[Path, int]) -> None:
        with open(os.open(location[0], os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(location[1])
            file.write(data)
        on_progress(len(data))

    blocks = []
    for destination, entry in entries.items():
        offset = 0
        for block in entry.blocks:
            blocks.append((block, (destination, offset)))
            offset += block.size
        if not entry.blocks:
            destination.touch()
    read_blocks(repository, checkpoint_path, blocks, write_block)
