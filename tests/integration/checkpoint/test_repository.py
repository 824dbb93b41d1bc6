"""Which checkpoint a training finds, and what happens if it is corrupt or does not match the model."""

import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from flytekit import FlyteDirectory
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import TESTS
from tasks import long_jobs, mapped_tasks, trainings
from tasks.common import read_markers, with_topology
from tasks.long_jobs import compute_baseline_weights
from tasks.trainings import make_config

from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.checkpoint.locations import parse_directory


def make_model(count=2, value=0):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(count)))
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, value)
    return model


def save_steps(directory, *steps):
    """Save a checkpoint at each step, with every weight equal to the step. Return the checkpoints' directories."""
    for step in steps:
        Checkpoints(model := make_model(value=step), torch.optim.SGD(model.parameters()), folder=directory).save(step)
    return sorted(Path(directory, "default").iterdir())


def load_and_check(directory):
    model = make_model()
    step = Checkpoints(model, torch.optim.SGD(model.parameters()), folder=directory).load()
    assert all((parameter == step).all() for parameter in model.parameters())
    return step


@given(st.sampled_from(["manifest.json", "rank-0.bin"]), st.sampled_from(["truncate", "flip"]), st.floats(0, 0.999))
def test_corruption_at_any_offset_is_detected(name, corruption, position):
    with tempfile.TemporaryDirectory() as directory:
        path = save_steps(directory, 10, 20)[-1] / name
        data = bytearray(path.read_bytes())
        offset = int(position * len(data))
        data[offset:] = b"" if corruption == "truncate" else bytes([data[offset] ^ 0x40]) + data[offset + 1 :]
        path.write_bytes(data)
        assert load_and_check(directory) == 10


def test_fallback_is_logged_and_fails_if_all_are_corrupt(tmp_path, caplog):
    older, latest = save_steps(tmp_path, 10, 20)
    (latest / "rank-0.bin").unlink()
    assert load_and_check(tmp_path) == 10
    assert f"{latest} is corrupt (rank-0.bin is missing" in caplog.text
    (older / "manifest.json").write_text("")
    with pytest.raises(RuntimeError, match=r"(?s)All checkpoints are corrupt.*rank-0.bin.*manifest.json"):
        load_and_check(tmp_path)


def test_corruption_in_one_rank_file_makes_all_ranks_fall_back(tmp_path):
    train = with_topology(trainings.train_and_describe, "1x2")
    inputs = {"training_config": make_config(wrapper="none"), "directory": str(tmp_path)}
    at_step_two = train(**inputs, last_step=2)
    train(**inputs, last_step=3)
    os.truncate(max(tmp_path.rglob("rank-1.bin")), 100)
    assert train(**inputs, last_step=2) == at_step_two


@pytest.mark.parametrize(
    ("model", "options", "expected_text"),
    [
        (make_model(1), {}, "the model lacks 1.bias, 1.weight"),
        (make_model(3), {}, "the checkpoint lacks 2.bias, 2.weight"),
        (make_model().to("meta"), {}, "the meta device has 0.bias"),
        (make_model(), {"optimizer": [torch.optim.SGD(make_model().parameters())] * 2}, "holds no optimizer1"),
        (make_model(), {"extras": {"best": 0}}, r"holds no extras\['best'\]"),
    ],
)
def test_mismatch_error_names_the_difference(tmp_path, model, options, expected_text):
    save_steps(tmp_path, 1)
    with pytest.raises(ValueError, match=expected_text):
        Checkpoints(model, **options, folder=tmp_path).load()


def test_optimizer_parameters_are_matched_by_name(tmp_path):
    model = make_model(value=1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    Checkpoints(model, optimizer, folder=tmp_path).save(1)
    with pytest.raises(ValueError, match="parameters of group 0: 1.bias, 1.weight"):
        Checkpoints(model, torch.optim.Adam(model[0].parameters()), folder=tmp_path).load()
    reverse = torch.optim.Adam(list(model.parameters())[::-1])
    Checkpoints(model, reverse, folder=tmp_path).load()
    assert all(torch.equal(reverse.state[p]["exp_avg"], optimizer.state[p]["exp_avg"]) for p in model.parameters())


@pytest.mark.parametrize("value", [Path("best.pt"), lambda: 0], ids=["unsafe to load", "cannot be pickled"])
def test_unloadable_state_fails_the_first_save(tmp_path, value):
    with pytest.raises(TypeError, match=r"extras\['odd'\] must be tensors"):
        Checkpoints(make_model(), extras={"odd": value}, folder=tmp_path).save(1)


def test_plain_extras_load_into_an_empty_dict(tmp_path):
    Checkpoints(make_model(), extras={"best": 0.9, "empty": torch.empty(0, 2)}, folder=tmp_path).save(1)
    Checkpoints(make_model(), extras=(extras := {}), folder=tmp_path).load()
    assert (extras["best"], extras["empty"].shape) == (0.9, (0, 2))


def test_random_state_false_keeps_the_generators(tmp_path):
    save_steps(tmp_path, 1)
    checkpoints, before = Checkpoints(make_model(), folder=tmp_path, random_state=False), torch.get_rng_state()
    checkpoints.load()
    assert torch.equal(torch.get_rng_state(), before)


def test_required_load_fails_without_a_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        Checkpoints(make_model(), folder=tmp_path).load(required=True)


def test_newer_format_is_rejected(tmp_path):
    (save_steps(tmp_path, 1, 2)[-1] / "manifest.json").write_text('{"format": 4}')
    with pytest.raises(ValueError, match="upgrade"):
        load_and_check(tmp_path)


def test_older_writer_cannot_supersede_or_prune_a_newer_checkpoint(tmp_path):
    old = Checkpoints(make_model(value=99), folder=tmp_path, keep=1)
    old.save(99)
    save_steps(tmp_path, 5)
    for _ in range(3):
        old.save(99)
    assert load_and_check(tmp_path) == 5


def test_retry_waits_for_the_previous_attempt_to_save(submit, tmp_path):
    first = submit(trainings.save_during_grace_period, {"directory": str(tmp_path)}).start()
    first.wait_until(lambda: read_markers(tmp_path, "training"), "the first attempt")
    first.drain(0)
    first.wait_until(lambda: "stopping.json" in first.list_result_files(), "the stop marker")
    second = submit(trainings.save_during_grace_period, {"directory": str(tmp_path)}, previous=first).start()
    second.wait_until(lambda: "still shutting down" in second.read_log(0), "the retry to wait")
    (tmp_path / "go").touch()
    assert second.get_outputs() == 9


def test_local_map_items_have_separate_checkpoints():
    assert mapped_tasks.map_targets(targets=[1.0, 2.0, 3.0]) == ["1 from 0", "2 from 0", "3 from 0"]


@pytest.mark.parametrize(
    ("style", "expected"),
    [("named", ["1 from 3", "2 from 2", "3 from 0"]), ("skips, named", ["2 from 2", "3 from 0"])],
)
def test_each_fold_resumes_its_own_checkpoint(style, expected):
    assert trainings.train_folds(style=style) == expected


def test_directory_argument_is_normalized(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    as_input = FlyteDirectory(str(tmp_path))
    as_input._remote_source = "s3://bucket/run"
    remote = [
        "s3://bucket/run/",
        " s3://bucket/run ",
        Path("s3://bucket/run"),
        FlyteDirectory("s3://bucket/run"),
        as_input,
    ]
    assert set(map(parse_directory, remote)) == {"s3://bucket/run"}
    assert set(map(parse_directory, ["run", tmp_path / "run", f"file://{tmp_path}/run"])) == {f"{tmp_path}/run"}
    for invalid_value in ("", " ", 3):
        with pytest.raises(ValueError, match="`folder` must be"):
            parse_directory(invalid_value)


def test_brackets_are_allowed_in_remote_directory_and_name(bucket, tmp_path):
    def open_checkpoints():
        return Checkpoints(torch.nn.Linear(1, 1), folder="s3://flyte/hidden=[64, 64]", name="fold [1]")

    with bucket.use_in_flytekit(tmp_path):
        for step in (1, 2, 3):
            open_checkpoints().save(step)
        assert open_checkpoints().load() == 3
    assert len(bucket.files.find("flyte/hidden=[64, 64]/fold [1]")) == 4


@pytest.fixture
def format_1(tmp_path):
    """A copy of a checkpoint in format 1."""
    shutil.copytree(TESTS / "data" / "format-1", tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_format_1_loads_and_training_continues(format_1):
    for start in (2, 3):
        model, optimizer, step = long_jobs.make_training(lambda model: model)
        checkpoints = Checkpoints(model, optimizer, folder=format_1)
        assert checkpoints.load() == start
        step(start + 1)
        assert long_jobs.get_weights(model) == pytest.approx(compute_baseline_weights(start + 1), abs=1e-6)
        checkpoints.save(start + 1)


@pytest.mark.parametrize(("wrapper", "ranks"), [("fsdp", 3), pytest.param("ddp", 1, marks=pytest.mark.thorough)])
def test_format_1_reshards_with_extras(tmp_path, wrapper, ranks):
    """`expected.json` is what the two ranks that wrote it reported."""
    shutil.copytree(TESTS / "data" / "format-1-fsdp", tmp_path, dirs_exist_ok=True)
    inputs = {
        "training_config": make_config("tied", wrapper, extras=["schedule"]),
        "directory": str(tmp_path),
        "last_step": 2,
    }
    actual = json.loads(with_topology(trainings.train_and_describe, f"1x{ranks}")(**inputs))[-1]
    assert json.loads((tmp_path / "expected.json").read_text()).items() <= actual.items()


@pytest.mark.parametrize(
    ("name", "data", "expected_text"),
    [
        (".metadata", pickle.dumps(print), r"must not contain builtins\.print"),
        ("__0_0.distcp", b"cut", "a shard cannot"),
    ],
)
def test_format_1_executes_no_code_and_reports_corruption(format_1, name, data, expected_text):
    next(format_1.rglob(name)).write_bytes(data)
    with pytest.raises(RuntimeError, match=expected_text):
        Checkpoints(*long_jobs.make_training(lambda model: model)[:2], folder=format_1).load()


def test_format_1_imports_no_module_that_its_index_names(format_1):
    next(format_1.rglob(".metadata")).write_bytes(b"ctorch.utils.model_dump\nSize\n.")
    with pytest.raises(RuntimeError, match="must not contain torch.utils.model_dump.Size"):
        Checkpoints(*long_jobs.make_training(lambda model: model)[:2], folder=format_1).load()
    assert "torch.utils.model_dump" not in sys.modules


def test_format_1_does_not_report_a_lack_of_memory_as_corruption(format_1, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate") as raised:
        Checkpoints(*long_jobs.make_training(lambda model: model)[:2], folder=format_1).load()
    assert "corrupt" not in str(raised.value)


@given(st.floats(0, 0.999), st.integers(0, 255))
@settings(max_examples=30)
def test_damaged_index_of_format_1_loads_or_names_the_checkpoint(position, byte):
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(TESTS / "data" / "format-1", directory, dirs_exist_ok=True)
        data = bytearray((path := next(Path(directory).rglob(".metadata"))).read_bytes())
        data[int(position * len(data))] = byte
        path.write_bytes(data)
        try:
            assert Checkpoints(*long_jobs.make_training(lambda model: model)[:2], folder=directory).load() == 2
        except (RuntimeError, ValueError) as error:
            assert directory in str(error)
