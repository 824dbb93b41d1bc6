"""Tasks written for kfpytorch, with only the import changed."""

from pathlib import Path

import pytest
import torch
from fake_cluster import add_default_policies, serialize_task
from tasks import kfpytorch_examples

WORLD_SIZES = {"master_and_workers": 3, "one_node": 4, "two_nodes": 8, "with_gpus": 16}
BACKOFF_LIMITS = {"master_and_workers": 14, "two_nodes": 4, "with_gpus": 10}


def check_outputs(outputs, size):
    sizes, weights, logs = outputs
    assert sizes == [size]
    assert torch.load(weights.download()) == size
    assert Path(logs.download(), "weights.pt").exists()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (WORLD_SIZES[n] > 8)) for n in WORLD_SIZES]
)
def test_kfpytorch_tasks_run_locally(name, monkeypatch):
    monkeypatch.setenv("FLYTE_LOCAL_CACHE_ENABLED", "false")
    check_outputs(getattr(kfpytorch_examples, name)(options=kfpytorch_examples.Options()), WORLD_SIZES[name])


@pytest.mark.thorough
def test_largest_kfpytorch_task_runs_in_pods(submit):
    check_outputs(
        submit(kfpytorch_examples.with_gpus, {"options": kfpytorch_examples.Options()}).start().get_outputs(), 16
    )


@pytest.mark.filterwarnings("ignore:Configuring shared memory")
def test_kfpytorch_tasks_register_the_same_spec(tmp_path, monkeypatch):
    source = (
        Path(kfpytorch_examples.__file__).read_text().replace("flytekitplugins.pytorch", "flytekitplugins.kfpytorch")
    )
    # Recent kfpytorch versions reject the example that mounts /dev/shm itself.
    source = source.replace("max_restarts=3", "max_restarts=3, increase_shared_mem=False")
    (tmp_path / "before_migration.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    for name in WORLD_SIZES:
        actual, reference = (
            serialize_task(getattr(module, name)) for module in (kfpytorch_examples, __import__("before_migration"))
        )
        expected = reference.custom and add_default_policies(reference.custom, BACKOFF_LIMITS[name])
        assert (actual.type, actual.custom or None) == (reference.type, expected or None)
        assert (actual.metadata, actual.extended_resources) == (reference.metadata, reference.extended_resources)
