"""Flyte 2 tasks as plain pods and JobSets. `test_fault_table.py` has the faults that both front ends share."""

import asyncio
import importlib.util
import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas
import pytest
import torch
from flyte.io import DataFrame, Dir, File
from flyteidl2.core.execution_pb2 import ErrorDocument
from tasks import flyte2_tasks
from tasks.flyte2_tasks import Color, Limits, Sample, resize

pytestmark = pytest.mark.flyte2
thorough = pytest.mark.thorough


@pytest.fixture
def store(bucket, monkeypatch):
    """The bucket, with which the SDK in this process is configured too."""
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    return bucket


@pytest.mark.parametrize(
    ("task", "shape", "fields"),
    [
        (flyte2_tasks.count_ranks_async, "1x1", {}),
        pytest.param(flyte2_tasks.count_ranks, "1x1", {"use_job_set": True}, marks=thorough),
        pytest.param(flyte2_tasks.count_ranks, "1x2", {}, marks=pytest.mark.real_processes),
        (flyte2_tasks.count_ranks_async, "2x1", {}),
    ],
)
def test_ranks_form_a_group_with_empty_logs(submit_action, task, shape, fields):
    action = submit_action(resize(task, shape, **fields)).start()
    assert action.get_outputs() == int(shape[0]) * int(shape[2])
    assert [action.read_log(index) for index in action.processes] == [""] * int(shape[0])


@pytest.mark.parametrize("shape", [pytest.param("1x1", marks=thorough), "2x2"])
def test_values_pass_in_and_out_and_a_node_downloads_a_file_once(submit_action, store, tmp_path, shape):
    root, (node_count, nproc_per_node) = f"{store.url}/{tmp_path.name}", map(int, shape.split("x"))
    store.files.pipe({f"{root}/file.txt": b"file", f"{root}/data/a/b.txt": b"directory"})
    inputs = {
        "sample": Sample(Color.RED, File(path=f"{root}/file.txt")),
        "limits": Limits(start=datetime(2027, 1, 1, tzinfo=UTC), duration=timedelta(hours=1)),
        "data": Dir(path=f"{root}/data"),
        "table": DataFrame.from_df(pandas.DataFrame({"x": [1, 2]})),
        "weights": dict(torch.nn.Linear(1000, 1000).state_dict()),
    }
    action = submit_action(resize(flyte2_tasks.pass_values, shape), inputs, bucket=store).start()
    sample, limits, texts, table, model, files = action.get_outputs()
    assert (sample, limits, texts) == (inputs["sample"], inputs["limits"], ["file", "directory", "file", "None"])
    assert asyncio.run(table.open(pandas.DataFrame).all())["x"].tolist() == [2, 4]
    assert type(model) is torch.nn.Linear
    assert torch.equal(model.weight, inputs["weights"]["weight"])
    assert len(action.read("outputs.pb")) < 10_000
    parts = [f"rank {rank}" for rank in range(node_count * nproc_per_node)]
    assert [store.files.cat_file(file.path).decode() for file in files] == [
        *parts,
        "in the output directory",
        "temporary",
    ]
    downloads = re.findall(rf"GET /flyte/{tmp_path.name}/(\S+\.txt)", store.requests.read_text())
    # The file is also downloaded to a path that the task names.
    assert nproc_per_node == 1 or sorted(downloads) == ["data/a/b.txt"] * node_count + ["file.txt"] * 2 * node_count


def test_training_resumes_with_its_files_and_report(submit_action, store):
    action = submit_action(resize(flyte2_tasks.train_model, "2x1", max_restarts=1), {"kill_step": 5}, bucket=store)
    weights, first_step, directory = action.start().get_outputs()
    assert (store.files.cat_file(weights.path), first_step) == (
        Path(flyte2_tasks.train_model()[0].path).read_bytes(),
        5,
    )
    names = {path.rpartition("/")[2] for path in store.files.find(directory.path)}
    assert names == {f"step #{step}?-{rank}" for step in range(1, 13) for rank in range(2)}
    assert len(store.files.glob(f"{action.outputs}/raw/*-sharded/*/*/manifest.json")) == 2
    page = action.read("report.html").decode()
    assert re.findall(r'handleLinkClick\(this\)">(.*?)<', page) == ["PyTorch run", "main"]
    assert re.findall(r"the tab of rank \d", page) == ["the tab of rank 0"]
    assert "loss" in page
    assert store.files.info(f"{action.outputs}/report.html", refresh=True)["ContentType"] == "text/html"


@pytest.mark.skipif(not importlib.util.find_spec("flytekit"), reason="needs flytekit")
@pytest.mark.parametrize("first_version", [1, pytest.param(2, marks=thorough)])
def test_checkpoint_of_one_version_resumes_under_the_other(submit, submit_action, store, tmp_path, first_version):
    from tasks import shared_trainings

    def train(version, **inputs):
        if version == 2:
            weights, first_step, _ = submit_action(flyte2_tasks.train_model, inputs, bucket=store).start().get_outputs()
            return store.files.cat_file(weights.path), first_step
        result = submit(shared_trainings.train_model, inputs, bucket=store).start().finish()
        weights, first_step = (result.literals.literals[name].scalar for name in ("o0", "o1"))
        return store.files.cat_file(weights.blob.uri), first_step.primitive.integer

    folder = f"{store.url}/{tmp_path.name}"
    train(first_version, folder=folder, max_steps=5)
    expected_weights = Path(shared_trainings.train_model()[0].path).read_bytes()
    assert train(3 - first_version, folder=folder) == (expected_weights, 6)


@pytest.mark.parametrize(
    ("shape", "is_system_error"), [("2x1", True), ("1x1", True), pytest.param("2x1", False, marks=thorough)]
)
def test_earlier_error_does_not_outvote_a_later_success(submit_action, shape, is_system_error):
    task = resize(flyte2_tasks.fail_first_launch, shape).override(retries=int(not is_system_error))
    action = submit_action(task, {"directory": "", "is_system_error": is_system_error}).start()
    assert action.get_outputs() == 7
    assert [(failure.is_system_error, "once" in failure.message) for failure in action.failures] == [
        (is_system_error, True)
    ]


def test_error_of_an_overlapping_set_does_not_outvote_a_success(submit_action, tmp_path):
    action = submit_action(flyte2_tasks.wait_for_release, {"directory": str(tmp_path)}).start()
    action.run_until(lambda: len(list(tmp_path.glob("pid-*"))) == 2, "the ranks")
    document = ErrorDocument(error={"message": "from the old pods", "origin": "USER"})
    action.files.pipe_file(f"{action.outputs}/error.pb", document.SerializeToString())
    (tmp_path / "go").touch()
    assert action.finish().succeeded


def test_non_recoverable_error_is_final(submit_action):
    action = submit_action(
        resize(flyte2_tasks.inject_fault, "1x1", max_restarts=1).override(retries=2),
        {"fault": "final", "rank": 0, "rounds": 1},
    )
    assert (action.start().get_failure().code, action.attempt) == ("NonRecoverableError", 1)


def evict_repeatedly(action, directory, count):
    """Return once the task has started again after the last eviction."""
    for start_count in range(1, count + 2):
        action.run_until(lambda number=start_count: len(list(directory.glob("start-*"))) == number, "a start")
        if start_count <= count:
            action.evict(0)


@pytest.mark.parametrize(
    ("fields", "retries", "expected_failures"),
    [({}, 1, [True, True, False, True]), pytest.param({"use_job_set": True}, 0, [], marks=thorough)],
)
def test_one_node_survives_its_fourth_eviction(submit_action, tmp_path, fields, retries, expected_failures):
    task = resize(flyte2_tasks.train_until_released, "1x1", **fields).override(retries=retries)
    action = submit_action(task, {"directory": str(tmp_path)}).start()
    evict_repeatedly(action, tmp_path, 4)
    (tmp_path / "go").touch()
    assert action.finish().succeeded, action.format_logs()
    assert [failure.is_system_error for failure in action.failures] == expected_failures
    starts, ends = (
        [json.loads(p.read_text()) for p in sorted(tmp_path.glob(f"{name}-*"))] for name in ("start", "end")
    )
    assert starts[1:] == [step + 1 for step in ends[:-1]]


@pytest.mark.parametrize("pod_index", [1, pytest.param(0, marks=thorough)])
def test_evictions_without_progress_have_a_limit(submit_action, tmp_path, set_constant, pod_index):
    set_constant("supervisor.restart_limits.MAX_MEMBERSHIP_CHANGES", 1)
    action = submit_action(flyte2_tasks.wait_for_release, {"directory": str(tmp_path)}).start()
    for _ in range(2):
        action.run_until(lambda: len(list(tmp_path.glob("pid-*"))) == 2, "the ranks")
        for path in tmp_path.glob("pid-*"):
            path.unlink()
        action.evict(pod_index)
    result = action.get_failure()
    assert (result.code, result.retryable, result.is_system_error) == ("Interrupted", True, False)


@pytest.mark.parametrize("late_index", [0, pytest.param(1, marks=thorough)])
def test_pod_that_starts_after_join_timeout_reports_the_reason(submit_action, late_index):
    action = submit_action(resize(flyte2_tasks.count_ranks, "2x1", join_timeout=1)).start(1 - late_index)
    assert action.processes[1 - late_index].wait(60) == 0
    message = action.start_pod(late_index).get_failure().message
    assert "workers-0-1 to join" in message if late_index else "workers-0-0 did not answer" in message


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"controller": False}, "without its variables"),
        pytest.param({"env": {"FLYTE_PYTORCH_SETTINGS": '{"new": 1}'}}, "Use one version for both", marks=thorough),
        pytest.param({"env": {"BROKEN_IMAGE": "1"}}, "a_module_that_this_image_lacks", marks=thorough),
    ],
)
def test_failure_at_the_start_is_reported(submit_action, options, expected_text):
    assert expected_text in submit_action(flyte2_tasks.count_ranks, **options).start().get_failure().message


def test_access_that_is_denied_from_the_start_is_final(submit_action, store):
    action = submit_action(resize(flyte2_tasks.train_model, "1x1"), {"folder": "s3://flyte/private"}, bucket=store)
    with store.inject_fault("private", 403):
        result = action.start().get_failure()
    assert (result.retryable, "s3://flyte/private, because access is denied" in result.message) == (False, True)


def test_failed_upload_of_an_output_is_a_system_failure(submit_action, store, set_constant):
    set_constant("storage.MAX_ATTEMPTS", 1)
    action = submit_action(flyte2_tasks.train_model, bucket=store)
    with store.inject_fault(f"PUT .*{action.name}.*safetensors", 403):
        action.start().run_until(lambda: action.failures, "the first launch to end")
    assert [(failure.is_system_error, "Could not upload" in failure.message) for failure in action.failures] == [
        (True, True)
    ]
    assert action.get_outputs()[1] == 0  # The second launch has no step left.


SCRIPT = """import os, signal, sys, time
from pathlib import Path
count_path = Path(sys.argv[2], "count")
count = int(count_path.read_text()) + 1 if count_path.exists() else 1
signal.signal(signal.SIGTERM, lambda *_: sys.exit(not count_path.write_text(str(count))))
Path(Path(sys.argv[1]).read_text(), f"start-{count}").touch()
time.sleep(1000 * (count == 1))
count_path.write_text(str(count))
"""


def test_script_resumes_from_its_persistent_directory(submit_action, store, tmp_path):
    root = f"{store.url}/{tmp_path.name}"
    store.files.pipe({f"{root}/train.py": SCRIPT.encode(), f"{root}/settings": bytes(tmp_path)})
    inputs = {"script": File(path=f"{root}/train.py"), "settings": File(path=f"{root}/settings")}
    action = submit_action(resize(flyte2_tasks.run_resuming_script, "1x1", use_job_set=True), inputs, bucket=store)
    evict_repeatedly(action.start(), tmp_path, 1)
    assert action.get_outputs() == "2"
