"""Real NCCL, with several ranks on one GPU. `make test-all` runs the tests that also work on gloo, on the CPU."""

import json
import os
import re
import shutil

import pytest
import torch
from programs import run_command
from tasks import gpu_tasks
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import JobFailedError
from flytekitplugins.pytorch.report.metrics import Gauge
from flytekitplugins.pytorch.supervisor import rank_group

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")]
GPU = pytest.param("gpu", marks=NEEDS_GPU)
only_on_a_gpu = pytest.mark.parametrize("device", [GPU], indirect=True)


@pytest.fixture(params=[GPU, pytest.param("cpu", marks=pytest.mark.thorough)])
def device(request, monkeypatch):
    """Make the GPUs visible to the ranks. All other tests hide them."""
    if request.param == "gpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ["TEST_VISIBLE_DEVICES"])
        monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "500")  # Else the watchdog waits a minute.
    return request.param


def capture_error(task, **inputs):
    with pytest.raises(Exception, match="ank ") as caught:
        task(**inputs)
    return caught.value


PROGRAM = """
import torch, torch.distributed as dist
from flytekit import task
from flytekitplugins.pytorch import PyTorch, process_group, with_config

@task(task_config=PyTorch(nproc_per_node="auto"))
def on_gpu(values: torch.Tensor) -> tuple[torch.Tensor, str, str]:
    with process_group() as world:
        assert world.device == values.device
        dist.all_reduce(values)
        return values, dist.get_backend(), world.shape

if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    # The last one also starts ranks after the caller has used CUDA.
    for config, ranks in ((dict(), gpus), (dict(max_restarts=1), gpus), (dict(num_workers=gpus), gpus + 1)):
        values, backend, _ = with_config(on_gpu, PyTorch(nproc_per_node="auto", **config))(values=torch.ones(2))
        assert (values.tolist(), backend) == ([ranks] * 2, "nccl")
    print("checked")
"""


@only_on_a_gpu
def test_auto_nproc_and_cuda_values_work_with_nccl(device, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert "checked" in run_command("python", tmp_path / "program.py").stdout


@only_on_a_gpu
def test_script_that_uses_local_rank_runs_on_a_shared_gpu(device):
    assert json.loads(with_topology(gpu_tasks.train_on_local_rank, "2x2")()) == [["2x2", 1.5]] * 4


def test_demo_trains_on_the_device(device):
    import digits

    assert digits.digits(epochs=5) > 0.8


@pytest.mark.parametrize(
    ("fault", "pattern", "gpu_pattern"),
    [
        ("raise", "the root cause.*Raised in rank 2", "cuda:0"),
        ("sigkill", "Rank 2 .* was killed by SIGKILL", "cuda:0"),
        ("hang", "Rank 2 never arrived at a collective: rank 2 in load_batch", "watchdog: .*operation timeout"),
        ("out of memory", "allocate.*ank 2", "out of memory.*cuda:0"),
        ("assert", "ank 2", "device-side assert.*out of bounds"),
    ],
)
def test_failure_message_names_the_root_cause(device, fault, pattern, gpu_pattern):
    error = capture_error(with_topology(gpu_tasks.run_steps, "1x3"), fault=fault, timeout=20 if device == "gpu" else 3)
    assert re.search(pattern, str(error), re.DOTALL), error
    assert device == "cpu" or re.search(gpu_pattern, str(error), re.DOTALL), error


def test_stall_message_names_the_lagging_rank(device):
    error = capture_error(
        with_topology(gpu_tasks.run_steps, "1x3", stall_timeout=20 if device == "gpu" else 4), fault="hang"
    )
    assert "count of collectives: rank 2\n" in str(error)


def test_killed_rank_is_restarted(device):
    assert with_topology(gpu_tasks.run_steps, "2x1", max_restarts=2)(fault="sigkill", rounds=2) == 2


def test_all_ranks_stop_at_one_step(device, tmp_path):
    with pytest.raises(JobFailedError, match="SIGTERM"):
        with_topology(gpu_tasks.stop_on_sigterm, "1x2")(directory=str(tmp_path))
    assert len(read_markers(tmp_path, "stopped")) == 2
    assert len(set(read_markers(tmp_path, "stopped").values())) == 1


@only_on_a_gpu
def test_rank_waits_for_pending_collectives_before_exit(device, tmp_path, monkeypatch):
    monkeypatch.setattr(rank_group, "EXIT_TIMEOUT_SECONDS", 2)
    assert with_topology(gpu_tasks.return_with_pending_collective, "2x1")(directory=str(tmp_path)) == 4


def test_fsdp_resumes_from_checkpoint(device, capsys):
    import fsdp_resume

    weights = gpu_tasks.train_fsdp_with_one_kill()
    assert capsys.readouterr().out.count("step 1 on") == 1
    torch.testing.assert_close(weights, fsdp_resume.train())


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_one_model(device):
    from tasks import frameworks

    ranks = json.loads(with_topology(frameworks.train_with_lightning, "1x2")())
    assert sorted(sample for rank in ranks for sample in rank["seen_samples"]) == list(range(frameworks.SAMPLES))
    assert ranks[0]["trainer"] == ranks[1]["trainer"] == pytest.approx(ranks[0]["fabric"])


def test_accelerate_and_transformers_train(device, tmp_path):
    assert with_topology(gpu_tasks.train_with_accelerate, "1x2")() == 0.5
    assert with_topology(gpu_tasks.train_with_transformers, "1x2")(directory=str(tmp_path)) == 4


def test_report_and_background_save_work_on_the_device(device, summaries):
    assert with_topology(gpu_tasks.train_with_report_and_save, "1x2")()
    metrics = summaries[0].metrics
    assert [bucket.finite_count for bucket in metrics.series["loss"].get_buckets()] == [2] * 30
    assert [slow_rank.rank for slow_rank in summaries[0].slow_ranks] == [1]
    assert ({Gauge.GPU_MEMORY, Gauge.GPU_UTILIZATION} <= set(metrics.gauges)) == (device == "gpu")
