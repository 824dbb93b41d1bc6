"""Code that resumes from its own files finds them after any restart, and never finds half of a save."""

import json
import re

import fsspec
import pytest
from fake_pods import PrivateDisks
from programs import run_command
from tasks import persistent_files
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import get_persistent_directory
from flytekitplugins.pytorch.repository.generations import read_generation
from flytekitplugins.pytorch.repository.layout import CheckpointRepository
from flytekitplugins.pytorch.repository.manifest import CorruptionError

SAVED_FILES = {
    "torch_save": {"last.pt"},
    "accelerate_state": {"step_08/optimizer.bin", "step_08/random_states_1.pkl"},
    "transformers_trainer": {"checkpoint-8/trainer_state.json", "checkpoint-8/rng_state_1.pth"},
}


def has_mirrored_step_8(job, name):
    """The progress logs are created in step 10, after that save."""
    directory = f"{job.prefix}/raw/_flytecheckpoints-sharded/.persistent"
    repository = CheckpointRepository(fsspec.filesystem("file"), [directory])
    try:
        path = repository.find_latest()
        entries = read_generation(repository, path, repository.read_manifest(path)).entries if path else {}
    except CorruptionError:  # It has been pruned meanwhile.
        return False
    return SAVED_FILES[name] | {"progress-0", "progress-1"} <= entries.keys()


@pytest.mark.parametrize(
    ("name", "event", "first_step"),
    [
        ("torch_save", "preemption", 11),
        ("accelerate_state", "lost machine", 9),
        pytest.param("torch_save", "lost machine", 9, marks=pytest.mark.thorough),
        pytest.param("torch_save", "lost leader", 9, marks=pytest.mark.thorough),
        pytest.param("accelerate_state", "preemption", 9, marks=pytest.mark.thorough),
        pytest.param("transformers_trainer", "preemption", 9, marks=pytest.mark.thorough),
        pytest.param("transformers_trainer", "lost machine", 9, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.frameworks
def test_script_resumes_from_its_own_files(submit, tmp_path, name, event, first_step):
    if run_command("unshare", "--mount", "true", check=False).returncode:
        pytest.skip("This needs permission to create mount namespaces.")
    task, baseline_directory = persistent_files.run_resuming_script, tmp_path / "baseline"
    baseline_directory.mkdir()
    (baseline_directory / "go").touch()
    task(name=name, control_directory=str(baseline_directory))

    options = {"network": PrivateDisks(), "env": dict(PrivateDisks.ENV)}
    job = submit(task, inputs := {"name": name, "control_directory": str(tmp_path)}, **options).start()
    job.run_until(lambda: has_mirrored_step_8(job, name), "the mirror")
    if event == "preemption":
        job.delete()
        assert job.finish().retryable
        job = submit(task, inputs, previous=job, **options).start()
    else:
        job.lose_machine(int(event == "lost machine"))
        job.run_until(lambda: job.read_log(0).count(f"step {first_step};") == 2, "the next round")
    (tmp_path / "go").touch()
    names = job.get_outputs()
    assert SAVED_FILES[name] <= set(names) and "checkpoint-4" not in names
    for pod in (0, 1):
        steps = [int(step) for step in re.findall(r"step (\d+);", job.read_log(pod))]
        assert steps == [*range(1, 11 * (event != "preemption")), *range(first_step, 13)]
    assert read_markers(tmp_path, "result") == read_markers(baseline_directory, "result") != {}


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ("2x1", "between two files"),
        pytest.param("1x1", "within a file", marks=pytest.mark.thorough),
        pytest.param("2x1", "within a file", marks=pytest.mark.thorough),
        pytest.param("1x2", "exception", marks=pytest.mark.thorough),
    ],
)
def test_incomplete_save_is_not_restored(shape, fault):
    views = json.loads(with_topology(persistent_files.save_in_two_files, shape, max_restarts=1)(fault=fault))
    assert views == [{"model": "1", "optimizer": "1"}] * len(views)


def test_one_node_deletes_the_files_of_all():
    assert json.loads(persistent_files.rotate_saves()) == [{"save-1/shard-0": "1", "save-1/shard-1": "1"}] * 2


@pytest.mark.parametrize(("handler_saves", "expected"), [(True, {"model": "2", "optimizer": "2"}), (False, {})])
def test_exit_in_a_handler_is_mirrored_only_if_it_has_saved(submit, bucket, tmp_path, handler_saves, expected):
    options = {"inputs": {"marker_directory": str(tmp_path), "handler_saves": handler_saves}, "bucket": bucket}
    job = submit(persistent_files.exit_in_handler, **options).start()
    job.wait_until(lambda: read_markers(tmp_path, "saving"), "the save")
    job.drain(0)
    assert job.finish().retryable
    assert (
        json.loads(submit(persistent_files.exit_in_handler, **options, previous=job).start().get_outputs()) == expected
    )


def test_invalid_calls_are_rejected():
    with pytest.raises(RuntimeError, match=r"`get_persistent_directory\(\)` works in a PyTorch task"):
        get_persistent_directory()
    with pytest.raises(ValueError, match="`quiet_period` must be a number of seconds"):
        get_persistent_directory("soon")
