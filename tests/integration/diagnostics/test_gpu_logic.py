"""The GPU logic, without a GPU: with NCCL's messages, gloo's `async_op` and a fake device count."""

import json
import re
import time

import pytest
import torch
import torch.distributed as dist
from flytekit import Resources
from flytekit.exceptions.user import FlyteRecoverableException
from tasks import gpu_tasks
from tasks.common import define_task, with_topology

from flytekitplugins.pytorch import JobFailedError, Master, PyTorch, devices, process_group
from flytekitplugins.pytorch.api.pending_collectives import wait_for_pending_collectives
from flytekitplugins.pytorch.cluster.pod import select_pod_gpus

# The wording is that of torch's ProcessGroupNCCL.cpp, as it shows in public logs.
TIMEOUT = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE, NumelIn=1, "
    "NumelOut=1, Timeout(ms)=600000) ran for 600013 milliseconds before timing out."
)
REMOTE = "NCCL error: remote process exited or there was a network error, NCCL version 2.26.2"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
FRAMES = "Exception raised from run at ProcessGroupNCCL.cpp:632 (most recent call first):\n" + "".join(
    f"frame #{i}: c10d::ProcessGroupNCCL::Watchdog::run() + 0x14d (0x7f5a4441d7d0 in {'/lib' * 30}/libtorch_cuda.so)\n"
    for i in range(9)
)


def format_abort_output(reason):
    return (
        "step 41\nterminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID 0 PG GUID "
        f"0(default_pg) Rank 0] Process group watchdog thread terminated with exception: {reason}\n{FRAMES}\n{FRAMES}"
    )


@pytest.mark.parametrize(
    ("reason", "is_secondary"),
    [(TIMEOUT, True), pytest.param(REMOTE, True, marks=pytest.mark.thorough), (ILLEGAL, False)],
    ids=["timeout", "remote", "illegal"],
)
@pytest.mark.usefixtures("short_root_cause_timeout")
def test_nccl_watchdog_reason_precedes_the_lagging_rank(tmp_path, reason, is_secondary):
    with pytest.raises(JobFailedError) as caught:
        with_topology(gpu_tasks.simulate_nccl_hang, "2x2")(output=format_abort_output(reason), directory=str(tmp_path))
    first, second = str(caught.value).splitlines()[1:3]
    assert first.strip() == f"Rank 0 (node 0) was aborted by NCCL's watchdog: {reason}"
    assert second.startswith("Rank 3 never arrived at a collective: rank 3 in load_batch") == is_secondary
    assert ("step 41" in str(caught.value), "frame #" in str(caught.value)) == (True, False)
    assert not isinstance(caught.value, FlyteRecoverableException)


def test_stall_message_names_the_lagging_rank(tmp_path):
    with pytest.raises(JobFailedError, match=r"(?s)has stalled.*count of collectives: rank 3\n"):
        with_topology(gpu_tasks.simulate_nccl_hang, "2x2", stall_timeout=3)(output="", directory=str(tmp_path))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its flight recorder is off for gloo")
def test_rank_returns_only_after_pending_collectives(run_task, tmp_path):
    assert run_task(with_topology(gpu_tasks.return_with_pending_collective, "2x1"), directory=str(tmp_path)) == 4


def test_collectives_of_a_destroyed_group_are_not_awaited(monkeypatch):
    def make_entry(pg_id, retired):
        times = {"time_created_ns": time.time_ns(), "timeout_ms": 10**9}
        return times | {
            "process_group": ["0"],
            "pg_id": pg_id,
            "retired": retired,
            "is_p2p": 0,
            "profiling_name": "gloo:",
        }

    dump_calls = []
    dump = json.dumps({"entries": [make_entry(0, False), make_entry(1, True)]})
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace_json", lambda: dump_calls.append(1) or dump)
    with process_group():
        dist.barrier()
    wait_for_pending_collectives()
    assert dump_calls == [1]


def test_nccl_group_is_not_destroyed_after_an_error(monkeypatch):
    with pytest.raises(KeyError), process_group():
        monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
        raise KeyError
    assert dist.is_initialized()
    dist.destroy_process_group()


@pytest.fixture
def gpus(monkeypatch):
    def fake_gpus(names, variable="CUDA_VISIBLE_DEVICES", build="cuda"):
        monkeypatch.setenv(variable, names)
        monkeypatch.setattr(devices, "_count_gpus", lambda _: len(names.split(",")))
        monkeypatch.setattr(devices, "_read_torch_build_info", lambda: {build: "1"})

    return fake_gpus


def test_ranks_that_share_gpus_get_distinct_nccl_host_ids(gpus, caplog):
    gpus("5,7")
    shapes, visible, _, hosts = zip(*json.loads(with_topology(gpu_tasks.get_gpu_env, "1x3")()), strict=True)
    assert (set(shapes), visible, len(set(hosts) - {None})) == ({"1x3"}, ("5", "5", "7"), 3)
    assert caplog.messages == ["3 ranks share 2 GPUs here, each as its cuda:0."]


def test_gpu_indexes_map_to_the_shared_gpu(gpus):
    gpus("0")
    assert json.loads(with_topology(gpu_tasks.record_device_indexes, "1x2")()) == [[[0, 0, 0, 0], 0.5]] * 2


@pytest.mark.thorough
def test_lightning_uses_the_shared_gpu(gpus):
    gpus("0")
    assert json.loads(with_topology(gpu_tasks.get_lightning_device, "1x2")()) == ["cuda:0"] * 2


@pytest.mark.parametrize(
    ("stderr", "error", "expected_text"),
    [
        ("", "CUDA error: invalid device ordinal", "FLYTE_PYTORCH_LOCAL_SHAPE=2x1"),
        ("", "CUDA out of memory. Tried to allocate 2.00 GiB.", "Raised in rank 1 (node 0, cuda:0)"),
        (
            "".join(f"Loss.cu:250: block: [0,0,0], thread: [{i},0,0] Assertion `t < n` failed.\n" for i in range(99)),
            "CUDA error: device-side assert triggered",
            "Kernel assertion: Loss.cu:250: block: [0,0,0], thread: [0,0,0] Assertion `t < n` failed.",
        ),
    ],
    ids=["no such device", "out of memory", "assert"],
)
def test_cuda_error_is_annotated(gpus, stderr, error, expected_text):
    gpus("0")
    with pytest.raises(RuntimeError, match=re.escape(expected_text)):
        with_topology(gpu_tasks.raise_in_rank_one, "1x2")(stderr=stderr, error=error)


def test_hip_visible_devices_is_read_and_set(gpus):
    gpus("4,6", "HIP_VISIBLE_DEVICES", "hip")
    assert json.loads(with_topology(gpu_tasks.get_gpu_env, "2x1")()) == [
        ["2x1", name, name, None] for name in ("4", "6")
    ]


@pytest.mark.parametrize(
    ("rank", "variables", "on_gke", "is_hidden"),
    [
        ("0", {}, False, True),
        ("1", {}, False, False),
        ("0", {"NVIDIA_VISIBLE_DEVICES": "GPU-given-by-an-override"}, False, False),
        ("0", {}, True, False),
        ("0", {"CUDA_VISIBLE_DEVICES": "0"}, False, False),
    ],
)
def test_unrequested_gpus_are_hidden_from_a_pod(monkeypatch, tmp_path, rank, variables, on_gke, is_hidden):
    monkeypatch.setattr(devices, "GKE_DRIVER", tmp_path if on_gke else tmp_path / "missing")
    config = PyTorch(Master(limits=Resources(gpu="0")), num_workers=1, increase_shared_mem=False)
    registered = define_task(config, limits=Resources(gpu="1")).environment
    env = {**registered, "RANK": rank, "NVIDIA_VISIBLE_DEVICES": "all", **variables}
    monkeypatch.setattr(devices, "_count_gpus", lambda _: 1)
    assert select_pod_gpus(env) == ([] if is_hidden else ["0"])
    assert (env.get("CUDA_VISIBLE_DEVICES") == "") == is_hidden
