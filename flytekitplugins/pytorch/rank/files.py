"""The files through which a rank and its supervisor communicate.

They are in a private directory, and survive a crash.
"""

import json
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..diagnostics.process_result import ProcessResult
from ..job_context import ReportTabs
from ..report.metrics import Metrics
from ..world import World
from . import exceptions

_RESERVED_BYTES = 64 << 10


@dataclass(frozen=True)
class RankSpec:
    """Everything that a rank gets from its supervisor, apart from the fork server's environment."""

    world: World
    env: dict[str, str]
    pickled_function: bytes  # A `RankFunction`.
    working_directory: str
    sys_path: list[str]
    argv: list[str]
    round_start_time: float  # On this machine's monotonic clock.


@dataclass
class RankFiles:
    """One rank's files in one round. The supervisor writes the spec, and the rank writes all other files."""

    directory: Path
    _metrics_index: int = 0  # The number of metrics files that this process has written, or has read.

    @classmethod
    def for_rank(cls, job_directory: Path, round: int, rank: int) -> Self:
        return cls(job_directory / f"round-{round}" / f"rank-{rank}")

    @property
    def torchelastic_error_path(self) -> Path:
        """The file that torch's `@record` writes. The plugin does not read it."""
        return self.directory / "error.json"

    @property
    def debugger_lock_path(self) -> Path:
        """The lock file that all ranks of the round share."""
        return self.directory.parent / "debugger"

    def write_spec(self, spec: RankSpec) -> None:
        self.directory.mkdir(parents=True)
        self._write("spec", pickle.dumps(spec))
        for name in ("result", "result-exception"):  # Preallocated, so that a rank can report a full disk.
            self._get_temporary_path(name).write_bytes(bytes(_RESERVED_BYTES))

    def read_spec(self) -> RankSpec:
        return pickle.loads(self._read("spec"))

    def write_result(self, result: ProcessResult, error: BaseException | None, is_handling: bool = False) -> None:
        """Write how the rank ended or, with `is_handling`, an exception that it has been handling for a while."""
        name = "handling" if is_handling else "result"
        if error is not None:
            with suppress(OSError):  # A full disk must not replace the error that it caused.
                self._write(f"{name}-exception", exceptions.pickle_exception(error))
        self._write(name, str(result.to_json()).encode())

    def read_result(self, is_handling: bool = False) -> ProcessResult | None:
        data = self._read("handling" if is_handling else "result")
        return ProcessResult.from_json(data) if data else None

    def delete_handled_exception(self) -> None:
        (self.directory / "handling").unlink()

    def read_exception(self) -> BaseException | None:
        """Return the exception that ended the rank, or else the one that it was handling."""
        return exceptions.unpickle_exception(self._read("result-exception") or self._read("handling-exception"))

    def open_stack_dumps(self) -> int:
        return os.open(self.directory / "stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def read_stack_dumps(self) -> str:
        return self._read("stack").decode(errors="replace")

    def clear_stack_dumps(self) -> None:
        with suppress(FileNotFoundError):
            os.truncate(self.directory / "stack", 0)

    def open_crash_dump(self) -> int:
        return os.open(self.directory / "crash", os.O_WRONLY | os.O_CREAT)

    def read_crash_dump(self) -> str:
        return self._read("crash").decode(errors="replace")

    def mark_progress(self) -> None:
        (self.directory / "progress").touch()

    def read_progress_mark(self) -> float:
        """Return a number that changes whenever the rank makes progress."""
        try:
            return (self.directory / "progress").stat().st_mtime
        except FileNotFoundError:
            return 0

    def write_collectives(self, counts: dict[str, int]) -> None:
        self._write("collectives", json.dumps(counts).encode())

    def read_collectives(self) -> dict[str, int]:
        """Return the number of collectives that the rank had started in each group, at most 0.5 s ago."""
        return json.loads(self._read("collectives") or "{}")

    def write_metrics(self, metrics: Metrics) -> None:
        self._write(f"metrics-{self._metrics_index}", str(metrics.to_json()).encode())
        self._metrics_index += 1

    def take_metrics(self) -> Iterator[Metrics]:
        while data := self._read(name := f"metrics-{self._metrics_index}"):
            (self.directory / name).unlink()
            self._metrics_index += 1
            yield Metrics.from_json(data)

    def write_report_tabs(self, tabs: ReportTabs) -> None:
        self._write("report-tabs", json.dumps(tabs).encode())

    def read_report_tabs(self) -> ReportTabs:
        return json.loads(self._read("report-tabs") or "[]")

    def write_return_value(self, value: Any) -> None:
        """Only rank 0 writes this file."""
        self._write("return-value", pickle.dumps(value))

    def read_return_value(self) -> Any:
        data = self._read("return-value")
        return pickle.loads(data) if data else None

    def _get_temporary_path(self, name: str) -> Path:
        return self.directory / f"{name}.tmp"

    def _write(self, name: str, data: bytes) -> None:
        # Without O_TRUNC, which would release the preallocated blocks.
        with open(os.open(self._get_temporary_path(name), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as temporary_file:
            temporary_file.write(data)
            temporary_file.truncate()
        self._get_temporary_path(name).replace(self.directory / name)

    def _read(self, name: str) -> bytes:
        try:
            return (self.directory / name).read_bytes()
        except FileNotFoundError:
            return b""
