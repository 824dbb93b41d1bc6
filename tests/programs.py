"""Runs programs as a user would, waits for conditions, and finds the processes that a test has started."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from forked_processes import MARK, start_process

from flytekitplugins.pytorch.cluster.pod import LEADER_PORT_OFFSET
from flytekitplugins.pytorch.tcp_store import open_listener

TESTS = Path(__file__).parent
ROOT = TESTS.parent
BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 200


def wait_until(condition, description, timeout=TIMEOUT_SECONDS, poll_seconds=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"Timed out waiting for {description() if callable(description) else description}"
        )
        time.sleep(poll_seconds)
    return result


def list_marked_processes(mark):
    """Return the live processes whose `MARK` variable starts with `mark`, including orphans."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK, "").startswith(mark) and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


def kill_marked_processes(mark):
    """Stop all processes before killing them, so that none observes the death of another."""
    while processes := list_marked_processes(mark):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
        time.sleep(0.02)


def build_program_env(**extra):
    paths = os.pathsep.join([str(TESTS), str(ROOT / "examples")])
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": paths, **extra}


def run_command(*command, cwd=None, check=True, **env):
    """Run a program, and capture its stdout and stderr together in `stdout`."""
    process = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=build_program_env(**env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert not check or process.returncode == 0, process.stdout
    return process


def run_python(code, wrapper=(), **env):
    """Run `python -c code`, forked from the warm server if there is one. Return its stdout and stderr together."""
    with tempfile.TemporaryFile("w+") as output:
        process = start_process(["python", "-c", code], build_program_env(**env), output.fileno(), wrapper=wrapper)
        try:
            process.wait(TIMEOUT_SECONDS)
        finally:
            process.kill()
        output.seek(0)
        return output.read()


def run_notebook(cells, directory):
    """Run the cells in a real kernel, and return what the last one printed."""
    import nbformat

    path = directory / "notebook.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells]), path)
    run_command("jupyter-execute", "--inplace", path, cwd=directory)
    return "".join(output.get("text", "") for output in nbformat.read(path, 4).cells[-1].outputs)


def find_free_port():
    """Return a port below the kernel's ephemeral range, so that no connection takes it before its server starts.

    The leader's port, at `LEADER_PORT_OFFSET` above it, is free too, and is never returned by this function.
    """
    generator = random.SystemRandom()
    while True:
        port = generator.randrange(10000, 30000, 2 * LEADER_PORT_OFFSET) + generator.randrange(LEADER_PORT_OFFSET)
        with suppress(OSError), open_listener(False, port), open_listener(False, port + LEADER_PORT_OFFSET):
            return port
