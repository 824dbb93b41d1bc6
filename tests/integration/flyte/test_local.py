"""Local calls, and their effects on the calling process."""

import json
import os
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from flytekit import task, workflow
from tasks import basics, faults
from tasks.common import with_topology

from flytekitplugins import kfpytorch
from flytekitplugins.pytorch import Elastic, PyTorch, with_config


def test_single_rank_runs_in_the_calling_process():
    before = dict(os.environ)
    [rank] = json.loads(basics.describe_ranks())
    assert rank["pid"] == os.getpid()
    assert rank["env"].items() >= {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "localhost"}.items()
    assert dict(os.environ) == before
    assert not dist.is_initialized()


def test_single_rank_restores_environment_after_failure():
    before = dict(os.environ)
    with pytest.raises(ValueError, match="the root cause"):
        faults.inject_fault(fault="raise", rank=0)
    assert dict(os.environ) == before
    assert basics.count_ranks() == 1


def test_single_rank_can_call_another_task():
    @task(task_config=PyTorch())
    def outer() -> int:
        return basics.count_ranks.execute()

    assert outer() == 1


def test_single_rank_keeps_the_callers_process_group():
    @task(task_config=PyTorch())
    def do_nothing() -> None: ...

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        do_nothing()
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


def test_local_shape_variable_overrides_the_config(monkeypatch):
    large = with_topology(basics.count_ranks, "16x8")
    with pytest.raises(ValueError, match="128 ranks.*FLYTE_PYTORCH_LOCAL_SHAPE"):
        large()
    monkeypatch.setenv("FLYTE_PYTORCH_LOCAL_SHAPE", " 2X1 ")
    assert large() == 2


def test_elastic_runs_locally_at_min_nodes():
    assert with_config(basics.count_ranks, Elastic(nnodes="2:8", nproc_per_node="auto"))() == 2


def test_kfpytorch_and_pytorch_tasks_share_a_workflow():
    @task(task_config=kfpytorch.PyTorch(num_workers=1, increase_shared_mem=False))
    def double(x: int) -> int:
        return 2 * x

    @workflow
    def both() -> int:
        return double(x=with_topology(basics.count_ranks, "2x1")())

    assert both() == 4


@pytest.mark.parametrize("shape", ["1x1", "1x2"])
@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.real_processes
def test_local_call_leaves_process_state_unchanged(shape, in_thread):
    def get_process_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        server = psutil.Process().children()
        directories = [
            path for child in server if "forkserver_main" in str(child.cmdline()) for path in list_scratch_files(child)
        ]
        threads = [thread.name for thread in threading.enumerate() if "pytorch" in thread.name]
        return dict(os.environ), list(sys.path), handlers, directories, threads, tempfile.tempdir, len(server)

    def list_scratch_files(server):
        return sorted(Path(json.loads(server.cmdline()[-1])[-1]).iterdir())

    def call_tasks():
        assert with_topology(basics.count_ranks, shape)() == int(shape[-1])
        with pytest.raises(ValueError, match="the root cause"):
            with_topology(faults.inject_fault, shape)(fault="raise", rank=0)

    call_tasks()
    before, descriptors = get_process_state(), psutil.Process().num_fds()
    if in_thread:
        with ThreadPoolExecutor() as pool:
            pool.submit(call_tasks).result()
    else:
        call_tasks()
        assert psutil.Process().num_fds() <= descriptors
    assert get_process_state() == before


def test_concurrent_calls_from_threads_succeed():
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda shape: with_topology(basics.count_ranks, shape)(), ["1x1", "1x1", "1x2"])) == [
            1,
            1,
            2,
        ]


@pytest.mark.parametrize("fields", [{}, {"max_restarts": 2}, {"stall_timeout": 60}])
def test_local_shape_1x1_runs_in_the_calling_process(monkeypatch, fields):
    monkeypatch.setenv("FLYTE_PYTORCH_LOCAL_SHAPE", "1x1")
    assert json.loads(with_topology(basics.describe_ranks, "2x2", **fields)())[0]["pid"] == os.getpid()
