"""Snapshots in the supervisor's memory: restarts from them, kills around them, and their upload at a job's end."""

import functools
import json

import pytest
import torch
from tasks import snapshots
from tasks.common import read_markers, with_topology
from tasks.snapshots import WEIGHT_BYTES

from flytekitplugins.pytorch.checkpoint import Checkpoints

STATE_BYTES = 3 * 4 * WEIGHT_BYTES


def train(shape, max_restarts=2, **plan):
    return json.loads(with_topology(snapshots.train, shape, max_restarts=max_restarts)(plan=json.dumps(plan)))


compute_baseline = functools.cache(train)


@pytest.mark.parametrize(
    ("fault", "shape"),
    [
        *((fault, "1x2") for fault in [*snapshots.KILL_POINTS, "raise"]),
        ("step", "1x1"),
        pytest.param("copy", "2x2", marks=pytest.mark.thorough),
        *(pytest.param(fault, "2x2", marks=pytest.mark.thorough) for fault in snapshots.KILL_POINTS[2:]),
    ],
)
def test_restart_reads_no_tensor_from_the_store(fault, shape):
    result = train(shape, fault=fault, at=15, uploads_all=fault == "upload")
    assert result["state"] == compute_baseline(shape)["state"]
    assert (result["round"], result["store_bytes"]) == (1 + (fault == "load"), 0)
    assert result["first_step"] >= 12


def test_node_holds_two_copies_of_its_distinct_state():
    assert 2 * STATE_BYTES < compute_baseline("1x2")["memory_bytes"] < 2.2 * STATE_BYTES


def test_without_room_one_copy_is_held_and_a_restart_reads_the_store():
    result = train("1x2", fault="step", at=15, uploads_all=True, has_room=False)
    assert result["state"] == compute_baseline("1x2")["state"]
    assert result["store_bytes"] > STATE_BYTES
    assert result["memory_bytes"] < 1.3 * STATE_BYTES


@pytest.mark.parametrize(("fault", "shape"), [("raise", "1x2"), ("background copy", "2x1")])
def test_failed_job_uploads_its_newest_complete_snapshot(tmp_path, fault, shape):
    with pytest.raises(Exception, match=r"(?s)injected failure|SIGKILL") as caught:
        train(shape, max_restarts=0, folder=str(tmp_path), fault=fault, at=15)
    result = train(shape, folder=str(tmp_path), markers="another input")
    assert result["state"] == compute_baseline(shape)["state"]
    assert result["first_step"] >= 12
    assert f"of step {result['first_step'] - 1}," in "".join(
        [str(caught.value), *getattr(caught.value, "__notes__", ())]
    )


def test_retry_gets_the_snapshot_of_all_pods_and_downloads_replicas_once(submit, bucket):
    task, inputs = with_topology(snapshots.train, "2x2", max_restarts=0), {"plan": '{"fault": "step", "at": 15}'}
    first = submit(task, inputs, bucket=bucket).start()
    assert "SIGKILL" in first.finish().message
    result = json.loads(submit(task, inputs, bucket=bucket, previous=first).start().get_outputs())
    assert result["state"] == compute_baseline("2x2")["state"]
    assert result["first_step"] >= 12, first.format_logs()
    assert 2 * STATE_BYTES < result["store_bytes"] < 4 * STATE_BYTES


@pytest.mark.parametrize("pod_index", [0, 1])
def test_evicted_pod_whose_ranks_cannot_save_uploads_its_snapshot(submit, tmp_path, pod_index):
    plan = {"fault": "pause", "at": 15, "markers": str(tmp_path)}
    job = submit(with_topology(snapshots.train, "2x1", shutdown_grace=0.5), {"plan": json.dumps(plan)}).start()
    job.wait_until(lambda: read_markers(tmp_path, "paused"), "step 15")
    job.drain(pod_index)
    result = json.loads(job.get_outputs())
    assert result["state"] == compute_baseline("2x1")["state"]
    assert result["first_step"] >= 12, job.format_logs()


def test_lost_pod_resumes_from_the_store(submit, tmp_path):
    plan = {"fault": "pause", "at": 15, "markers": str(tmp_path)}
    job = submit(with_topology(snapshots.train, "2x1", max_restarts=1), {"plan": json.dumps(plan)}).start()
    job.wait_until(lambda: read_markers(tmp_path, "paused"), "step 15")
    job.kill(1)
    result = json.loads(job.get_outputs())
    assert result["state"] == compute_baseline("2x1")["state"]
    assert 1 < result["first_step"] < 12


def test_save_whose_upload_was_killed_is_stored_by_the_next_round(tmp_path):
    assert snapshots.kill_in_last_save(folder=str(tmp_path)) == 7
    assert Checkpoints(torch.nn.Linear(snapshots.WIDTH, snapshots.WIDTH), folder=tmp_path).load() == 7


def test_later_best_checkpoint_prunes_nothing_that_a_snapshot_needs():
    best_step, step, file_length = snapshots.kill_after_best_checkpoints()
    assert (best_step, file_length) == (5, step)
    assert step >= 9


def test_replicas_that_differ_are_each_restored():
    assert snapshots.save_differing_replicas()


@pytest.mark.thorough
def test_retry_finds_the_compiled_graph(submit):
    assert "injected failure" in (first := submit(snapshots.compile_and_fail).start()).finish().message
    assert submit(snapshots.compile_and_fail, previous=first).start().get_outputs() == 1
