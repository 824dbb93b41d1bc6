"""Reads every byte that a checkpoint refers to, and compares it with its checksum."""

from collections.abc import Iterator
from typing import Any

from .blocks import BlockReader
from .file_index import OnProgress, read_indexes
from .files import read_format_2_file
from .layout import CheckpointRepository
from .manifest import Manifest, is_block_location
from .packs import read_blocks


def verify_checkpoint(repository: CheckpointRepository, path: str, manifest: Manifest, on_progress: OnProgress) -> None:
    """Raise `CorruptionError` for the first difference. Format 1 has no checksums, so nothing of it is read."""
    reader = BlockReader(repository, path, manifest)
    index_locations = manifest.get("indexes") or [
        variant["index"] for variants in manifest.get("entries", {}).values() for variant in variants
    ]
    locations = set(_iterate_locations(reader.read_indexes(index_locations)))
    reader.read_blocks(list(map(list, locations)), lambda _, data: on_progress(len(data)))
    for relative_path, entry in manifest["files"].items() if manifest["format"] == 2 and "files" in manifest else ():
        for chunk in read_format_2_file(repository, path, relative_path, entry):
            on_progress(len(chunk))
    file_locations = [
        *manifest.get("folder", ()),
        *manifest.get("mirror", ()),
        *manifest.get("output", {}).get("indexes", ()),
    ]
    blocks = {
        (block, None)
        for index in read_indexes(repository, path, file_locations)
        for entry in index.entries.values()
        for block in entry.blocks
    }
    read_blocks(repository, path, blocks, lambda data, _: on_progress(len(data)))


def _iterate_locations(value: Any) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, dict) and is_block_location(value.get("bytes")):
        yield tuple(value["bytes"])
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _iterate_locations(child)
