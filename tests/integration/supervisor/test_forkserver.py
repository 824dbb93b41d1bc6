"""The fork server's lifecycle."""

import json
import shutil
import signal
import sys

import psutil
import pytest
from forked_processes import SERVER_VARIABLE, start_process
from programs import MARK, build_program_env, list_marked_processes, run_command, wait_until
from tasks import basics
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch.supervisor import forkserver


def start_locally(tmp_path, mark, shape, style):
    """Start a caller whose fork server is its own child, and wait for its ranks."""
    code = f"import os; os.environ.pop({SERVER_VARIABLE!r}, None)\nfrom tasks import common, faults\n"
    code += f"common.with_topology(faults.run_until_released, {shape!r}, shutdown_grace=1)"
    code += f"(directory={str(tmp_path)!r}, style={style!r})"
    (tmp_path / "tmp").mkdir()
    env = build_program_env(**mark, TMPDIR=str(tmp_path / "tmp"), FLYTE_SDK_RICH_TRACEBACKS="0")
    with open(tmp_path / "log", "wb") as log:
        caller = start_process(["python", "-c", code], env, log.fileno())
    wait_until(lambda: len(read_markers(tmp_path, "round0")) == int(shape[-1]), (tmp_path / "log").read_text)
    return caller


@pytest.mark.parametrize(
    ("shape", "style", "number", "expected_text"),
    [
        ("1x1", "sleep", signal.SIGINT, "KeyboardInterrupt"),
        ("1x2", "loader", signal.SIGINT, "KeyboardInterrupt"),
        ("1x2", "loader", signal.SIGKILL, ""),
    ],
)
def test_no_process_outlives_the_caller(tmp_path, mark, shape, style, number, expected_text):
    caller = start_locally(tmp_path, mark, shape, style)
    caller.send_signal(number)
    assert caller.wait(60) != 0
    wait_until(lambda: not list_marked_processes(mark[MARK]), "all processes to end", 60)
    assert expected_text in (tmp_path / "log").read_text()
    assert not list((tmp_path / "tmp").glob("flyte-pytorch-*"))


def test_killed_fork_server_fails_the_job(tmp_path, mark):
    caller = start_locally(tmp_path, mark, "1x2", "loader")
    psutil.Process(caller.pid).children()[0].kill()
    assert caller.wait(60) != 0
    wait_until(lambda: not list_marked_processes(mark[MARK]), "all processes to end", 60)
    assert "The fork server died" in (tmp_path / "log").read_text()


@pytest.mark.thorough
@pytest.mark.real_processes
def test_ranks_work_without_preloading(monkeypatch):
    monkeypatch.setenv("FLYTE_PYTORCH_PRELOAD", "0")
    assert with_topology(basics.count_ranks, "1x2")() == 2


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.thorough
@pytest.mark.real_processes
def test_server_with_initialized_cuda_is_not_forked(monkeypatch, tmp_path):
    (tmp_path / "driver.c").write_text("int cuCtxGetCurrent(void **context) { return 0; }")
    run_command(
        "cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "driver.so", tmp_path / "driver.c"
    )
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "driver.so"))
    server = psutil.Process(json.loads(with_topology(basics.describe_process, "1x2")(name="HOME"))[2])
    assert not any("libtorch" in mapping.path for mapping in server.memory_maps())


@pytest.mark.real_processes
def test_reused_server_has_no_stale_state(monkeypatch, tmp_path):
    describe_process = with_topology(basics.describe_process, "1x2")
    *_, server = json.loads(describe_process(name="COLOR"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert json.loads(describe_process(name="COLOR")) == [None, str(tmp_path), server]

    source = "import torch\nfrom flytekit import task\nfrom flytekitplugins.pytorch import PyTorch\n"
    source += "@task(task_config=PyTorch(nproc_per_node=2))\ndef answer() -> int:\n    return {}\n"
    for value in (1, 1000):
        (tmp_path / "edited.py").write_text(source.format(value))
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        assert __import__("edited").answer() == value

    monkeypatch.delattr(forkserver.pool, "capacity")
    monkeypatch.setenv("COLOR", "red")
    assert json.loads(describe_process(name="COLOR"))[0] == "red"
    assert not psutil.pid_exists(server)


def test_server_that_died_between_tasks_is_replaced():
    describe_process = with_topology(basics.describe_process, "1x2")
    server = psutil.Process(json.loads(describe_process(name="HOME"))[2])
    server.kill()
    assert json.loads(describe_process(name="HOME"))[2] != server.pid
