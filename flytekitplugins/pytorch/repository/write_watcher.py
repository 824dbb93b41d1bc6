"""`WriteWatcher`: tells a script's saves from its logs, by polling the directory that both are written to."""

import os
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from .stamps import Stamp, scan_directory

# A file that stays open with mode "w" and grows is either a log or an unfinished save. Only its name can tell.
_LOG_NAME = re.compile(r"\.(log|txt|csv|tsv|jsonl|ndjson|out|err|wandb)$|tfevents[^/]*$|(^|/)(log|stdout|stderr)$")
_COMPARED_BYTES = 256


class WriteWatcher:
    """An append leaves the earlier bytes of a file as they were. Every other change is a write."""

    def __init__(self, directory: Path, list_writer_pids: Callable[[], Iterable[int]] = list) -> None:
        """The open files of those processes and of their descendants are checked."""
        self._list_writer_pids = list_writer_pids
        self._directory, self.stamps = directory, scan_directory(directory)
        self.write_count = 0  # Of the polls that have found a write.
        self.last_written_path = ""
        self._saved_paths: set[str] = set()  # The written files, apart from logs.
        self.seen_directories: set[str] = set()
        self._edges: dict[str, bytes] = {}  # The first and last bytes of each file that has changed.
        self._unfinished_paths: set[str] = set()

    @property
    def has_written_file(self) -> bool:
        return bool(self._saved_paths)

    def poll(self) -> bool:
        """Return whether there has been a write since the previous call, or a file is still being written."""
        previous_stamps, self.stamps = self.stamps, scan_directory(self._directory)
        stamps = self.stamps
        changed_paths = {path for path, stamp in stamps.items() if previous_stamps.get(path) != stamp}
        changed_files = {path for path in changed_paths if stat.S_ISREG(stamps[path].mode)}
        deleted_paths = previous_stamps.keys() - stamps.keys()
        self.seen_directories |= {path for path in changed_paths if stat.S_ISDIR(stamps[path].mode)}
        appended_paths = {path for path in changed_files if self._is_append(path, previous_stamps.get(path))}
        candidates = {path for path in changed_files | self._unfinished_paths if not _LOG_NAME.search(path)}
        unfinished_paths = candidates & self._list_open_paths() if candidates else set()
        written_paths = changed_paths - appended_paths | deleted_paths | self._unfinished_paths | unfinished_paths
        self._unfinished_paths = unfinished_paths
        for path in deleted_paths:
            self._edges.pop(path, None)
        self._edges |= {path: self._read_edges(path, stamps[path].size) for path in changed_files}
        if written_paths:
            self.write_count, self.last_written_path = self.write_count + 1, max(written_paths)
        rewritten_paths = {path for path in changed_files if path in previous_stamps and previous_stamps[path].size}
        self._saved_paths = self._saved_paths - appended_paths | written_paths & (candidates | rewritten_paths)
        return bool(written_paths)

    def _is_append(self, path: str, previous: Stamp | None) -> bool:
        stamp = self.stamps[path]
        if previous is None or previous.inode != stamp.inode or previous.size >= stamp.size:
            return False
        if path not in self._edges or not previous.size:
            return bool(_LOG_NAME.search(path))
        return self._read_edges(path, previous.size) == self._edges[path]

    def _read_edges(self, path: str, size: int) -> bytes:
        with suppress(OSError), (self._directory / path).open("rb", buffering=0) as file:
            length = min(size, _COMPARED_BYTES)
            return os.pread(file.fileno(), length, 0) + os.pread(file.fileno(), length, size - length)
        return b""

    def _list_open_paths(self) -> set[str]:
        """Return the files that a process has open for writing, unless it only appends."""
        prefix, paths, processes = f"{self._directory.resolve()}/", set(), []
        for pid in self._list_writer_pids():
            with suppress(psutil.Error):
                processes += [process := psutil.Process(pid), *process.children(recursive=True)]
        for process in processes:
            with suppress(psutil.Error):
                paths |= {
                    file.path.removeprefix(prefix)
                    for file in process.open_files()
                    if file.path.startswith(prefix) and getattr(file, "mode", "w") in ("w", "r+", "w+")
                }
        return paths
