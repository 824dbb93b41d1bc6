"""The supervisor's handle on a fork server, and the pool that keeps a server for the next task.

The standard library's forkserver does not fit: there is only one per process, the user may configure it, and it would
become the start method of a rank's DataLoader workers.
"""

import atexit
import gc
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from ..diagnostics.process_result import RUSAGE_UNIT_BYTES
from ..rank.preload import PreloadPlan
from . import forkserver_main

_IMPORT_TIMEOUT_SECONDS = 600


@dataclass
class ChildProcess:
    pid: int
    exit_code: int | None = None
    peak_memory: int = 0

    def signal(self, signal_number: int) -> None:
        """SIGKILL goes to the whole process group. The rank itself forwards any other signal."""
        if self.exit_code is None:
            with suppress(ProcessLookupError, PermissionError):
                (os.killpg if signal_number == signal.SIGKILL else os.kill)(self.pid, signal_number)


class ForkServerError(RuntimeError):
    """The fork server has died or hangs."""


@dataclass
class _ForkedProcess:
    """The subset of `Popen` that `ForkServer` uses."""

    pid: int

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        os.waitpid(self.pid, 0)


class ForkServer:
    def __init__(self) -> None:
        self.owner_pid = os.getpid()
        self.scratch_directory = Path(tempfile.mkdtemp(prefix="flyte-pytorch-"))
        self.env: dict[str, str] = {}
        self.is_ready = False
        self._log_path = self.scratch_directory / "forkserver.log"
        self._requested_plan: PreloadPlan | None = None
        # Smaller than the requested plan if that made a server unsafe to fork.
        self._plan: PreloadPlan | None = None
        self._children: dict[int, ChildProcess] = {}
        self._process: subprocess.Popen[bytes] | _ForkedProcess | None = None
        self._has_imported = self._is_reused = False

    @classmethod
    def fork_from_this_process(cls) -> Self:
        """Fork a server that shares this process's imports. Call this only before any user code has run."""
        server = cls()
        with server._connect() as child_socket:
            gc.freeze()  # A garbage collection in either process would write to every shared page.
            if (pid := os.fork()) == 0:
                try:
                    server._disconnect()
                    os.setsid()
                    with open(os.devnull, "rb") as null_device, server._log_path.open("wb") as log:
                        for source, target in ((null_device, 0), (log, 1), (log, 2)):
                            os.dup2(source.fileno(), target)
                    forkserver_main.serve(child_socket.detach(), server.owner_pid, str(server.scratch_directory))
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        server._process = _ForkedProcess(pid)
        return server

    def is_compatible(self, env: Mapping[str, str], plan: PreloadPlan | None) -> bool:
        """Libraries read the environment on import, so reuse needs the same environment and libraries."""
        return (
            self.owner_pid == os.getpid()
            and self.env == env
            and _get_plan_key(self._requested_plan) == _get_plan_key(plan)
        )

    def configure(self, env: Mapping[str, str], plan: PreloadPlan | None) -> None:
        """Without a plan, each rank imports everything itself."""
        if self._plan == self._requested_plan:
            self._plan = plan
        self.env, self._requested_plan = dict(env), plan
        self.start_preloading()

    def start_preloading(self) -> None:
        """Start the server process if necessary, and ask it to import the plan's modules. This does not wait."""
        if not self.is_running:
            self._start()
        self._is_reused, self.is_ready, self._request_time = self._has_imported, False, time.monotonic()
        # The environment is sent only once, because libraries add variables to it on import.
        request = (
            "import",
            None if self._has_imported else self.env,
            sys.path,
            self._plan and pickle.dumps(self._plan),
        )
        self._has_imported = True
        with suppress(ConnectionError):  # `poll` detects a dead server.
            self._connection.send(request)

    def _connect(self) -> socket.socket:
        self._parent_socket, child_socket = socket.socketpair()
        self._parent_socket.setblocking(True)  # Overrides `socket.setdefaulttimeout`.
        child_socket.setblocking(True)
        self._connection = Connection(os.dup(self._parent_socket.fileno()))
        return child_socket

    def _disconnect(self) -> None:
        self._connection.close()
        self._parent_socket.close()

    def _start(self) -> None:
        with self._connect() as child_socket, self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                forkserver_main.build_command(
                    "server", child_socket.fileno(), self.owner_pid, str(self.scratch_directory)
                ),
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,  # Ctrl-C goes to the supervisor alone.
            )

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def fork(self, entry: str, argument: str, descriptors: Mapping[str, int]) -> ChildProcess:
        """Run the module `entry`'s `main` in a new process. "stdin", "stdout" and "stderr" become its streams."""
        with self._detect_server_death():
            self._connection.send(("fork", entry, argument, list(descriptors)))
            socket.send_fds(self._parent_socket, [b"\0"], list(descriptors.values()))
            while (child := self._receive()) is None:
                pass
        return child

    def poll(self, timeout: float) -> None:
        """Process the server's events, waiting at most `timeout` seconds for the first."""
        if self._process is None:
            return time.sleep(timeout)
        was_reused = self._is_reused and not self.is_ready
        try:
            with self._detect_server_death():
                while self._connection.poll(timeout):
                    self._receive()
                    timeout = 0
                if not self.is_ready and time.monotonic() - self._request_time > _IMPORT_TIMEOUT_SECONDS:
                    raise TimeoutError
        except ForkServerError:
            if not was_reused:
                raise
            self.start_preloading()  # The server died between two tasks, when it had no ranks.

    def _receive(self) -> ChildProcess | None:
        event, *details = self._connection.recv()
        if event == "started":
            return self._children.setdefault(details[0], ChildProcess(details[0]))
        if event == "exited":
            child = self._children.pop(details[0])
            child.exit_code, child.peak_memory = details[1], details[2] * RUSAGE_UNIT_BYTES
        elif event == "unsafe to fork":
            self._stop()
            self._plan = details[0]
            self.start_preloading()
        else:
            self.is_ready = True
        return None

    @contextmanager
    def _detect_server_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            self._stop()
            output = self._log_path.read_text(errors="replace")[-2000:]
            reason = (
                f"hung for {_IMPORT_TIMEOUT_SECONDS} s" if isinstance(error, TimeoutError) else "died (out of memory?)"
            )
            raise ForkServerError(f"The fork server {reason}. {output}".strip()) from None

    def _stop(self) -> None:
        for child in self._children.values():
            child.signal(signal.SIGKILL)
            child.exit_code = -signal.SIGKILL
        self._children.clear()
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._disconnect()
        self._process, self.is_ready, self._has_imported = None, False, False

    def close(self) -> None:
        if self.owner_pid == os.getpid():  # A fork of the caller must not stop the caller's server.
            self._stop()
            shutil.rmtree(self.scratch_directory, ignore_errors=True)


def _get_plan_key(plan: PreloadPlan | None) -> object:
    """Return a value that is equal for two plans that load the same packages, including their usual dependencies."""
    if plan is None:
        return None
    packages = {module.partition(".")[0] for module, _ in plan.imports}
    packages |= {"torch"} if "lightning" in packages else set()
    packages |= {"numpy"} if "torch" in packages else set()
    return packages - {"flytekitplugins"}, plan.speculative_imports, plan.sdk_modules


class _ServerPool:
    """The idle servers that are kept between a caller's tasks, most recently used first."""

    capacity = 1  # An idle server holds a few hundred megabytes.

    def __init__(self) -> None:
        self._servers: list[ForkServer] = []
        self._lock = threading.Lock()

    def acquire(self, env: Mapping[str, str], plan: PreloadPlan | None) -> ForkServer:
        with self._lock:
            server = next((idle_server for idle_server in self._servers if idle_server.is_compatible(env, plan)), None)
            self._servers = [idle_server for idle_server in self._servers if idle_server is not server]
        self.trim(self.capacity - 1)
        return server or ForkServer()

    def release(self, server: ForkServer) -> None:
        with self._lock:
            self._servers.insert(0, server)
        self.trim(self.capacity)

    def trim(self, count: int) -> None:
        with self._lock:
            self._servers, excess_servers = self._servers[:count], self._servers[count:]
        for server in excess_servers:
            server.close()


pool = _ServerPool()
atexit.register(pool.trim, 0)


@contextmanager
def acquire(
    env: Mapping[str, str], plan: PreloadPlan | None, prestarted_server: ForkServer | None = None
) -> Iterator[ForkServer]:
    """Yield a server that has started preloading: `prestarted_server`, a compatible idle one, or a new one."""
    server = prestarted_server or pool.acquire(env, plan)
    try:
        server.configure(env, plan)
        yield server
    except BaseException:
        server.close()
        raise
    if server.is_ready:
        pool.release(server)
    else:
        server.close()
