"""The core runs in a Python environment in which neither SDK can be imported."""

import json

import pytest
from programs import run_command

SITECUSTOMIZE = """
import sys
# Each import of these now fails.
sys.modules.update(dict.fromkeys(["flytekit", "flyteidl", "flytekitplugins.kfpytorch", "flyte"]))
"""
TRAINING = """
import os, signal
from dataclasses import dataclass
import torch
from flytekitplugins.pytorch import get_world, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.launcher.entrypoint import ChildEntrypoint, Entrypoint
from flytekitplugins.pytorch.rank.preload import PreloadPlan

def train(directory):
    with process_group() as world:
        model = torch.nn.Linear(1, 1)
        checkpoints = Checkpoints(model, folder=directory)
        start_step = checkpoints.load()
        checkpoints.save(start_step + 3)
        if (world.rank, world.restart_count) == (1, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.all_reduce(total := torch.ones(1))
        return [start_step, int(total), get_world().shape]

@dataclass
class Training(Entrypoint, ChildEntrypoint):
    directory: str

    def prepare_children(self):
        return self, PreloadPlan(imports=(("torch", ()), ("flytekitplugins.pytorch.checkpoint", ())))

    def call(self, world):
        return train(self.directory), []

    def call_in_process(self, world, wait_for_peers):
        return train(self.directory)
"""
MAIN = """
import importlib.util, json, sys, torch
from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.cluster.local import LocalEnvironment
from flytekitplugins.pytorch.job_context import JobContext
from flytekitplugins.pytorch.launcher.run import run_job
from flytekitplugins.pytorch.settings import Settings
from training import Training, train

def run_ranks(rank_count, max_restarts):
    settings = Settings(1, 1, rank_count, max_restarts, 60, 30, 20, None, None)
    result = run_job(settings, LocalEnvironment(), JobContext(), Training(f"ranks-{rank_count}"))
    return [result.value, [round.succeeded for round in result.rounds]]

results = {
    "has flytekit": importlib.util.find_spec("flytekit") is not None,
    "no job": [train("no-job"), train("no-job")],
    "export": Checkpoints(torch.nn.Linear(1, 1), folder="export").export().stat().st_size > 0,
    "in process": run_ranks(1, max_restarts=0),
    "supervised": run_ranks(2, max_restarts=1),
}
open("results.json", "w").write(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("without-flytekit")
    for name, source in {"sitecustomize": SITECUSTOMIZE, "training": TRAINING, "main": MAIN}.items():
        (directory / f"{name}.py").write_text(source)
    run_command("python", "main.py", cwd=directory, PYTHONPATH=str(directory), TMPDIR=str(directory))
    return json.loads((directory / "results.json").read_text())


def test_api_checkpoints_and_run_job_work_without_flytekit(results):
    assert results == {
        "has flytekit": False,
        "no job": [[0, 1, "1x1"], [3, 1, "1x1"]],
        "export": True,
        "in process": [[0, 1, "1x1"], [True]],
        "supervised": [[3, 2, "1x2"], [False, True]],
    }


def test_repository_imports_neither_torch_nor_flytekit():
    modules = ", ".join(f"flytekitplugins.pytorch.repository.{name}" for name in ("attempts", "blocks", "files"))
    code = f"import sys, {modules}; print('imported:', {{'torch', 'flytekit'}} & set(sys.modules))"
    assert "imported: set()" in run_command("python", "-c", code).stdout
