"""Checkpoints across kills, retries and world sizes."""

import itertools
import json
import re

import pytest
import torch
from tasks import faults, long_jobs
from tasks.common import read_markers, with_topology
from tasks.long_jobs import compute_baseline_weights

from flytekitplugins.pytorch import JobFailedError
from flytekitplugins.pytorch.checkpoint import Checkpoints


@pytest.mark.parametrize(
    ("killed_rank", "has_room", "expected_steps"), [(0, False, {1, 2}), (1, False, {1}), (0, True, {2})]
)
def test_kill_at_any_file_operation_leaves_a_valid_checkpoint(
    tmp_path, set_constant, killed_rank, has_room, expected_steps
):
    """With room for snapshots, the supervisor completes the save."""
    set_constant("checkpoint.memory_limit._RESERVED_FRACTION", 0.1 if has_room else 1)
    start_steps = set()
    for operation_number in itertools.count(1):
        directory = str(tmp_path / f"moment{operation_number}")
        try:
            long_jobs.train_and_save(
                directory=directory, last_step=2, kill_at=operation_number, killed_rank=killed_rank
            )
            break
        except JobFailedError as error:
            assert "SIGKILL" in str(error)
        model, optimizer, _ = long_jobs.make_training(lambda model: model)
        start = Checkpoints(model, optimizer, folder=directory).load()
        assert long_jobs.get_weights(model) == pytest.approx(compute_baseline_weights(start), abs=1e-6)
        start_steps.add(start)
    assert start_steps == expected_steps


def test_resume_at_different_world_size_prunes_old_checkpoints(tmp_path):
    long_jobs.train_and_save(directory=str(tmp_path), last_step=3)
    start, loaded, final = json.loads(
        with_topology(long_jobs.train_and_save, "3x1")(directory=str(tmp_path), last_step=5)
    )
    assert (start, loaded, final) == (
        3,
        pytest.approx(compute_baseline_weights(3), abs=1e-6),
        pytest.approx(compute_baseline_weights(5), abs=1e-6),
    )
    [kept] = (tmp_path / "default").iterdir()
    assert len(list(kept.glob("rank-*"))) == 3


@pytest.mark.parametrize(
    "second_attempt", ["never starts", pytest.param("is another map item", marks=pytest.mark.thorough)]
)
def test_retry_finds_checkpoint_from_before_the_previous_attempt(submit, second_attempt):
    def submit_attempt(previous, item=0):
        env = {"BATCH_JOB_ARRAY_INDEX_VAR_NAME": "ITEM", "ITEM": str(item)}
        return submit(
            with_topology(long_jobs.train_and_save, "1x1"),
            {"directory": "", "last_step": 2},
            previous=previous,
            env=env,
        )

    first = submit_attempt(None).start()
    first.get_outputs()
    second = submit(faults.inject_fault, {"fault": "raise", "rank": 0}, previous=first)
    start, loaded, _ = json.loads(
        submit_attempt(second, item=int(second_attempt == "is another map item")).start().get_outputs()
    )
    assert start == (0 if second_attempt == "is another map item" else 2)
    assert loaded == pytest.approx(compute_baseline_weights(start), abs=1e-6)


def test_pending_save_finishes_with_the_state_at_its_start(tmp_path):
    long_jobs.save_without_waiting(directory=str(tmp_path))
    model = torch.nn.Linear(1000, 1000, bias=False)
    assert Checkpoints(model, folder=tmp_path).load() == 5
    assert model.weight.min() == 1


def test_save_before_first_step_does_not_change_training(tmp_path):
    for _ in range(2):
        model, optimizer, step = long_jobs.make_training(lambda model: model)
        checkpoints = Checkpoints(model, optimizer, folder=tmp_path)
        checkpoints.save(checkpoints.load())
        step(1)
        step(2)
        assert long_jobs.get_weights(model) == pytest.approx(compute_baseline_weights(2), abs=1e-6)


def parse_logged_steps(job):
    return [int(step) for step in re.findall(r"step (\d+) on", job.read_log(0))]


@pytest.mark.frameworks
def test_fsdp_example_resumes_after_kills_preemption_and_resize(submit, bucket, tmp_path):
    import fsdp_resume

    expected, inputs = fsdp_resume.train(), {"directory": str(tmp_path)}
    first = submit(long_jobs.train_fsdp_with_faults, inputs, bucket=bucket).start()
    first.wait_until(lambda: read_markers(tmp_path, "paused"), "the third round")
    first.delete()
    assert first.finish().retryable
    assert re.search("(?s)round 2. Rank 3.*SIGKILL.*round 3. Rank 3.*SIGKILL", first.read_log(0))
    steps = parse_logged_steps(first)
    assert [step for before, step in itertools.pairwise(steps) if step <= before] + steps[-1:] == [21, 41, 44]

    # An attempt that never saves must not hide the checkpoint of the attempt before it.
    second = submit(
        with_topology(long_jobs.train_fsdp_with_faults, "2x2", join_timeout=1), inputs, bucket=bucket, previous=first
    )
    assert second.start(0).get_failure().retryable
    bucket.files.copy(f"{first.prefix}/raw", f"{first.prefix}-copy/raw", recursive=True)

    def run_to_completion(job):
        result = job.start().finish()
        assert result.succeeded, result.message
        assert parse_logged_steps(job) == list(range(45, 61))
        with bucket.files.open(result.literals.literals["o0"].scalar.blob.uri) as file:
            return torch.load(file)

    assert torch.equal(
        run_to_completion(submit(long_jobs.train_fsdp_with_faults, inputs, bucket=bucket, previous=second)), expected
    )
    if torch.__version__ < "2.9":  # Before 2.9, FSDP2 sums gradients on gloo, so they depend on the world size.
        return
    first.prefix += "-copy"
    smaller = submit(with_topology(long_jobs.train_fsdp_with_faults, "1x2"), inputs, bucket=bucket, previous=first)
    torch.testing.assert_close(run_to_completion(smaller), expected, atol=1e-4, rtol=1e-4)
