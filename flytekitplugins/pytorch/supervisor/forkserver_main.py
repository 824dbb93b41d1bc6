"""The fork server: imports the slow libraries once, then forks a rank whenever its supervisor asks.

This file also runs as a script. It imports only the standard library, so that the plan alone decides what is loaded.
"""

import ctypes
import gc
import importlib
import json
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

# `tests/unit/test_private_names.py` checks that these modules exist.
RANK_MODULES = ("flytekitplugins.pytorch.launcher.child_call", "flytekitplugins.pytorch.rank.main")
PRELOAD_MODULE = "flytekitplugins.pytorch.rank.preload"

_STANDARD_STREAMS = {"stdin": 0, "stdout": 1, "stderr": 2}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def build_command(*arguments: object) -> list[str]:
    """Return the command that runs this file with this interpreter's options, and with unbuffered output."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *options, "-u", __file__, json.dumps(arguments)]


def serve(descriptor: int, supervisor_pid: int, scratch_directory: str) -> NoReturn:
    # If every process of a pod gets SIGTERM, only the supervisor acts on it. Each rank unblocks it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    server_pid = os.getpid()
    # Otherwise the ranks' orphans would go to the pod's process 1, which never reaps them.
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    entry, argument, descriptors = _serve_requests(socket.socket(fileno=descriptor), supervisor_pid, scratch_directory)

    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server_pid:
        os._exit(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    for name in set(descriptors) & set(_STANDARD_STREAMS):
        os.dup2(descriptors[name], _STANDARD_STREAMS[name])
        os.close(descriptors.pop(name))
    _run_child(entry, argument, descriptors, os.environ.copy(), list(sys.path))


def _serve_requests(
    channel: socket.socket, supervisor_pid: int, scratch_directory: str
) -> tuple[str, str, dict[str, int]]:
    """Serve until the supervisor exits. This returns only in a new child, with the arguments of its fork request."""
    connection = Connection(os.dup(channel.fileno()))
    wakeup_read_fd, wakeup_write_fd = os.pipe()
    os.set_blocking(wakeup_write_fd, False)
    signal.set_wakeup_fd(wakeup_write_fd)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: set[int] = set()
    with suppress(EOFError, ConnectionError):
        # A fork of the supervisor may hold the socket open, so the parent's PID is checked too.
        while os.getppid() == supervisor_pid:
            readable = select.select([channel.fileno(), wakeup_read_fd], [], [], 0.5)[0]
            if wakeup_read_fd in readable:
                os.read(wakeup_read_fd, 4096)
            for pid, status, usage in _reap_children():
                if pid in children:
                    children.remove(pid)
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(pid, signal.SIGKILL)  # Its DataLoader workers and other children.
                    connection.send(("exited", pid, os.waitstatus_to_exitcode(status), usage.ru_maxrss))
            if channel.fileno() not in readable:
                continue
            request, *arguments = connection.recv()
            if request == "import":
                smaller_plan = _preload(scratch_directory, *arguments)
                connection.send(("unsafe to fork", smaller_plan) if smaller_plan else ("ready",))
                continue
            entry, argument, names = arguments
            descriptors = socket.recv_fds(channel, 1, len(names))[1]
            pid = os.fork()
            if pid == 0:
                os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                connection.close()
                for descriptor in (channel.detach(), wakeup_read_fd, wakeup_write_fd):
                    os.close(descriptor)
                return entry, argument, dict(zip(names, descriptors, strict=True))
            with suppress(OSError):
                os.setpgid(pid, pid)  # In both processes, so that the group exists whichever runs first.
            for descriptor in descriptors:
                os.close(descriptor)
            children.add(pid)
            connection.send(("started", pid))
    for pid in children:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    time.sleep(0.1 if children else 0)  # A dying rank may still be creating a file.
    shutil.rmtree(scratch_directory, ignore_errors=True)
    os._exit(0)


def _reap_children() -> Iterator[tuple[int, int, Any]]:
    with suppress(ChildProcessError):
        while (reaped := os.wait4(-1, os.WNOHANG))[0]:
            yield reaped


def _preload(scratch_directory: str, env: dict[str, str] | None, path: list[str], pickled_plan: bytes | None) -> Any:
    sys.path[:] = path
    if env is not None:
        os.environ.clear()
        os.environ.update(env)
    if pickled_plan is None:
        return None
    gc.disable()  # Imports create little garbage, and collecting it takes a fifth of their time.
    # flytekit creates temporary directories on import and never deletes them.
    tempfile.tempdir = scratch_directory
    plan = pickle.loads(pickled_plan)
    for name in (*plan.sdk_modules, *RANK_MODULES):
        importlib.import_module(name)
    tempfile.tempdir = None
    tempfile.gettempdir()  # Caches the directory, as importing flytekit does in any other process.
    smaller_plan = importlib.import_module(PRELOAD_MODULE).preload_modules(plan)
    gc.freeze()  # A garbage collection in a rank would write to every shared page.
    gc.enable()
    return smaller_plan


def _run_child(
    entry: str, argument: str, descriptors: dict[str, int], env: dict[str, str], path: list[str]
) -> NoReturn:
    def reexec() -> NoReturn:
        for descriptor in descriptors.values():
            os.set_inheritable(descriptor, True)
        os.execve(sys.executable, build_command("child", entry, argument, descriptors, path), env)

    try:
        sys.path[:] = path
        importlib.import_module(entry).main(argument, descriptors, reexec)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    role, *details = json.loads(sys.argv[1])
    if role == "server":
        serve(*details)
    _run_child(details[0], details[1], details[2], os.environ.copy(), details[3])
