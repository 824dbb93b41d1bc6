"""The ways in which ranks can form a process group."""

import pytest
from programs import find_free_port, run_python
from tasks import basics, plain_python
from tasks.common import with_topology


def test_process_group_can_be_reopened():
    assert with_topology(basics.reopen_process_group, "2x2")() == 12


@pytest.mark.parametrize("method_name", ["tcp", "MASTER_PORT", "file", "rpc", "again"])
def test_custom_rendezvous_works_without_a_warning(method_name, tmp_path, caplog):
    assert plain_python.rendezvous(method_name=method_name, port=find_free_port(), path=str(tmp_path / "store")) == 2
    assert "never formed" not in caplog.text


def test_operator_port_is_free_for_the_user(submit):
    job = submit(plain_python.rendezvous, {"method_name": "tcp", "port": (port := find_free_port())})
    job.port = port
    assert job.start().get_outputs() == 2


@pytest.mark.thorough
def test_each_node_can_start_torchrun(run_task, caplog):
    assert run_task(plain_python.rendezvous, method_name="torchrun") == 2
    assert "never formed" not in caplog.text


def test_background_thread_may_use_a_cpu_group_while_it_is_destroyed():
    code = """
import threading, torch, torch.distributed as dist
from flytekitplugins.pytorch.api.process_group import create_cpu_group

def reduce_until(group, has_started, is_destroyed):
    while not is_destroyed.is_set():
        group.allreduce([torch.zeros(1)]).wait()
        has_started.set()

hook_count = 0
for _ in range(100):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group, has_started, is_destroyed = create_cpu_group("test"), threading.Event(), threading.Event()
    hook_count += group in getattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks", ())
    (thread := threading.Thread(target=reduce_until, args=(group, has_started, is_destroyed))).start()
    has_started.wait()
    dist.destroy_process_group()
    is_destroyed.set()
    thread.join()
print(hook_count)
"""
    assert run_python(code).split()[-1] == "0"
