"""The files through which a node's ranks ask for the persistent directory, and say how they have ended."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..node_paths import NodePaths, replace_text


@dataclass(frozen=True)
class MirrorHandshake:
    paths: NodePaths

    def _get_path(self, name: str) -> Path:
        return self.paths.scratch / "mirror" / name

    def _read(self, name: str) -> Any:
        with suppress(FileNotFoundError):
            return json.loads(self._get_path(name).read_text())
        return None

    def _write(self, name: str, value: Any) -> None:
        replace_text(self._get_path(name), json.dumps(value))

    def write_request(self, quiet_seconds: float) -> None:
        self._write("request", quiet_seconds)

    def read_request(self) -> float | None:
        return self._read("request")

    def acknowledge(self) -> None:
        self._write("acknowledgement", True)

    def is_acknowledged(self) -> bool:
        return bool(self._read("acknowledgement"))

    def write_reply(self, error: str = "", is_retryable: bool = False) -> None:
        self._write("reply", [error, is_retryable])

    def read_reply(self) -> tuple[str, bool] | None:
        return self._read("reply")

    def record_rank_start(self) -> None:
        self._write(f"running-{os.getpid()}", True)

    def list_rank_pids(self) -> list[int]:
        """Return the ranks that have not exited cleanly."""
        return [int(path.name.removeprefix("running-")) for path in self._get_path("").glob("running-*")]

    def record_clean_exit(self) -> None:
        self._get_path(f"running-{os.getpid()}").unlink(missing_ok=True)

    def record_exit_from_handler(self, has_written: bool) -> None:
        """A SIGTERM handler that raises may have interrupted a save, unless it has made one itself."""
        self._write("handler-saved" if has_written else "handler-raised", True)

    def have_ranks_exited_cleanly(self) -> bool:
        is_interrupted = self._read("handler-raised") and not self._read("handler-saved")
        return not (is_interrupted or self.list_rank_pids())
