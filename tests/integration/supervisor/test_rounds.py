"""Restarts and elastic membership."""

import glob
import shutil
import time
from pathlib import Path

import pytest
from tasks import faults, long_jobs
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import Elastic, with_config


@pytest.mark.parametrize("shape", ["1x1", "1x2", "2x2"])
def test_all_ranks_restart_locally(shape):
    assert with_topology(faults.inject_fault, shape, max_restarts=2)(fault="sigkill", rank=0, rounds=2) == 2


def test_failed_round_leaves_no_error_file(submit):
    job = submit(
        with_topology(faults.inject_fault, "2x2", max_restarts=3),
        {"fault": "raise", "rank": 2, "rounds": 2},
        aggregation=True,
    )
    assert job.start().get_outputs() == 2
    assert job.list_result_files() == ["deck.html", "outputs.pb", "report.json"]


def test_exhausted_restarts_list_each_round_cause():
    with pytest.raises(ValueError, match=r"(?s)Round 1: Rank 1 .*the root cause.*Round 2: Rank 1 .*the root cause"):
        with_topology(faults.inject_fault, "1x2", max_restarts=1)(fault="raise")


def test_flytekit_checkpoint_is_readable_in_a_later_round(run_task):
    assert run_task(with_topology(long_jobs.use_flytekit_checkpoint, "2x1", max_restarts=1)) == "from round 0"


@pytest.mark.usefixtures("log_waiting_early")
def test_elastic_world_grows_and_shrinks(submit, tmp_path):
    def wait_for_round(number, size):
        job.wait_until(
            lambda: read_markers(tmp_path, f"round{number}") == dict.fromkeys(range(size), str(size)), f"round {number}"
        )

    config = Elastic(nnodes="1:3", rdzv_configs={"last_call_timeout": 3}, heartbeat_timeout=4)
    job = submit(
        with_config(faults.run_until_released, config), {"directory": str(tmp_path), "style": "should_stop"}
    ).start(1)
    job.restarts_pods = False
    job.wait_until(lambda: "Waiting for" in job.read_log(1), "the follower to wait for the leader")
    job.start(0)
    wait_for_round(0, 2)
    job.start(2)
    wait_for_round(1, 3)
    assert len(read_markers(tmp_path, "stopped0")) == 2
    job.signal(1)
    wait_for_round(2, 2)
    assert job.processes[1].wait() != 0
    steps = read_markers(tmp_path, "stopped1")
    assert len(steps) == 3
    assert len(set(steps.values())) == 1
    job.kill(2)
    wait_for_round(3, 1)
    (tmp_path / "go").touch()
    assert job.finish().succeeded
    assert job.list_result_files() == ["outputs.pb"]


@pytest.mark.parametrize("style", ["collective", pytest.param("except", marks=pytest.mark.thorough)])
def test_joining_pod_does_not_count_as_a_restart(submit, tmp_path, style):
    config = Elastic(nnodes="2:3", rdzv_configs={"last_call_timeout": 0})
    job = submit(with_config(faults.run_until_released, config), {"directory": str(tmp_path), "style": style}).start(
        0, 1
    )
    job.wait_until(lambda: len(read_markers(tmp_path, "round0")) == 2, "the first round")
    time.sleep(1.5 * (style == "except"))  # Long enough for the watchdog to see the exception.
    job.start(2).wait_until(lambda: len(read_markers(tmp_path, "round1")) == 3, "the second round")
    (tmp_path / "go").touch()
    assert job.finish().succeeded


def test_no_elastic_pod_exits_before_outputs_are_stored(submit):
    job = submit(long_jobs.return_large_tensor).start(0, 1)
    # Unlike `Path.glob`, this tolerates a directory that is deleted during the search.
    job.wait_until(
        lambda: glob.glob(f"{job.directory}/pod0/tmp/**/*.pt", recursive=True), "the leader to start storing"
    )
    result = job.start(2).wait()
    assert Path(result.literals.literals["o0"].scalar.blob.uri).stat().st_size > 500_000_000
    assert [process.wait(60) for process in job.processes.values()] == [0, 0, 0]
    shutil.rmtree(job.directory)
