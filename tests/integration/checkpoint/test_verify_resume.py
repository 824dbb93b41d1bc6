"""`FLYTE_PYTORCH_VERIFY_RESUME` tells a right resume from a wrong one, and both from a nondeterministic task."""

import json

import pytest
import torch
from safetensors.torch import load_file
from tasks import basics, resumable_trainings, verified_trainings
from tasks.common import with_topology

from flytekitplugins.pytorch.checkpoint import Checkpoints

VARIABLE = "FLYTE_PYTORCH_VERIFY_RESUME"
SUCCESS_MESSAGE = "the resumed run equals the uninterrupted one"


@pytest.fixture(autouse=True)
def verify_after_step_three(monkeypatch):
    monkeypatch.setenv(VARIABLE, " 3")


def test_right_resume_returns_the_result_and_leaves_the_folder_alone(tmp_path, caplog):
    totals, file = with_topology(verified_trainings.train, "2x1")(directory=str(tmp_path))
    assert (totals["count"], sorted(load_file(file.download()))) == (8, ["bias", "weight"])
    assert (SUCCESS_MESSAGE in caplog.text, "Starting round 2" in caplog.text, list(tmp_path.iterdir())) == (
        True,
        True,
        [],
    )


@pytest.mark.parametrize(
    ("flaw", "expected_text"),
    [
        (
            "weights",
            "resumes wrongly.*after step 4 of the training 'default', in rank 0: model weight differs",
        ),
        ("early stop", "resumes wrongly.*only the second run has step 7"),
        ("output", r"resumes wrongly.*all steps are equal, but the output\[0\]\['count'\] is 5.0 instead of 8.0\."),
        ("file", r"resumes wrongly.*the file counts.pt in `output_folder\(\)` at \['count'\] differs"),
        ("unseeded", "nondeterministic by itself.*after step 1 "),
        ("time", r"nondeterministic by itself.*all steps are equal, but the output\[0\]\['time'\]"),
    ],
)
def test_first_difference_is_named(flaw, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        verified_trainings.train(flaw=flaw)


def test_own_loop_may_start_from_a_folder(tmp_path, caplog):
    torch.nn.init.ones_((model := torch.nn.Linear(1, 1)).bias)
    Checkpoints(model, folder=tmp_path).save(1)
    assert (verified_trainings.train_in_own_loop(pretrained=str(tmp_path)), SUCCESS_MESSAGE in caplog.text) == (7, True)


def test_task_without_checkpoints_runs_once(caplog):
    assert with_topology(basics.count_ranks, "1x1")() == 1
    assert "no resume to verify" in caplog.text


@pytest.mark.parametrize(("value", "expected_text"), [("9", "at most the task's last step, 8"), ("yes", "an integer")])
def test_invalid_step_is_rejected(monkeypatch, value, expected_text):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=f"`{VARIABLE}` must be {expected_text}"):
        verified_trainings.train()


@pytest.mark.thorough
@pytest.mark.frameworks
@pytest.mark.parametrize(
    "train",
    [resumable_trainings.train_with_lightning, resumable_trainings.train_with_transformers],
    ids=["lightning", "transformers"],
)
def test_resumable_is_verified_step_by_step(train):
    """The frameworks' own checkpoint files hold paths and times, so only these may differ."""
    with pytest.raises(ValueError, match="all steps are equal, but the file"):
        with_topology(train, "1x2")(plan=json.dumps({"epochs": 1}))
