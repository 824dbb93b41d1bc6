"""Pods that are late, lost, stopped, or from another attempt."""

import pickle
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest
from tasks import basics, faults
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import CleanPodPolicy, RestartPolicy, RunPolicy, Worker
from flytekitplugins.pytorch.cluster.pod import LEADER_PORT_OFFSET
from flytekitplugins.pytorch.version import VERSION


@pytest.mark.thorough
def test_rank_zero_continues_after_followers_exit(submit, tmp_path, set_constant):
    set_constant("supervisor.coordinator.RELEASE_DELAY_SECONDS", 1)
    job = submit(
        with_topology(faults.keep_rank_zero_running, "2x1", heartbeat_timeout=3), {"directory": str(tmp_path)}
    ).start()
    job.wait_until(lambda: job.processes[1].poll() == 0, "the worker to free its pod")
    time.sleep(4)  # Longer than `heartbeat_timeout`.
    (tmp_path / "go").touch()
    assert job.get_outputs() == 7


def test_multi_node_task_fails_without_the_operator(submit):
    result = submit(with_topology(basics.count_ranks, "2x1"), operator=False).start().get_failure()
    assert "without the Kubeflow operator's variables" in result.message


def start_job(submit, tmp_path, shape, style="collective", **fields):
    job = submit(
        with_topology(faults.run_until_released, shape, **fields), {"directory": str(tmp_path), "style": style}
    ).start()
    job.wait_until(lambda: len(read_markers(tmp_path, "round0")) == int(shape[0]) * int(shape[2]), "the ranks to start")
    return job


NEVER = {"worker": Worker(restart_policy=RestartPolicy.NEVER), "run_policy": RunPolicy(CleanPodPolicy.NONE)}


def test_killed_worker_is_named_in_error_file_under_restart_never(submit, tmp_path):
    job = start_job(submit, tmp_path, "2x1", heartbeat_timeout=4, **NEVER)
    job.kill(1)
    assert job.finish().job_failed
    assert b"Pod worker-0 was lost" in job.read("error.pb")


def test_workers_stop_when_the_master_pod_is_killed(submit, tmp_path):
    job = start_job(submit, tmp_path, "2x1", "sleep", heartbeat_timeout=2, **NEVER)
    job.restarts_pods = False
    job.kill(0)
    assert job.finish().retryable
    assert "Pod master-0, the leader, was lost" in job.read_log(1)
    assert job.list_result_files() == []


@pytest.mark.thorough
@pytest.mark.usefixtures("log_waiting_early")
def test_pods_start_in_any_order_and_log_missing_pods(submit):
    job = submit(with_topology(basics.count_ranks, "3x1")).start(2)
    job.wait_until(lambda: "Waiting for master-0" in job.read_log(2), "the worker to wait")
    job.start(0).wait_until(lambda: "Waiting for worker-0." in job.read_log(0), "the master to wait")
    assert job.start(1).get_outputs() == 3


@pytest.mark.thorough
def test_pod_of_another_attempt_cannot_join(submit):
    task = with_topology(basics.count_ranks, "2x1", join_timeout=3)
    job = submit(task)
    foreign_job = submit(task, previous=job)
    foreign_job.port = job.port
    foreign_job.start(1)
    result = job.start(0).get_failure()
    assert result.retryable
    assert "timed out after 3 s waiting for worker-0" in result.message
    assert foreign_job.processes[1].wait(60) != 0
    assert "Pod master-0 did not answer" in foreign_job.read_log(1)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.usefixtures("log_waiting_early")
def test_leader_ignores_invalid_messages(submit, tmp_path):
    job = submit(with_topology(basics.count_ranks, "2x1")).start(0)
    job.wait_until(lambda: "Waiting for" in job.read_log(0), "the master to wait")
    address = "localhost", job.port + LEADER_PORT_OFFSET
    for data in (pickle.dumps(Touch(tmp_path / "unpickled")), b'["another run", 1]\n[0, {}]', b"[" * 1000, b""):
        with socket.create_connection(address) as connection, suppress(ConnectionResetError):
            connection.sendall(data + b"\n")
            assert connection.recv(1) == b""
    assert job.start(1).get_outputs() == 2
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(("broken", "aggregation"), [(1, False), (1, True), (0, False)])
def test_failure_before_join_ends_the_job(submit, broken, aggregation):
    job = submit(with_topology(faults.inject_fault, "2x1"), {"fault": "return"}, aggregation=aggregation)
    result = job.start(broken, WORLD_SIZE="9").start(1 - broken).get_failure()
    assert "The operator started 9 pods" in result.message
    assert not result.retryable


@pytest.mark.parametrize("broken", [0, 1])
def test_import_error_names_the_pod(submit, broken):
    job = submit(with_topology(faults.inject_fault, "2x1"), {"fault": "return"})
    result = job.start(broken, BROKEN_IMAGE="1").start(1 - broken).get_failure()
    assert f"Rank {broken} (node {broken}" in result.message
    assert "No module named 'a_module_that_this_image_lacks'" in result.message
    assert not result.retryable


def test_different_nproc_per_node_fails_the_job(submit):
    # Unequal GPUs cannot exist here, so the pod gets the count that "auto" would give it.
    other = with_topology(basics.count_ranks, "2x2").environment
    result = submit(with_topology(basics.count_ranks, "2x1")).start(0).start(1, **other).get_failure()
    assert "worker-0 has 2" in result.message
    assert "master-0 has 1" in result.message


@pytest.mark.parametrize(
    ("variables", "expected_text"),
    [({"FLYTE_PYTORCH_REGISTERED_BY": "9.9"}, None), ({"FLYTE_PYTORCH_SETTINGS": '{"new": 1}'}, "9.9, and the image")],
)
def test_task_of_another_version_runs_unless_settings_are_unreadable(submit, variables, expected_text):
    result = submit(basics.count_ranks).start(**{"FLYTE_PYTORCH_REGISTERED_BY": "9.9"} | variables).finish()
    assert result.succeeded if expected_text is None else f"{expected_text} has {VERSION}" in result.message


@pytest.mark.parametrize(
    ("shape", "pod"),
    [pytest.param("1x1", 0, marks=pytest.mark.real_processes), ("1x2", 0), ("2x1", 0)],
)
def test_sigterm_lets_ranks_save_and_fails_the_job(submit, tmp_path, set_constant, shape, pod):
    set_constant("supervisor.restart_limits.MAX_POD_REPLACEMENTS", 0)
    job = start_job(submit, tmp_path, shape, "save", shutdown_grace=1000)
    job.signal(pod)
    result = job.get_failure()
    assert (result.retryable, result.is_system_error) == (True, True)
    assert "SIGTERM" in result.message
    assert len(read_markers(tmp_path, "saved")) == int(shape[0]) * int(shape[2])


@pytest.mark.thorough
def test_stopped_worker_that_misses_its_release_exits_with_zero(submit, tmp_path):
    job = start_job(submit, tmp_path, "2x1", "save", heartbeat_timeout=4, **NEVER)
    job.signal(1)
    job.wait_until(lambda: 1 in read_markers(tmp_path, "saved"), "the worker's rank to save")
    job.signal(1, signal.SIGSTOP)
    job.wait_until(lambda: job.processes[0].poll() == 0, "the master to end")
    job.signal(1, signal.SIGCONT)
    assert job.processes[1].wait(60) == 0, job.format_logs()
