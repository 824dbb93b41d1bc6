"""The first rank that needs an input downloads it, and the other ranks of its node wait for that download."""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO


async def download_once(node_directory: Path, key: str, download: Callable[[Path], Awaitable[str]]) -> str:
    """Return the local path of the input `key`. `download` gets a directory for it, and returns that path."""
    directory = node_directory / hashlib.sha256(key.encode()).hexdigest()[:32]
    directory.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".lock").open("a+") as lock_file:
        await _acquire_lock(lock_file)
        lock_file.seek(0)
        if not os.path.exists(path := lock_file.read()):
            lock_file.truncate(0)
            lock_file.write(path := await download(directory))
    return path


async def _acquire_lock(file: IO[str]) -> None:
    """Poll, because blocking the event loop would stop another download, whose lock a peer may be waiting for."""
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            await asyncio.sleep(0.02)
