"""How `flyte.io.File` and `Dir` behave in a rank. The SDK has no extension point for their transfers."""

import functools
import os
import uuid
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flyte import storage
from flyte.io import Dir, File
from flyte.models import RawDataPath
from flyte.syncify import syncify

from ..launcher.output_directories import Upload
from ..launcher.returned_files import ReturnedFiles, find_instances
from ..launcher.shared_downloads import download_once


class UniqueRawDataPath(RawDataPath):
    """The SDK draws names from the global generator. Ranks with one seed would overwrite each other's files."""

    def get_random_remote_path(self, file_name: str | None = None) -> str:
        path = storage.join(self.path, uuid.uuid4().hex, *filter(None, [file_name]))
        if not storage.is_remote(path):
            os.makedirs(os.path.dirname(path := os.path.abspath(path.removeprefix("file://"))), exist_ok=True)
        return path


def list_paths(value: Any) -> list[File | Dir]:
    return list(find_instances(value, (File, Dir)))


def _is_within(path: str, roots: Collection[str]) -> bool:
    return path in roots or any(path[:index] in roots for index, character in enumerate(path) if character == "/")


def share_downloads(input_paths: Collection[str], node_directory: Path, round: int) -> None:
    """Make a node download each input once. Other remote files may change, and are not shared."""
    call_counts = Counter[str]()

    def patch(path_class: Any) -> None:
        download, download_sync = path_class.download, path_class.download_sync

        def is_shared(item: File | Dir) -> bool:
            return storage.is_remote(item.path) and _is_within(item.path, input_paths)

        @functools.wraps(download)
        async def download_shared(item: File | Dir, local_path: str | Path | None = None) -> str:
            if not is_shared(item):
                return await download(item, local_path)
            key = item.path
            if local_path is not None:  # The program may change that copy, and then ask for a fresh one.
                call_counts[key := f"{key} to {os.path.abspath(local_path)} in round {round}"] += 1
                key += f", call {call_counts[key]}"
            name = Path(item.path).name
            return await download_once(node_directory, key, lambda root: download(item, local_path or root / name))

        @functools.wraps(download_sync)
        def download_shared_sync(item: File | Dir, local_path: str | Path | None = None) -> str:
            return (syncify(download_shared) if is_shared(item) else download_sync)(item, local_path)

        path_class.download, path_class.download_sync = download_shared, download_shared_sync

    patch(File)
    patch(Dir)


def defer_uploads_of_output_directory(returned_files: ReturnedFiles) -> None:
    """Make `from_local` refer to a directory in `output_folder()`, or to a file that another rank writes there.

    An upload at that moment would lack the files of the other ranks.
    """

    def refer(
        path_class: Any,
        local_path: Any,
        remote_destination: str | None = None,
        dir_cache_key: Any = None,
        *_: Any,
        **__: Any,
    ) -> Any:
        source = Path(local_path).resolve()
        if not returned_files.is_in_output_directory(source) or remote_destination or source.is_file():
            return None
        return path_class(path=str(source), hash=dir_cache_key if isinstance(dir_cache_key, str) else None)

    def patch(path_class: Any) -> None:
        upload, upload_sync = path_class.from_local.__func__, path_class.from_local_sync.__func__

        @functools.wraps(upload)
        async def from_local(*args: Any, **kwargs: Any) -> Any:
            return refer(*args, **kwargs) or await upload(*args, **kwargs)

        @functools.wraps(upload_sync)
        def from_local_sync(*args: Any, **kwargs: Any) -> Any:
            return refer(*args, **kwargs) or upload_sync(*args, **kwargs)

        path_class.from_local, path_class.from_local_sync = classmethod(from_local), classmethod(from_local_sync)

    patch(File)
    patch(Dir)


def relocate_local_paths(
    value: Any, input_paths: Collection[str], returned_files: ReturnedFiles, raw_data: RawDataPath | None
) -> None:
    """Point the local files and directories in `value` to where they will be stored. A local run has no `raw_data`."""
    for item in list_paths(value):
        is_directory = isinstance(item, Dir)
        if "://" in item.path or _is_within(item.path, input_paths) or getattr(item, "is_empty", False):
            continue
        source = Path(item.path).resolve()
        if is_directory:
            returned_files.create_if_missing(source)
        if raw_data or returned_files.is_in_output_directory(source):
            destination = raw_data.get_random_remote_path(source.name) if raw_data else str(source)
            item.path = returned_files.add_upload(source, destination, may_change_destination=True)
        else:
            item.path = returned_files.preserve(source, os.path.abspath(item.path))
            returned_files.uploads.append(Upload(item.path, item.path))  # It only has to exist.
