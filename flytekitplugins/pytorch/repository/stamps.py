"""`Stamp`: the metadata that tells whether a local file has changed."""

import os
import stat
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CLOCK_TICK_TIMEOUT_SECONDS = 2.5  # The coarsest file systems count in steps of 2 s.


class Stamp(NamedTuple):
    mode: int
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0  # Unlike the modification time, no program can set it.
    inode: int = 0

    @classmethod
    def from_stat(cls, status: os.stat_result) -> "Stamp":
        if stat.S_ISDIR(status.st_mode):
            return cls(stat.S_IFDIR)
        return cls(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


type Stamps = dict[str, Stamp]  # By relative path.


def scan_directory(directory: Path) -> Stamps:
    """Stat each file, subdirectory and link once. A link to a file outside `directory` counts as that file."""
    stamps, prefixes = {}, [""]
    while prefixes:
        prefix = prefixes.pop()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory / prefix) as entries:
            for entry in entries:
                try:
                    is_followed = entry.is_symlink() and _is_external_file(entry.path, directory)
                    status = entry.stat(follow_symlinks=is_followed)
                except FileNotFoundError:  # Another process has deleted it since the listing.
                    continue
                if (file_type := stat.S_IFMT(status.st_mode)) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    stamps[prefix + entry.name] = Stamp.from_stat(status)
                if file_type == stat.S_IFDIR:
                    prefixes.append(f"{prefix}{entry.name}/")
    return stamps


def _is_external_file(link: str, directory: Path) -> bool:
    return os.path.isfile(link) and not Path(link).resolve().is_relative_to(directory.resolve())


def list_relative_paths(directory: Path) -> list[str]:
    """Return what `scan_directory` would find, without a `stat` of each file."""
    prefix_length = len(str(directory)) + 1
    return [
        f"{parent}/{name}"[prefix_length:]
        for parent, subdirectory_names, file_names in os.walk(directory)
        for name in subdirectory_names + file_names
    ]


def delete_unchanged_files(directory: Path, stamps: Stamps, paths: Iterable[str]) -> None:
    """Delete those of `paths` that still have their stamps. Directories stay."""
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            if not stat.S_ISDIR(stamps[path].mode) and stamps[path] == Stamp.from_stat((directory / path).lstat()):
                (directory / path).unlink()


def has_entries(directory: Path) -> bool:
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        return next(entries, None) is not None
    return False


def wait_for_clock_tick(directory: Path, stamps: Iterable[Stamp]) -> None:
    """Wait until the file system's clock has passed `stamps`. Before that, a write could leave a stamp unchanged."""
    newest_time = max((stamp.ctime_ns for stamp in stamps), default=0)
    deadline = time.monotonic() + _CLOCK_TICK_TIMEOUT_SECONDS
    while newest_time and time.monotonic() < deadline:
        with tempfile.TemporaryFile(dir=directory.parent) as probe:
            if os.fstat(probe.fileno()).st_ctime_ns > newest_time:
                return
        time.sleep(0.001)
