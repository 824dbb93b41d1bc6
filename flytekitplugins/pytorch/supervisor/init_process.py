"""A minimal init process for a pod's only rank. It sees SIGTERM whatever the rank's handlers do, and reaps orphans.

This file also runs as a script, and imports only the standard library.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_HANDLED_SIGNALS = {getattr(signal, f"SIG{name}") for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "CHLD")}


def fork_under_init() -> int:
    """Fork, and make the parent the init process. Return, in the child, a pipe that becomes readable on SIGTERM."""
    prctl, (read_fd, write_fd) = ctypes.CDLL(None).prctl, os.pipe()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # With fast registration, process 1 is flytekit's and reaps nothing.
    if child_pid := os.fork():
        os.set_inheritable(write_fd, True)
        # Executing a new program frees the parent's memory, which copy-on-write would gradually duplicate.
        os.execv(sys.executable, [sys.executable, "-I", "-S", __file__, str(child_pid), str(write_fd)])
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.close(write_fd)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return read_fd


def _forward_signals(child_pid: int, write_fd: int) -> NoReturn:
    while True:
        signal_number = signal.sigwait(_HANDLED_SIGNALS)
        if signal_number == signal.SIGTERM:
            with suppress(BrokenPipeError):
                os.write(write_fd, b"!")
        if signal_number != signal.SIGCHLD:
            os.kill(child_pid, signal_number)
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == child_pid:
                exit_code = os.waitstatus_to_exitcode(reaped[1])
                os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


if __name__ == "__main__":
    _forward_signals(*map(int, sys.argv[1:]))
