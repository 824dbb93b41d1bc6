"""`breakpoint()` in a rank: a pdb prompt on the caller's terminal, for one rank at a time."""

import fcntl
import functools
import os
import pdb
import sys
import threading
from pathlib import Path
from typing import Any

from ..rank_context import get_rank_context

# A rank holds the terminal between debugger commands. It releases it if a command runs longer than this, because it may
# be blocked on a rank that is waiting for the terminal.
_LOCK_RELEASE_DELAY_SECONDS = 0.5


class _RankPdb(pdb.Pdb):
    def __init__(self, rank: int, tty_input_fd: int, tty_output_fd: int, lock_path: Path) -> None:
        streams = open(tty_input_fd, closefd=False), open(tty_output_fd, "w", buffering=1, closefd=False)  # noqa: SIM115
        super().__init__(stdin=streams[0], stdout=streams[1], nosigint=True)
        self.prompt = f"(rank {rank}) "
        self._lock_fd = os.open(lock_path, os.O_WRONLY | os.O_CREAT)
        self._release_timer: threading.Timer | None = None

    def interaction(self, *args: Any) -> None:
        if self._release_timer:
            self._release_timer.cancel()
            self._release_timer.join()
        try:
            with get_rank_context().pause_stall_detection():
                fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
                super().interaction(*args)
        finally:
            self._release_timer = threading.Timer(
                _LOCK_RELEASE_DELAY_SECONDS, fcntl.flock, (self._lock_fd, fcntl.LOCK_UN)
            )
            self._release_timer.start()


def install_breakpoint_hook(rank: int, tty_input_fd: int | None, tty_output_fd: int | None, lock_path: Path) -> None:
    """The descriptors are those of the caller's terminal, or None if it has no terminal."""
    if os.environ.get("PYTHONBREAKPOINT"):
        return
    get_debugger = functools.cache(_RankPdb)

    def start_debugger(*args: Any, **kwargs: Any) -> None:
        if tty_input_fd is not None and tty_output_fd is not None:
            get_debugger(rank, tty_input_fd, tty_output_fd, lock_path).set_trace(sys._getframe(1))
        else:
            print("breakpoint() is skipped, because the job has no terminal.", file=sys.stderr)

    sys.breakpointhook = start_debugger
