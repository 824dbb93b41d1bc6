"""Preemptions, suspensions, crashes and pauses, on default settings unless a test says otherwise."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import network_hosts
import pytest
from fake_cluster import serialize_task
from fake_pods import Loopback
from flytekit import map_task
from programs import list_marked_processes, wait_until
from tasks import basics, faults, pod_lifecycle, stores
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import CleanPodPolicy, Elastic, JobFailedError, RunPolicy, with_config

thorough = pytest.mark.thorough
KINDS = ["master and worker", "elastic"]


def with_two_pods(task, kind="master and worker", **fields):
    return with_config(task, Elastic(nnodes=2, **fields)) if kind == "elastic" else with_topology(task, "2x1", **fields)


def start_training(submit, tmp_path, kind="master and worker", **fields):
    job = submit(with_two_pods(pod_lifecycle.count_steps, kind, **fields), {"directory": str(tmp_path)}).start()
    wait_for_round(job, tmp_path, 0)
    return job


def wait_for_round(job, directory, number):
    job.run_until(lambda: len(read_markers(directory, f"round{number}")) == 2, f"round {number}")


@pytest.mark.parametrize("kind", [KINDS[0], pytest.param(KINDS[1], marks=thorough)])
def test_drained_worker_causes_an_uncounted_restart(submit, tmp_path, kind):
    job = start_training(submit, tmp_path, kind)
    job.drain(1)
    wait_for_round(job, tmp_path, 1)
    (tmp_path / "go").touch()
    assert job.get_outputs() == (int(read_markers(tmp_path, "saved")[0]), 1)
    assert "worker-" in job.read_log(0).partition("Starting round 2. Pod ")[2]


@pytest.mark.parametrize("pod_index", [0, pytest.param(1, marks=thorough)])
def test_lost_machine_causes_an_uncounted_restart(submit, tmp_path, pod_index):
    job = start_training(submit, tmp_path)
    job.lose_machine(pod_index)
    wait_for_round(job, tmp_path, 1)
    (tmp_path / "go").touch()
    assert job.get_outputs() == (0, 1)


@pytest.mark.parametrize("kind", [KINDS[0], pytest.param(KINDS[1], marks=thorough)])
def test_job_that_makes_progress_survives_more_leader_evictions_than_flyte_allows(submit, tmp_path, kind):
    job = start_training(submit, tmp_path, kind)
    for number in range(1, 6):
        job.drain(0)
        wait_for_round(job, tmp_path, number)
    (tmp_path / "go").touch()
    assert job.get_outputs() == (int(read_markers(tmp_path, "saved")[0]), 5)


@pytest.mark.parametrize("kind", [pytest.param(KINDS[0], marks=thorough), KINDS[1]])
def test_drained_leader_without_progress_is_a_system_error(submit, tmp_path, set_constant, kind):
    set_constant("supervisor.restart_limits.MAX_POD_REPLACEMENTS", 1)
    job = submit(with_two_pods(faults.run_until_released, kind), {"directory": str(tmp_path)}).start()
    for number in range(2):
        wait_for_round(job, tmp_path, number)
        job.drain(0)
    result = job.get_failure()
    assert (result.retryable, result.is_system_error) == (True, True)
    assert result.message.startswith(f"Pod {job.pods[0] if job.elastic else 'master-0'} got SIGTERM")


@pytest.mark.parametrize("has_trained", [False, pytest.param(True, marks=thorough)])
def test_recovered_execution_resumes_from_any_earlier_attempt(submit, tmp_path, has_trained):
    inputs = {"directory": str(tmp_path), "fails_at": 7}
    first = submit(stores.train_until_released, inputs).start()
    first.get_failure()
    last = submit(
        *(
            (stores.train_until_released, inputs)
            if has_trained
            else (with_topology(faults.inject_fault, "1x2"), {"fault": "raise"})
        ),
        previous=first,
    )
    last.start().get_failure()
    (tmp_path / "go").touch()
    assert submit(stores.train_until_released, {"directory": str(tmp_path)}, recovered=last).start().get_outputs() == 7


@thorough
def test_worker_without_replacement_is_a_system_error(submit, tmp_path):
    job = start_training(submit, tmp_path, join_timeout=8)
    job.restarts_pods = False
    job.drain(1)
    result = job.get_failure()
    assert (result.retryable, result.is_system_error) == (True, True)
    assert "waiting for worker-0 to join. Pod worker-0 got SIGTERM" in result.message


@pytest.mark.parametrize("kind", [pytest.param(KINDS[0], marks=thorough), KINDS[1]])
@pytest.mark.usefixtures("log_waiting_early")
def test_suspended_job_resumes_and_succeeds(submit, tmp_path, set_constant, kind):
    set_constant("supervisor.restart_limits.MAX_POD_REPLACEMENTS", 0)  # The leader then stores an error.
    job = start_training(submit, tmp_path, kind)
    job.suspend()
    assert "error.pb" in job.list_result_files()
    log_count = job.read_log(1).count("Waiting for")
    job.start(1).run_until(
        lambda: job.read_log(1).count("Waiting for") > log_count, "the worker to ignore the old error"
    )
    (tmp_path / "go").touch()
    assert job.start(0).get_outputs() == (int(read_markers(tmp_path, "saved")[0]), 1)


@pytest.mark.parametrize(
    ("kind", "pod_index"), [(KINDS[0], 1), (KINDS[1], 0), pytest.param(KINDS[0], 0, marks=thorough)]
)
def test_repeated_container_kills_exhaust_max_restarts(submit, tmp_path, kind, pod_index):
    job = start_training(submit, tmp_path, kind, max_restarts=1)
    job.kill(pod_index)
    wait_for_round(job, tmp_path, 1)
    job.kill(pod_index)
    result = job.get_failure()
    assert (result.retryable, result.is_system_error) == (True, False)
    assert "its container was killed. This usually means that it ran out of memory" in result.message
    assert "The job ran 2 rounds" in result.message


def test_restarted_leader_keeps_checkpoint_and_discards_old_outputs(submit, tmp_path):
    job = submit(
        with_two_pods(pod_lifecycle.write_files_and_checkpoint, max_restarts=1), {"directory": str(tmp_path)}
    ).start()
    job.wait_until(
        lambda: read_markers(tmp_path, "written") and list(Path(job.prefix).rglob("part-1-*")), "the worker's upload"
    )
    job.kill(0)
    files, actual = job.get_outputs()
    assert (len(os.listdir(files.download())), actual) == (2, "b'epoch 7' in round 1")


@thorough
def test_stored_failure_is_kept_when_pods_restart(submit):
    job = submit(with_two_pods(faults.inject_fault), {"fault": "raise"}).start()
    result = job.get_failure()
    job.suspend()
    assert job.start().get_failure() == result


def test_job_with_late_master_succeeds_with_empty_logs(submit):
    job = submit(with_topology(faults.inject_fault, "3x1"), {"fault": "return", "rounds": 0})
    job.delay_master(900)
    assert job.start().get_outputs() == 0
    lines = [
        line for line in "".join(map(job.read_log, range(3))).splitlines() if line and "[Gloo]" not in line
    ]  # torch 2.8 prints "[Gloo]" lines.
    assert (job.cleaned_up, lines) == (set(), [])


@pytest.mark.parametrize("kind", KINDS)
def test_job_fails_if_leader_never_starts(submit, kind):
    job = submit(with_two_pods(basics.count_ranks, kind, join_timeout=1)).start(1)
    result = job.finish()
    assert result.retryable
    assert "did not answer" in (result.message if job.elastic else job.read_log(1))


@thorough
def test_master_that_starts_after_join_timeout_records_the_reason(submit):
    job = submit(with_two_pods(basics.count_ranks, join_timeout=1)).start(1)
    assert job.processes[1].wait(60) != 0
    job.restarts_pods = False
    assert "master-0 did not answer" in job.start(0).get_failure().message


@thorough
def test_waiting_pods_exit_after_failure_without_clean_pod_policy(submit, tmp_path):
    job = start_training(submit, tmp_path, run_policy=RunPolicy(CleanPodPolicy.NONE))
    job.kill(0)
    assert "its container was killed" in job.get_failure().message
    assert job.processes[1].wait(60) == 0


@pytest.mark.parametrize("aggregation", [False, pytest.param(True, marks=thorough)])
def test_worker_system_error_before_join_stays_a_system_error(submit, aggregation):
    job = submit(with_two_pods(basics.count_ranks), aggregation=aggregation)
    inputs = Path(job.prefix, "inputs.pb")
    inputs.rename(hidden := inputs.with_suffix(".hidden"))
    job.start(1).processes[1].wait(60)
    hidden.rename(inputs)
    result = job.start(0).get_failure()
    assert (result.retryable, result.is_system_error, "inputs.pb" in result.message) == (True, True, True)


@pytest.mark.parametrize("recovers", [True, False])
def test_storage_outage_is_retried_and_then_a_system_error(submit, tmp_path, set_constant, recovers):
    set_constant("storage.FIRST_BACKOFF_SECONDS", 0.05)
    first = submit(basics.count_ranks)
    job = submit(pod_lifecycle.load_checkpoint, {"directory": str(tmp_path)}, previous=first)
    outage = Path(first.outputs, "checkpoint-roots.json")
    outage.mkdir(parents=True)  # Reading it raises an error other than `FileNotFoundError`.
    job.start().wait_until(lambda: read_markers(tmp_path, "ready"), "the task")
    (tmp_path / "go").touch()
    if recovers:
        time.sleep(0.4)
        shutil.rmtree(outage)
        assert job.get_outputs() == 0
    else:
        result = job.get_failure()
        assert (result.retryable, result.is_system_error, "in 6 attempts" in result.message) == (True, True, True)


def test_pausing_all_pods_causes_no_heartbeat_or_stall_timeout(submit, tmp_path):
    job = start_training(submit, tmp_path, heartbeat_timeout=3, stall_timeout=3)
    processes = list_marked_processes(f"{job.name}/")
    for number, delay_seconds in ((signal.SIGSTOP, 4), (signal.SIGCONT, 1)):
        for process in processes:
            process.send_signal(number)
        time.sleep(delay_seconds)
    (tmp_path / "go").touch()
    assert job.get_outputs() == (0, 0)


@pytest.mark.parametrize("handler_kind", ["asyncio", "after asyncio", "in C"])
def test_single_rank_pod_fails_on_sigterm_with_any_handler(submit, tmp_path, handler_kind):
    job = submit(pod_lifecycle.handle_sigterm, {"directory": str(tmp_path), "handler_kind": handler_kind}).start()
    job.wait_until(lambda: read_markers(tmp_path, "ready"), "the task")
    job.wait_until(lambda: job.signal(0) or job.processes[0].poll() is not None, "the pod to end")
    result = job.get_failure()
    assert (result.is_system_error, "got SIGTERM" in result.message) == (True, True)


def test_in_process_rank_fails_on_sigterm_handled_by_asyncio(tmp_path):
    def terminate():
        wait_until(lambda: read_markers(tmp_path, "ready"), "the task")
        os.kill(os.getpid(), signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    threading.Thread(target=terminate, daemon=True).start()
    with pytest.raises(JobFailedError, match="got SIGTERM"):
        pod_lifecycle.handle_sigterm(directory=str(tmp_path), handler_kind="asyncio")
    assert signal.getsignal(signal.SIGTERM) is handler


@thorough
def test_mapped_task_fails_on_sigterm(submit, tmp_path):
    mapped = map_task(pod_lifecycle.handle_sigterm)
    inputs = {"directory": [str(tmp_path)], "handler_kind": ["asyncio"]}
    job = submit(mapped, inputs, template=serialize_task(mapped)).start()
    job.wait_until(lambda: read_markers(tmp_path, "ready"), "the task")
    job.signal(0)
    result = job.get_failure()
    assert (result.is_system_error, "got SIGTERM" in result.message) == (True, True)


def test_single_rank_pod_can_use_flytekit_file_system(submit, bucket):
    result = submit(pod_lifecycle.use_flytekit_file_system, bucket=bucket).start().finish()
    assert result.succeeded, result.message
    assert result.literals.literals["o0"].scalar.primitive.string_value == "stored"


class PidNamespaces(Loopback):
    def get_wrapper(self, pod):
        return ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


@thorough
@pytest.mark.real_processes
@pytest.mark.skipif(bool(network_hosts.get_skip_reason()), reason=str(network_hosts.get_skip_reason()))
@pytest.mark.parametrize("fields", [{}, {"max_restarts": 1}], ids=["in process", "supervised"])
def test_orphan_processes_are_reaped(submit, fields):
    assert (
        submit(with_topology(pod_lifecycle.create_orphans, "1x1", **fields), network=PidNamespaces())
        .start()
        .get_outputs()
        == 0
    )


def test_process_group_timeout_applies_to_store_and_cpu_groups():
    assert pod_lifecycle.delay_rank_zero() == 0
