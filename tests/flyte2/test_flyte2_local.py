"""Flyte 2 tasks on this machine: under `flyte run --local`, under `flyte.run`, and in a bare call."""

import asyncio
import os
import re
from pathlib import Path

import flyte
import psutil
import pytest
from flyte.io import File
from programs import ROOT, run_command, run_notebook
from tasks import flyte2_tasks
from tasks.common import read_markers
from tasks.flyte2_tasks import resize

from flytekitplugins.pytorch import JobFailedError

pytestmark = pytest.mark.flyte2


@pytest.fixture
def run_locally(tmp_path):
    flyte.init()
    runner = flyte.with_runcontext(mode="local", name="same-name", raw_data_path=str(tmp_path / "raw"))
    return lambda task, **inputs: tuple(runner.run(task, **inputs).outputs())


def test_bare_call_runs_the_whole_shape():
    assert flyte2_tasks.count_ranks() == 2
    assert resize(flyte2_tasks.count_ranks, "1x1")() == 1
    assert asyncio.run(resize(flyte2_tasks.count_ranks_async, "2x2")()) == 4


def test_driver_calls_several_tasks_at_a_time(run_locally):
    assert run_locally(flyte2_tasks.drive) == ([2, 3, 1],)


def test_restarted_training_equals_an_uninterrupted_one(run_locally):
    weights, first_step, _ = run_locally(flyte2_tasks.train_model)
    resumed = run_locally(resize(flyte2_tasks.train_model, "2x1", max_restarts=1), kill_step=5)
    assert (first_step, resumed[1]) == (1, 5)
    assert Path(resumed[0].path).read_bytes() == Path(weights.path).read_bytes()
    assert len(os.listdir(resumed[2].path)) == 24


def test_resume_can_be_verified(run_locally, monkeypatch):
    monkeypatch.setenv("FLYTE_PYTORCH_VERIFY_RESUME", "5")
    with pytest.raises(
        flyte.errors.RuntimeUserError, match=r"all steps are equal, but the output\[1\] is 6 instead of 1\. "
    ):
        run_locally(flyte2_tasks.train_model)


def test_retry_resumes_and_another_run_does_not(run_locally, tmp_path):
    task = flyte2_tasks.fail_first_launch
    assert run_locally(task.override(retries=1), directory="", is_system_error=False) == (7,)
    with pytest.raises(flyte.errors.RuntimeUserError, match="once\nRaised in rank 0"):
        run_locally(task, directory="", is_system_error=False)


@pytest.mark.parametrize(
    ("fault", "error_class", "code"),
    [
        ("raise", flyte.errors.RuntimeUserError, "ValueError"),
        ("final", flyte.errors.NonRecoverableError, "NonRecoverableError"),
        ("sigkill", JobFailedError, "OOMKilled"),
    ],
)
def test_caller_gets_the_root_cause(fault, error_class, code):
    with pytest.raises(error_class, match=r"[Rr]ank 1 \(node 1\)") as caught:
        flyte2_tasks.inject_fault(fault)
    assert caught.value.code == code


def test_missing_file_fails_as_in_a_pod():
    with pytest.raises(JobFailedError, match="missing.txt, but no rank created"):
        flyte2_tasks.return_missing_file()


def test_cancelled_call_stops_its_ranks(tmp_path):
    async def cancel():
        call = asyncio.ensure_future(flyte2_tasks.wait_for_release.execute(str(tmp_path)))
        while len(read_markers(tmp_path, "pid")) < 2 and not call.done():
            await asyncio.sleep(0.02)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    asyncio.run(cancel())
    assert [psutil.pid_exists(int(pid)) for pid in read_markers(tmp_path, "pid").values()] == [False, False]


def test_task_is_rejected_under_torchrun(monkeypatch):
    env = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "localhost"}
    for name, value in (env | {"MASTER_PORT": 1, "TORCHELASTIC_RUN_ID": "run"}).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(flyte.errors.RuntimeUserError, match="starts its own ranks"):
        flyte2_tasks.count_ranks()


@pytest.mark.real_processes
def test_example_trains_with_flyte_run():
    output = run_command(
        "flyte", "run", "--local", "examples/flyte2_digits.py", "digits", cwd=ROOT, PYTHONPATH=""
    ).stdout
    assert float(re.search(r"held-out digits: ([\d.]+)%", output)[1]) > 85


def test_code_sample_in_the_manual_runs(run_locally, tmp_path, monkeypatch):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "flyte2.md").read_text(), re.DOTALL)
    (tmp_path / "page_flyte2.py").write_text("\n".join(samples))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FLYTE_PYTORCH_LOCAL_SHAPE", "1x2")
    [files] = run_locally(__import__("page_flyte2").sweep)
    assert [(type(file), Path(file.path).name) for file in files] == [(File, "model.safetensors")] * 2


@pytest.mark.thorough
@pytest.mark.real_processes
def test_task_runs_in_a_notebook(tmp_path):
    cells = [
        "import flyte, torch\nfrom flytekitplugins.pytorch.flyte2 import PyTorch\nflyte.init()\n"
        "environment = flyte.TaskEnvironment('notebook', plugin_config=PyTorch(num_workers=1))",
        "@environment.task(report=True)\nasync def count() -> int:\n"
        "    torch.distributed.init_process_group()\n    return torch.distributed.get_world_size()",
        "print(await count(), flyte.run(count).outputs()[0])",
    ]
    assert "2 2" in run_notebook(cells, tmp_path)
