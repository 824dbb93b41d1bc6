"""The SDK's file system for object stores, which is built on obstore, with the behavior that fsspec specifies."""

import functools
from typing import Any

from flyte import storage
from obstore.fsspec import FsspecStore


class _Corrections:
    def _split_path(self, path: str) -> tuple[str, str]:
        """obstore parses a path as a URL, and so drops all after a "#" or a "?"."""
        bucket, _, key = path.rpartition("://")[2].partition("/")
        return bucket, key

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        """obstore rejects an empty range."""
        if end is not None and start == end:
            return b""
        return await super()._cat_file(path, start, end, **options)  # type: ignore[misc]

    async def _pipe_file(self, path: str, value: bytes, **_: Any) -> None:
        """obstore would start a multipart upload, which a killed process leaves behind."""
        bucket, key = self._split_path(path)
        await self._construct_store(bucket).put_async(key, value, use_multipart=False)  # type: ignore[attr-defined]


@functools.cache
def _correct_class(filesystem_class: type) -> type:
    return type(filesystem_class.__name__, (_Corrections, filesystem_class), {})


def get_filesystem(url: str) -> Any:
    filesystem_class: Any = type(filesystem := storage.get_underlying_filesystem(path=url))
    if not isinstance(filesystem, FsspecStore):
        return filesystem
    return _correct_class(filesystem_class)(**filesystem.storage_options)
