"""Reads the files of a `FolderCheckpoints` checkpoint, in any format."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from .file_index import FileIndex, OnProgress, make_index, merge_indexes, read_indexes
from .layout import CheckpointRepository
from .manifest import CorruptionError, Manifest
from .tracked_directory import DirectoryRestoration, TrackedDirectory
from .transfers import MAX_PART_BYTES, map_concurrently


def has_folder(manifest: Manifest) -> bool:
    return "folder" in manifest or (manifest["format"] == 2 and "files" in manifest)


def list_folder_sizes(repository: CheckpointRepository, checkpoint_path: str, manifest: Manifest) -> dict[str, int]:
    if "folder" not in manifest:
        return {path: size for path, (_, size, _) in manifest["files"].items()}
    return merge_indexes(read_indexes(repository, checkpoint_path, manifest["folder"])).file_sizes


def download_folder(
    repository: CheckpointRepository,
    checkpoint_path: str,
    manifest: Manifest,
    directory: Path,
    is_selected: Callable[[str], bool] = lambda _: True,
    on_progress: OnProgress = lambda _: None,
) -> None:
    if "folder" in manifest:
        index = merge_indexes(read_indexes(repository, checkpoint_path, manifest["folder"]))
        index = make_index({path: entry for path, entry in index.entries.items() if is_selected(path)}, [index])
        return download_index(repository, checkpoint_path, index, directory, on_progress)

    def download_file(path: str) -> None:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        with (directory / path).open("wb") as file:
            for chunk in read_format_2_file(repository, checkpoint_path, path, manifest["files"][path]):
                on_progress(file.write(chunk))

    map_concurrently(download_file, filter(is_selected, manifest["files"]))


def download_index(
    repository: CheckpointRepository, checkpoint_path: str, index: FileIndex, directory: Path, on_progress: OnProgress
) -> None:
    restoration = DirectoryRestoration(TrackedDirectory(directory), repository, checkpoint_path, index)
    restoration.download(directory.parent, on_progress=on_progress)
    restoration.install()


def read_format_2_file(
    repository: CheckpointRepository, checkpoint_path: str, path: str, entry: list[Any]
) -> Iterator[bytes]:
    """Yield the chunks of a file that is stored as one object. After the last, raise if its checksum differs."""
    stored_name, size, expected_digest = entry
    source, digest = f"{checkpoint_path}/{stored_name}", xxhash.xxh3_128()
    if repository.get_file_size(source) != size:
        raise CorruptionError(f"{path} is missing or truncated")
    for start in range(0, size, MAX_PART_BYTES):
        digest.update(chunk := repository.read_bytes(source, start, min(size, start + MAX_PART_BYTES)))
        yield chunk
    if digest.hexdigest() != expected_digest:
        raise CorruptionError(f"{path} does not match its checksum")
