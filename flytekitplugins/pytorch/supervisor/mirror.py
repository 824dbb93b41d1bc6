"""`NodeMirror`: restores one node's persistent directory, watches it, and uploads its part of each generation."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import StorageError
from ..log import log
from ..node_paths import NodePaths
from ..repository.file_index import FileIndex, write_index
from ..repository.generations import NodeUpload, read_generation
from ..repository.layout import CheckpointRepository, get_parent, parse_sequence_number
from ..repository.manifest import CorruptionError
from ..repository.mirror_handshake import MirrorHandshake
from ..repository.packs import StagingPackWriter
from ..repository.tracked_directory import Capture, DirectoryRestoration, TrackedDirectory
from ..repository.write_watcher import WriteWatcher
from .messages import Ending, MirrorRequest, MirrorStatus

_MAX_POLL_SECONDS = 1.0
_POLL_INTERVAL_PER_SCAN = 20  # Scans take at most 5% of one CPU.
# In quiet periods.
_LOG_UPLOAD_INTERVAL = 3
_WARNING_DELAY = 30
_install_lock = threading.Lock()  # The previous round's mirror may still be running.


class NodeMirror:
    """It lasts for one round and works in a thread, so no method blocks."""

    def __init__(self, paths: NodePaths, node_rank: int, get_filesystem: Callable[[str], Any]) -> None:
        self._status, self._is_uploading = MirrorStatus(), False
        self._paths, self._node_rank, self._get_filesystem = paths, node_rank, get_filesystem
        self._handshake, self._tracked = MirrorHandshake(paths), TrackedDirectory(paths.persistent)
        self._quiet_seconds = self._handshake.read_request() or 0.0
        self._request, self._wakeup, self._is_closed = MirrorRequest(), threading.Event(), False
        self._ending, self._interruption_time = Ending.NONE, math.inf
        self._write_time = self._upload_time = -math.inf
        self._unstored_since: float | None = None
        self._stored_write_count, self._has_warned, self._is_upload_unconfirmed = 0, False, False
        self._pending: tuple[str, Capture, int] | None = None  # With its path and write count, until it is committed.
        self._writer: StagingPackWriter | None = None
        threading.Thread(target=self._run, name="flyte-pytorch-mirror", daemon=True).start()

    @property
    def status(self) -> MirrorStatus:
        """An ending is reported at once during an upload, so that the leader can bound its wait for that."""
        return replace(self._status, ending=self._ending) if self._is_uploading else self._status

    def apply_request(self, request: MirrorRequest) -> None:
        if request.is_interrupted:
            self.record_interruption()
        if request != self._request:
            self._request = request
            self._wakeup.set()

    def record_interruption(self) -> None:
        """From now on, the absence of writes does not show that a save is complete."""
        self._interruption_time = min(self._interruption_time, time.monotonic())

    def record_ending(self, has_returned: bool) -> None:
        """Call this once all of the node's ranks have exited."""
        is_clean = self._handshake.have_ranks_exited_cleanly()
        self._ending = Ending.RETURNED if has_returned else Ending.CLEAN if is_clean else Ending.ABRUPT
        self._wakeup.set()

    @property
    def is_finished(self) -> bool:
        return self._is_closed or self._request.is_finished or not self.status.is_restored

    def close(self) -> None:
        self._is_closed = True
        self._wakeup.set()
        if writer := self._writer:
            writer.discard()  # This ends its upload, which would keep the process from exiting.

    def _run(self) -> None:
        try:
            self._handshake.acknowledge()
            while not (self._is_closed or self._request.base_path is not None or self._request.base_error):
                self._wait(_MAX_POLL_SECONDS)
            if self._restore():
                self._watch()
        except Exception as error:
            if not self._is_closed:
                log.warning("The persistent directory is no longer mirrored in this round: %r", error)
            self.close()

    def _wait(self, seconds: float) -> None:
        self._wakeup.wait(seconds)
        self._wakeup.clear()

    def _open_repository(self, path: str) -> CheckpointRepository:
        return CheckpointRepository(self._get_filesystem(path), [get_parent(path)])

    def _restore(self) -> bool:
        request = self._request
        message, is_retryable, path = request.base_error, request.is_error_retryable, request.base_path or ""
        try:
            if not message:
                self._install(path)
        except Exception as error:
            message, is_retryable = describe_restore_error(error, path)
        if not self._is_closed:
            self._watcher = WriteWatcher(self._paths.persistent, self._handshake.list_rank_pids)
            self._status = MirrorStatus(is_restored=not message)
            self._handshake.write_reply(message, is_retryable)
        return not (message or self._is_closed)

    def _install(self, path: str) -> None:
        repository = self._open_repository(path or str(self._paths.root))
        index = read_generation(repository, path, repository.read_manifest(path)) if path else FileIndex()
        restoration = DirectoryRestoration(self._tracked, repository, path, index)
        restoration.download(self._paths.scratch)
        with _install_lock:
            if not self._is_closed:
                restoration.install()

    def _watch(self) -> None:
        answered_path, upload = "", None
        while not self._is_closed:
            request = self._request
            if self._pending and self._pending[0] == request.committed_path:
                _, self._tracked.stored, self._stored_write_count = self._pending
                self._pending = self._unstored_since = None
                self._is_upload_unconfirmed = False
            if request.path != answered_path and self._node_rank in request.write_counts:
                self._is_uploading = True
                answered_path, upload = request.path, self._upload(request.path, request.write_counts[self._node_rank])
            ending, start_time = self._ending, time.monotonic()  # Read first, so that the poll sees the last write.
            self._poll()
            scan_seconds = time.monotonic() - start_time
            self._is_uploading = False
            self._status = replace(self._make_status(ending), answered_path=answered_path, upload=upload)
            self._wait(max(min(_MAX_POLL_SECONDS, self._quiet_seconds / 5), _POLL_INTERVAL_PER_SCAN * scan_seconds))

    def _poll(self) -> None:
        if not self._watcher.poll():
            return
        self._write_time = now = time.monotonic()
        self._unstored_since = self._unstored_since or now
        if now - self._unstored_since > _WARNING_DELAY * self._quiet_seconds and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The persistent directory has not been mirrored for %.0f s, because it keeps changing, last in %r. "
                "Write that file elsewhere, or pass a shorter `quiet_period` than %g s.",
                now - self._unstored_since,
                self._watcher.last_written_path,
                self._quiet_seconds,
            )

    def _make_status(self, ending: Ending) -> MirrorStatus:
        watcher, now = self._watcher, time.monotonic()
        has_writes = watcher.write_count != self._stored_write_count
        # An upload that was not committed is repeated after one quiet period.
        delay = self._quiet_seconds * (self._is_upload_unconfirmed if has_writes else _LOG_UPLOAD_INTERVAL)
        return MirrorStatus(
            is_restored=True,
            write_count=watcher.write_count,
            is_quiet=min(now, self._interruption_time) - self._write_time >= self._quiet_seconds,
            is_due=(has_writes or watcher.stamps != self._tracked.stored.stamps)
            and (ending is not Ending.NONE or now - self._upload_time >= delay),
            has_written_file=watcher.has_written_file,
            is_interrupted=self._interruption_time < math.inf,
            ending=ending,
        )

    def _upload(self, path: str, write_count: int) -> NodeUpload | None:
        """Return None unless the directory is still as it was when the leader saw `write_count`."""
        number, stored = parse_sequence_number(path), self._tracked.stored.index
        writer = self._writer = StagingPackWriter(number, self._paths.scratch)
        try:
            self._poll()
            if self._watcher.write_count != write_count:
                return None
            self._is_upload_unconfirmed = True
            capture = self._tracked.capture(writer, (number,))
            self._poll()
            if self._watcher.write_count != write_count:
                return None
            known_paths = dict.fromkeys([*stored.entries, *self._watcher.seen_directories], number) | stored.deleted
            capture.index.deleted = {name: item for name, item in known_paths.items() if name not in capture.stamps}
            repository = self._open_repository(path)
            writer.upload(repository, path)
            location = write_index(repository, path, f"mirror-{self._node_rank}.json", capture.index)
            self._pending = (path, capture, write_count)
            return NodeUpload(location, list(capture.index.pack_sizes))
        except Exception as error:
            if not self._is_closed:
                log.warning("The persistent directory could not be mirrored, and will be tried again: %r", error)
            return None
        finally:
            writer.discard()
            self._upload_time = time.monotonic()


def describe_restore_error(error: Exception, path: str) -> tuple[str, bool]:
    """Return the message for the ranks, and whether a retry may succeed."""
    advice = " Delete its manifest.json to use the generation before it." * isinstance(error, CorruptionError)
    message = f"Could not restore the persistent directory{f' from {path}' * bool(path)}: {error}.{advice}"
    return message, isinstance(error, StorageError)
