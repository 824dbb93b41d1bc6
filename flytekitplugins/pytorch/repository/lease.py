"""`Lease`: lets only one live job write a training in a directory that several executions can name.

Object stores have no common conditional write, so each job writes only its own file, and the file with the highest
generation holds the lease. A renewal can therefore never undo a takeover. Each commit checks the lease first.
"""

import os
import socket
import threading
import time
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..errors import TrainingConflictError
from ..log import log
from ..rank_context import get_rank_context
from ..serialization import JsonModel, json_field
from .layout import CheckpointRepository

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0  # A lease has expired once a contender has seen no renewal for this long.
_MAX_CLOCK_SKEW_SECONDS = 300.0
_POLL_SECONDS = 0.25
_RELEASE_TIMEOUT_SECONDS = 5.0
_ADVICE = "Wait for that job to end, or give this training its own `name` or `folder`."


@dataclass(frozen=True)
class Writer(JsonModel):
    run_id: str = json_field("run_id")
    attempt: int = json_field("attempt")
    round: int = json_field("round")

    def supersedes(self, other: "Writer") -> bool:
        return self.run_id == other.run_id and (self.attempt, self.round) > (other.attempt, other.round)


@dataclass
class _LeaseRecord(JsonModel):
    writer: Writer = json_field("writer")
    token: str = json_field("token")
    machine: str = json_field("machine")  # Equal for processes that can see each other's IDs.
    pid: int = json_field("pid")
    renewal_time: float = json_field("time")
    generation: int = json_field("generation")  # For jobs that start at the same moment, the token decides.


class Lease:
    """It is renewed in the background until `release` is called or the object is collected."""

    def __init__(self, repository: CheckpointRepository, writer: Writer) -> None:
        self._file = file = _LeaseFile(repository, writer)
        file.acquire()
        is_released = threading.Event()
        self._thread = threading.Thread(
            target=file.renew_until, args=(is_released,), name="flyte-pytorch-lease", daemon=True
        )
        self._thread.start()
        self._stop_renewing = weakref.finalize(self, is_released.set)

    def validate(self) -> None:
        self._file.validate()

    def is_held(self) -> bool:
        with suppress(TrainingConflictError):
            self.validate()
            return True
        return False

    def release(self) -> None:
        self._stop_renewing()
        self._thread.join(_RELEASE_TIMEOUT_SECONDS)


class _LeaseFile:
    def __init__(self, repository: CheckpointRepository, writer: Writer) -> None:
        self._repository, self._directory = repository, repository.directories[0]
        root, _, name = self._directory.rpartition("/")
        self._lease_directory = f"{root}/.{name}.leases"  # A training's name cannot start with a dot.
        self._record = _LeaseRecord(writer, uuid.uuid4().hex, _identify_machine(), os.getpid(), 0, 0)
        self._path = f"{self._lease_directory}/{self._record.token}.json"

    def acquire(self) -> None:
        first_holder, deadline = self._read(), time.monotonic() + EXPIRY_SECONDS
        holder = first_holder
        if holder and holder.writer.supersedes(self._record.writer):
            raise self._make_conflict_error(holder)
        if holder and not self._may_take_over(holder):
            log.warning(
                "Another job has written %s. Waiting up to %g s to see if it is alive.", self._directory, EXPIRY_SECONDS
            )
        with get_rank_context().pause_stall_detection():
            while holder and not self._may_take_over(holder) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                if (holder := self._read()) not in (None, first_holder):
                    raise self._make_conflict_error(holder)
        self._record.generation = first_holder.generation + 1 if first_holder else 0
        self._write()
        for path, record in self._read_all().items():
            if record is None or record.generation < self._record.generation:
                self._delete(path)

    def validate(self) -> None:
        if (holder := self._read()) is None or holder.token != self._record.token:
            raise self._make_conflict_error(holder)

    def renew_until(self, is_released: threading.Event) -> None:
        while True:
            is_last = is_released.wait(RENEWAL_SECONDS)
            # After a storage error the lease may expire, which the next commit detects.
            with suppress(Exception):
                if is_last or (holder := self._read()) is None or holder.token != self._record.token:
                    return self._delete(self._path)
                self._write()
            if is_last:
                return

    def _may_take_over(self, holder: _LeaseRecord) -> bool:
        if holder.writer.run_id == self._record.writer.run_id:
            return True
        if holder.machine == self._record.machine and (holder.pid == os.getpid() or not _is_running(holder.pid)):
            return True
        return time.time() - holder.renewal_time > EXPIRY_SECONDS + _MAX_CLOCK_SKEW_SECONDS

    def _read(self) -> _LeaseRecord | None:
        """Return the record of the job that holds the lease."""
        records = filter(None, self._read_all().values())
        return max(records, key=lambda record: (record.generation, record.token), default=None)

    def _read_all(self) -> dict[str, _LeaseRecord | None]:
        names = self._repository.list_names(self._lease_directory)
        paths = [f"{self._lease_directory}/{name}" for name in names if name.endswith(".json")]
        return {path: _parse_record(self._repository.read_json(path)) for path in paths}

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._repository.filesystem.rm_file(path)

    def _write(self) -> None:
        self._record.renewal_time = time.time()
        self._repository.write_atomically(self._path, [str(self._record.to_json()).encode()])

    def _make_conflict_error(self, holder: _LeaseRecord | None) -> TrainingConflictError:
        if holder is None:
            return TrainingConflictError(f"Another job has taken over {self._directory}, or it was deleted. {_ADVICE}")
        if holder.writer.supersedes(self._record.writer):
            return TrainingConflictError(f"A newer attempt of this execution has taken over {self._directory}.")
        return TrainingConflictError(
            f"Another live job (run_id={holder.writer.run_id}) is writing {self._directory}. {_ADVICE}"
        )


def _parse_record(stored: Any) -> _LeaseRecord | None:
    with suppress(LookupError, TypeError, ValueError):  # A damaged lease protects nothing.
        return _LeaseRecord.from_dict(stored) if stored else None
    return None


def _identify_machine() -> str:
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace.readlink() if namespace.exists() else ''}"


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess, ValueError):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
