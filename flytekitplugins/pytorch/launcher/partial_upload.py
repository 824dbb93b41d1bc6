"""Uploads the output files of a failed job, in the time that its pod has left."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..log import log
from ..repository.stamps import scan_directory

_SMALL_FILE_BYTES = 1 << 20
_SMALL_FILE_THREADS = 32
_LARGE_FILE_THREADS = 2  # A file system may read 100 MB of a file into memory.
_POLL_SECONDS = 0.02


def upload_until_deadline(
    directory: Path, filesystem: Any, destination: str, get_deadline: Callable[[bool], float]
) -> None:
    """Upload the smallest files first, so that logs are kept. `get_deadline` is told whether small ones remain."""
    stamps = scan_directory(directory)
    paths = sorted((path for path in stamps if (directory / path).is_file()), key=lambda path: stamps[path].size)

    def upload_files(queue: deque[str]) -> None:
        with suppress(IndexError):  # No file remains.
            while path := queue.popleft():
                try:
                    # Unlike `put`, it treats no name as a glob pattern, and needs no listing.
                    filesystem.put_file(str(directory / path), f"{destination}/{path}")
                except Exception as error:
                    log.warning("Could not upload %s: %r", directory / path, error)

    for is_small, thread_count in ((True, _SMALL_FILE_THREADS), (False, _LARGE_FILE_THREADS)):
        queue = deque(path for path in paths if (stamps[path].size <= _SMALL_FILE_BYTES) == is_small)
        # Daemon threads, because a pool would keep the pod from exiting.
        threads = [
            threading.Thread(target=upload_files, args=(queue,), name="flyte-pytorch-upload", daemon=True)
            for _ in range(min(len(queue), thread_count))
        ]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            if time.monotonic() > get_deadline(is_small):
                queue.clear()
                log.warning(
                    "`shutdown_grace` has expired, so the largest files in `output_folder()` were not uploaded."
                )
                return
            time.sleep(_POLL_SECONDS)
