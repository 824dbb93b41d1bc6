"""A resumed job's output directory equals an uninterrupted job's."""

import functools
import json
import re
from pathlib import Path

import pytest
from tasks import output_writers
from tasks.common import read_markers, with_topology
from tasks.output_writers import SAMPLE_COUNT, read_directory

from flytekitplugins.pytorch import JobFailedError

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def run(task, shape, **plan):
    return read_directory(with_topology(task, shape, max_restarts=1)(plan=json.dumps(plan)))


@functools.cache
def run_baseline(task, shape, form="steps"):
    return run(task, shape, form=form)


@pytest.mark.parametrize(
    ("shape", "form", "fault_point"),
    [
        ("1x1", "steps", 6),
        ("2x2", "steps", 5),
        ("1x2", "epochs", 10),
        ("1x2", "break", "end"),
        ("1x2", "uneven break", "end"),
        ("1x1", "manual", 6),
        ("1x1", "own format", 4),
        thorough("2x1", "steps", "end"),
        thorough("1x1", "steps", 1),
        thorough("2x2", "epochs", "epoch 1"),
        thorough("1x2", "epochs", 8),
        thorough("2x1", "epochs", "end"),
        thorough("1x1", "break", "end"),
        thorough("2x2", "break", "end"),
        thorough("2x1", "uneven break", "end"),
        thorough("2x2", "manual", 6),
        thorough("2x2", "own format", 4),
    ],
)
def test_output_is_exact_after_a_restart(shape, form, fault_point):
    expected = run_baseline(output_writers.write_outputs, shape, form)
    assert expected["appended-0.txt"].startswith(b"header\n") and "waiting-0" not in expected
    assert run(output_writers.write_outputs, shape, form=form, at=fault_point) == expected


@pytest.mark.parametrize("event", ["retry", thorough("lost machine")])
def test_output_is_exact_in_new_pods(submit, bucket, tmp_path, event):
    task = with_topology(output_writers.write_outputs, "2x1")
    plan = {"at": 8, "fault": "raise" if event == "retry" else "pause", "markers": str(tmp_path)}
    options = {"inputs": {"plan": json.dumps(plan)}, "bucket": bucket}
    job = submit(task, **options).start()
    if event == "retry":
        assert "injected failure" in job.get_failure().message
        job = submit(task, **options, previous=job).start()
    else:
        job.run_until(lambda: read_markers(tmp_path, "paused"), "the pause")
        job.lose_machine(1)
    with bucket.use_in_flytekit(tmp_path):
        assert read_directory(job.get_outputs()) == run_baseline(output_writers.write_outputs, "2x1")
    assert "Resuming from step" in job.read_log(0)
    if event == "retry":  # The new attempt's directory is complete by itself, and the old one is pruned.
        assert not bucket.files.find(f"{job.previous.prefix}/raw/_flytecheckpoints-sharded")


def assert_each_sample_once(files, world_size):
    for prefix in ("rank-", "reopened-"):
        lines = [int(line) for name, data in files.items() if name.startswith(prefix) for line in data.split()]
        assert sorted(lines) == [-1] * world_size * (prefix == "reopened-") + list(range(SAMPLE_COUNT))
    assert sum(name.startswith("sample-") for name in files) == SAMPLE_COUNT
    assert sum(name.startswith("marker-") for name in files) == 1


@pytest.mark.parametrize(
    ("failed_runs", "last_shape", "copied_bytes"),
    [
        ({"1x2": 4}, "2x1", 1 << 20),
        ({"3x1": 3, "2x1": 6}, "3x1", 0),
        thorough({"3x1": 3, "2x1": 6}, "3x1", 1 << 20),
        thorough({"2x1": 4}, "1x2", 0),
        thorough({"1x4": 3, "2x2": 5}, "2x2", 0),
        thorough({"2x1": 4, "3x1": 6}, "3x1", 1 << 20),
    ],
)
def test_output_has_each_sample_once_after_a_resize(tmp_path, set_constant, failed_runs, last_shape, copied_bytes):
    """The faults are at steps after which the sampler needs no padding."""
    set_constant("repository.output_layout.MAX_COPIED_BYTES", copied_bytes)
    for shape, step in failed_runs.items():
        plan = {"folder": str(tmp_path), "fault": "raise", "at": step}
        with pytest.raises(RuntimeError, match="injected failure"):
            with_topology(output_writers.predict, shape)(plan=json.dumps(plan))
    node_count, nproc_per_node = map(int, last_shape.split("x"))
    assert_each_sample_once(run(output_writers.predict, last_shape, folder=str(tmp_path)), node_count * nproc_per_node)


def test_code_after_a_finished_loop_continues_files_on_other_pods(submit, tmp_path):
    plan = {"folder": str(tmp_path / "checkpoints")}
    run(output_writers.predict, "1x2", **plan)
    job = submit(with_topology(output_writers.predict, "2x1"), {"plan": json.dumps(plan)}).start()
    assert_each_sample_once(read_directory(job.get_outputs()), 2)


def test_inference_does_not_get_the_training_files(tmp_path):
    run(output_writers.predict, "1x1", folder=str(tmp_path))
    assert output_writers.evaluate(folder=str(tmp_path)) == []


def test_several_trainings_share_one_log():
    lines = read_directory(output_writers.train_folds())["log"].decode().splitlines()
    assert lines == [f"{fold} {step}" for fold in range(3) for step in (1, 2, 3, "end")]


@pytest.mark.parametrize(
    ("loads_first", "has_optimizer", "kill_step"),
    [(False, True, 7), (True, False, 4), thorough(False, False, 6), thorough(True, True, 4), thorough(True, False, 7)],
)
def test_weights_saved_on_the_side_do_not_revert_the_files(loads_first, has_optimizer, kill_step):
    output = output_writers.keep_best_by_hand(loads_first=loads_first, has_optimizer=has_optimizer, kill_step=kill_step)
    lines = {f"step-{step}": b"%d\n" % step for step in range(1, 8)}
    assert read_directory(output) == lines | {"log": b"".join(lines.values())}


def test_round_without_a_checkpoint_starts_empty():
    assert output_writers.fail_before_first_save() == ["round-1"]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        *((kind, "keeps state in memory") for kind in ("gzip", "zip", "parquet", "sqlite")),
        *((kind, "would open and truncate it again") for kind in ("after load", "in the loop")),
    ],
)
def test_writer_that_cannot_continue_fails_at_the_first_save(set_constant, kind, message):
    set_constant("checkpoint.output_files.CLOSE_TIMEOUT_SECONDS", 0)
    with pytest.raises(ValueError, match=f"data in `output_folder\\(\\)`.*{message}"):
        output_writers.keep_writer_open(kind=kind)


def test_tensorboard_has_each_step_once():
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = accumulator.EventAccumulator(output_writers.log_to_tensorboard().path, purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 10))


def summarize_lightning_files(files):
    """A .ckpt file holds paths, which differ between runs."""
    return {name: None if name.endswith(".ckpt") else data for name, data in files.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("shape", "fault_point"), [("1x1", 11), ("1x1", "end"), thorough("1x2", 11), thorough("2x1", 7)]
)
def test_lightning_logs_and_checkpoints_are_exact(shape, fault_point):
    expected = summarize_lightning_files(run_baseline(output_writers.fit_lightning, shape))
    assert sum(name.startswith("lightning_logs/version_0/checkpoints/") for name in expected) == 3
    assert summarize_lightning_files(run(output_writers.fit_lightning, shape, at=fault_point)) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.frameworks
@pytest.mark.thorough
def test_lightning_rotates_restored_checkpoints_at_another_path(submit):
    task, inputs = output_writers.fit_lightning, {"plan": json.dumps({"at": 11, "fault": "raise"})}
    first_attempt = submit(task, inputs).start()
    first_attempt.get_failure()
    files = read_directory(submit(task, inputs, previous=first_attempt).start().get_outputs())
    assert summarize_lightning_files(files) == summarize_lightning_files(run_baseline(task, "1x1"))


def test_restarts_leave_no_copies_on_the_disk():
    assert 10**6 <= output_writers.measure_disk_use() < 2 * 10**6


def test_failed_job_stores_files_with_brackets(submit, bucket):
    names = ["hidden=[64].txt", "seed[1].txt", "seed1.txt", "any*?.txt", *(f"part-{index}" for index in range(100))]
    job = submit(output_writers.fail_with_files, {"names": names}, bucket=bucket).start()
    directory = re.search(r"`output_folder\(\)` is in (\S+)", job.get_failure().message)[1]
    stored = {path.partition("/round-0/")[2]: bucket.files.cat_file(path) for path in bucket.files.find(directory)}
    assert stored == {name: name.encode() for name in names}


@pytest.mark.parametrize(("shape", "fault"), [("1x1", "raise"), ("2x1", "kill")])
def test_error_names_the_latest_checkpoint(run_task, shape, fault):
    with pytest.raises((ValueError, JobFailedError, AssertionError)) as raised:
        run_task(with_topology(output_writers.fail_after_save, shape), fault=fault)
    path = re.search(r"The latest checkpoint, of step 7, is (\S+)", str(raised.value))[1]
    assert Path(path, "manifest.json").exists()


def test_report_and_log_name_the_checkpoint(submit):
    job = submit(output_writers.save_once).start()
    job.get_outputs()
    path = Path(re.search(r"latest checkpoint is <code>(.*?)</code>", job.read("deck.html").decode())[1])
    assert (path / "manifest.json").exists()
    assert f"Checkpoints are saved in {path.parent}" in job.read_log(0)


def test_waiting_for_a_stuck_rank_in_a_save_is_a_stall():
    with pytest.raises(JobFailedError, match="stall_timeout"):
        output_writers.stall_during_save()
