"""Python processes that start in a fraction of a second, for the tests that do not check how a process starts.

A warm server imports flytekit and torch once, and forks a process on request. That process gets its own environment,
working directory, streams and namespaces, and runs `python -c` code or a console script's entry point. Pods, test
programs and the plugin's fork servers start this way if `SERVER_VARIABLE` is set. `make test-all` never sets it.
"""

import atexit
import ctypes
import fcntl
import functools
import gc
import importlib.metadata
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import ExitStack, contextmanager, suppress

MARK = "TEST_PROCESS_MARK"
SERVER_VARIABLE = "TEST_WARM_SERVER"  # The path of the server's socket.
BASE_LIBRARIES = (
    *("torch", "torch._dynamo", "torch.distributed.fsdp", "s3fs", "joblib", "flytekit.bin.entrypoint"),
    *(f"flytekitplugins.pytorch.{name}" for name in ("flyte.resolver", "flyte.execute", "checkpoint", "report.page")),
    *("mashumaro.jsonschema", "torch.distributed.tensor.experimental"),
)
FLYTE2_LIBRARIES = (  # Without `flyte` itself, which starts a thread.
    *("torch", "torch._dynamo", "joblib", "kubernetes.client", "pydantic.main", "obstore.fsspec", "rich.logging"),
    *(f"flytekitplugins.pytorch.{name}" for name in ("launcher.run", "checkpoint", "report.page")),
)
FRAMEWORK_LIBRARIES = (
    *BASE_LIBRARIES,
    *(
        "pandas.api",
        "pyarrow.parquet",
        "flytekit.types.structured.basic_dfs",
        "sklearn.datasets",
        "lightning",
        "peft",
        "transformers.trainer",
    ),
    *("transformers.models.gpt2.modeling_gpt2", "transformers.models.bert.modeling_bert"),
)
_MARK_LENGTH = 100
_MIN_IMMORTAL_COUNT = 1 << 31
_MAX_DESCRIPTORS = 8
_SOCKET_DESCRIPTOR = 400  # Above the descriptors that the warm server's libraries have open.
_FIRST_TEMPORARY_DESCRIPTOR = 500
_MADV_COLLAPSE = 25


@contextmanager
def run_warm_server(env, libraries):
    """Yield the server's address. It imports `libraries` only when the first request arrives."""
    with tempfile.TemporaryDirectory(prefix="warm-server-") as directory, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{directory}/socket")
        listener.listen()
        # Python and the libraries read these at start-up, so a forked process cannot change them.
        env = env | {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "TMPDIR": directory}
        env |= {"FLYTE_INTERNAL_EXECUTION_ID": "warm-server", MARK: "_" * _MARK_LENGTH, SERVER_VARIABLE: ""}
        command = [sys.executable, __file__, str(listener.fileno()), *libraries]
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]) as server:
            listener.close()  # If the server dies, requests now fail instead of hanging.
            try:
                yield f"{directory}/socket"
            finally:
                server.kill()


def start_process(command, env, output, *, cwd=None, stdin=None, wrapper=()):
    """Start `command` in a new session, with stdout and stderr going to the descriptor `output`.

    `wrapper` is a command prefix that creates namespaces, such as `unshare --net`.
    """
    if SERVER_VARIABLE not in env:
        streams = {"stdin": subprocess.DEVNULL if stdin is None else stdin, "stdout": output, "stderr": output}
        return subprocess.Popen([*wrapper, *command], cwd=cwd, env=env, start_new_session=True, **streams)
    descriptors = {1: output, 2: output} | ({} if stdin is None else {0: stdin})
    if not wrapper:
        return ForkedProcess(command, env, descriptors, cwd)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*wrapper, "sh", "-c", "echo ready; cat"], env=env, **pipes) as namespace_holder:
        assert namespace_holder.stdout.readline(), f"{wrapper} failed"
        return ForkedProcess(command, env, descriptors, cwd, namespace_holder.pid)


class ForkedProcess:
    """The part of the `Popen` interface that the tests use."""

    def __init__(self, command, env, descriptors, cwd=None, namespace_pid=None):
        """`descriptors` maps each descriptor number in the new process to a descriptor of this one."""
        request = [command, env, list(descriptors), str(cwd or os.getcwd()), namespace_pid or os.getpid()]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(env[SERVER_VARIABLE])
            socket.send_fds(connection, [b"\0"], list(descriptors.values()))
            connection.sendall(json.dumps(request).encode() + b"\n")
            self._replies = connection.makefile("rb", buffering=0)
        self.pid, self.returncode = int(self._replies.readline()), None

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._replies], [], [], timeout)[0]:
            with self._replies:
                self.returncode = int(self._replies.readline() or -signal.SIGKILL)
        return self.returncode

    def wait(self, timeout=None):
        assert self.poll(timeout) is not None, f"The process still runs after {timeout} s"
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def patch_fork_server_start(forkserver):
    """Make the plugin fork its fork servers from the warm server, whenever their environment names one."""
    start_interpreter = forkserver.ForkServer._start

    def start(server):
        if SERVER_VARIABLE not in server.env:
            return start_interpreter(server)
        code = f"import os, {forkserver.forkserver_main.__name__} as main; "
        code += f"main.serve({_SOCKET_DESCRIPTOR}, os.getppid(), {str(server.scratch_directory)!r})"
        with server._connect() as child_socket, server._log_path.open("wb") as log:
            descriptors = {1: log.fileno(), 2: log.fileno(), _SOCKET_DESCRIPTOR: child_socket.fileno()}
            server._process = ForkedProcess(["python", "-c", code], server.env, descriptors)

    forkserver.ForkServer._start = start


def serve_requests(listener):
    """Fork a process for each request, until stdin closes. Returns only in a new process, with its command."""
    # The only other thread is that of pyarrow's jemalloc, which is fork-safe.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning, "__main__")
    connections = {}  # By PID, the connection on which the child's exit status is reported.
    while sys.stdin not in (readable := select.select([sys.stdin, listener], [], [], 0.01)[0]):
        while connections and (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            with connections.pop(reaped[0]) as connection, suppress(OSError):
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(reaped[1]))
        if readable:
            connection = listener.accept()[0]
            if (pid := os.fork()) == 0:
                for inherited in (listener, *connections.values()):
                    inherited.close()
                return set_up_process(connection)
            connections[pid] = connection
    os._exit(0)


def set_up_process(connection):
    with connection, connection.makefile("rb") as stream, ExitStack() as cleanup:
        received = socket.recv_fds(connection, 1, _MAX_DESCRIPTORS)[1]
        command, env, numbers, cwd, namespace_pid = json.loads(stream.readline())
        sources = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, _FIRST_TEMPORARY_DESCRIPTOR) for descriptor in received]
        for descriptor in received:
            os.close(descriptor)
        os.setsid()
        for kind in ("net", "uts", "mnt"):
            if os.readlink(path := f"/proc/{namespace_pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
                os.setns(cleanup.enter_context(open(path)))
        # /proc shows only the initial environment block, so the mark is overwritten in place.
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        ctypes.memmove(getenv(MARK.encode()), env.get(MARK, "").encode().ljust(_MARK_LENGTH, b"_"), _MARK_LENGTH)
        connection.sendall(b"%d\n" % os.getpid())
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)
    for source, number in zip(sources, numbers, strict=True):
        os.dup2(source, number)
        os.close(source)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:1] = env.get("PYTHONPATH", "").split(os.pathsep)
    tempfile.tempdir = None
    if module := sys.modules.get("flytekit.interfaces.random"):
        module.random.seed()
    sys.modules["sitecustomize"].override_constants()
    return command


def run_to_exit_status(command, console_scripts):
    try:
        if command[:2] == ["python", "-c"]:
            sys.argv = ["-c"]
            exec(command[2], {"__name__": "__main__"})
        else:
            sys.argv = command
            console_scripts[command[0]].load()()
    except SystemExit as system_exit:
        if not isinstance(system_exit.code, str):
            return system_exit.code or 0
        print(system_exit.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def fill_caches():
    """Do once what every rank would otherwise repeat."""
    from tasks.common import define_task

    # torch reads the metadata of all installed packages for each new process group.
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)
    importlib.metadata.entry_points(group="torch.distributed.backends")
    # The first task loads flytekit's type transformers, and compiles the docstring parser's patterns.
    if "flytekit" in sys.modules:
        define_task(None)


def make_objects_immortal():
    """Stop reference counting for all existing objects, so that a fork does not copy each page that it reads.

    This takes a quarter off the CPU time of a forked pod or rank.
    """
    immortal_count = ctypes.c_uint32.from_address(id(None)).value
    layer = gc.get_objects()
    while layer:
        new_objects, children = [], []
        for value in layer:
            if sys.getrefcount(value) < _MIN_IMMORTAL_COUNT:
                ctypes.c_uint32.from_address(id(value)).value = immortal_count
                new_objects.append(value)
                if type(value) is dict:  # `gc.get_referents` omits string keys.
                    children += value
        layer = children + gc.get_referents(*new_objects)


def use_huge_pages():
    """Ask the kernel to back the heap with huge pages, so that a fork copies fewer page table entries."""
    with open("/proc/self/maps") as maps:
        for address_range, permissions, _, _, inode, *_ in map(str.split, maps.readlines()):
            if (permissions, inode) == ("rw-p", "0"):
                start, end = (int(address, 16) for address in address_range.split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
        return
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)

    fill_caches()
    console_scripts = importlib.metadata.entry_points(group="console_scripts")
    make_objects_immortal()
    use_huge_pages()
    gc.freeze()
    gc.enable()
    status = run_to_exit_status(serve_requests(listener), console_scripts)
    atexit._run_exitfuncs()
    os._exit(status)  # Interpreter shutdown with torch loaded would take longer than most commands.


if __name__ == "__main__":
    main()
