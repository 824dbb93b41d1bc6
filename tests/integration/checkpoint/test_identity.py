"""A training resumes only its own checkpoint: by its name, its hyperparameters, its data and the task's inputs."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from flytekit import FlyteFile, task
from tasks import identities
from tasks.common import read_markers, with_topology
from tasks.identities import fit
from torch.optim import lr_scheduler

from flytekitplugins.pytorch import PyTorch
from flytekitplugins.pytorch.checkpoint import Checkpoints, FolderCheckpoints

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("style", ["steps", "load", "load without optimizer", "same model", "files", "one folder"])
def test_second_unnamed_training_fails_without_a_restart(tmp_path, style):
    with pytest.raises(ValueError, match='`name` is required.*name=f"fold-{fold}"'):
        identities.train_twice(style=style, directory=str(tmp_path))
    assert read_markers(tmp_path, "round") == {0: "0"}


def test_conflict_in_pods_is_not_retried(submit, tmp_path):
    inputs = {"style": "steps", "directory": str(tmp_path)}
    failure = submit(with_topology(identities.train_twice, "2x1", max_restarts=2), inputs).start().get_failure()
    assert ("`name` is required" in failure.message, failure.retryable) == (True, False)
    assert read_markers(tmp_path, "round") == {0: "0", 1: "0"}


def test_trainings_with_one_name_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="An earlier training of this task.*instead of 'trial'"):
        identities.train_twice(style="one name", directory=str(tmp_path))


def test_unnamed_training_may_be_saved_exported_and_read_by_other_objects():
    assert identities.use_several_objects() == [3, 6]


def test_training_may_roll_back_after_changing_its_rate(tmp_path):
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), lr=1)
    checkpoints = Checkpoints(model, optimizer, folder=tmp_path)
    checkpoints.save(1)
    optimizer.param_groups[0]["lr"] = 0.5
    assert (checkpoints.load(), optimizer.param_groups[0]["lr"]) == (1, 1)


def test_numbered_training_of_an_earlier_release_loads_by_name(tmp_path):
    fit(tmp_path, name="default-2")
    (tmp_path / "trainings.json").write_text("[1]")
    assert fit(tmp_path, name="default-2").steps == []


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"lr": 0.2}, r"lr of optimizer0 is 0.2, and was 0.1.*accept_changes=\['lr'\]"),
        ({"optimizer_class": torch.optim.Adam}, "optimizer0 is Adam, and was SGD"),
        ({"make_scheduler": lr_scheduler.StepLR}, "it has no StepLR of optimizer0"),
        ({"sample_count": 16}, "dataset_length is 16, and was 8"),
        ({"target": 2.0}, r"other samples.*accept_changes=\['dataset'\]"),
        ({"lr": 0.2, "batch_size": 4}, r"batch_size is 4, and was 2.*accept_changes=\['batch_size', 'lr'\]"),
        ({"epochs": 1}, "after no step.*epochs is 1, and it has reached 2"),
        ({"epochs": 2, "max_steps": 3}, "max_steps is 3, and it has reached 8"),
    ],
)
@pytest.mark.parametrize("form", ["steps", "epochs"])
def test_different_training_is_rejected(tmp_path, form, change, expected_text):
    fit(tmp_path, form=form)
    if form == "epochs":  # It sees the optimizer before the loader.
        expected_text = "lr of optimizer0" if "batch_size" in change else expected_text
    with pytest.raises(ValueError, match=expected_text):
        fit(tmp_path, form=form, **{"epochs": 3} | change)
    assert fit(tmp_path, form=form, epochs=3).steps == [9, 10, 11, 12]


@pytest.mark.parametrize("accepted", [["lr", "weight_decay"], "lr, weight_decay"])
def test_accepted_hyperparameters_take_effect_and_are_recorded(tmp_path, accepted):
    fit(tmp_path)
    changes = {"lr": 0.2, "weight_decay": 0.5}
    assert fit(tmp_path, epochs=3, accept_changes=accepted, **changes).rates == [0.2] * 4
    run = fit(tmp_path, epochs=4, **changes)
    assert (run.rates, run.optimizer.param_groups[0]["weight_decay"]) == ([0.2] * 4, 0.5)


SCHEDULERS = {
    "cosine": lambda optimizer, length: lr_scheduler.CosineAnnealingLR(optimizer, length),
    "one cycle": lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=length),
    "warm-up": lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / length),
    "chained": lambda optimizer, length: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer, total_iters=length), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("change", [{}, {"lr": 0.2}])
def test_more_epochs_continue_on_the_new_schedule(tmp_path, kind, change):
    options = {"make_scheduler": SCHEDULERS[kind], "accept_changes": list(change)}
    fit(tmp_path / "extended", **options)
    extended, baseline = (fit(tmp_path / name, epochs=4, **options | change) for name in ("extended", "baseline"))
    assert extended.rates == pytest.approx(baseline.rates[8:])


@pytest.mark.parametrize("form", ["steps", "epochs"])
def test_accepted_batch_size_skips_and_repeats_no_sample(tmp_path, form):
    first = fit(tmp_path, form=form, max_steps=5)
    second = fit(tmp_path, form=form, batch_size=4, max_steps=6, accept_changes="batch_size")
    third = fit(tmp_path, form=form, batch_size=4)
    assert sorted(first.indexes[8:] + second.indexes + third.indexes) == list(range(8))


def test_accepted_dataset_length_starts_the_epoch_again(tmp_path):
    fit(tmp_path, max_steps=5)
    assert sorted(fit(tmp_path, sample_count=12, accept_changes="dataset_length").indexes) == list(range(12))


def test_rate_and_batch_size_may_follow_the_world_size(tmp_path):
    with_topology(identities.scale_with_world, "1x2")(directory=str(tmp_path), epochs=1)
    assert with_topology(identities.scale_with_world, "1x1")(directory=str(tmp_path), epochs=2) == [0.1] * 3


@dataclass
class Config:
    token: str
    weights: dict[str, float]


@task(task_config=PyTorch())
def train_with_inputs(
    directory: str,
    config: Config,
    file: FlyteFile,
    scale: torch.Tensor,
    seed: int = 0,
    epochs: int = 2,
    accepted: str = "accepted",
) -> int:
    return len(fit(directory, epochs=epochs, accept_changes=f"accepted,{accepted}").steps)


def test_finished_training_is_returned_only_for_equal_inputs(tmp_path, caplog):
    def train(file_name="a", text="rows", **changes):
        (tmp_path / file_name).write_text(text)
        inputs = {"config": Config("secret-1", {"a": 1.0, "b": 2.0}), "scale": torch.ones(2)} | changes
        return train_with_inputs(directory=str(tmp_path / "saved"), file=FlyteFile(str(tmp_path / file_name)), **inputs)

    assert [train(), train(file_name="copy", config=Config("secret-1", {"b": 2.0, "a": 1.0}))] == [8, 0]
    for changes, expected_text in [
        ({"seed": 1}, r"the input seed is 1, and was 0.*accept_changes=\['seed'\]"),
        ({"text": "other rows"}, "the input file has changed"),
        ({"scale": torch.zeros(2)}, "the input scale has changed"),
        ({"config": Config("secret-2", {"a": 1.0, "b": 2.0})}, "the input config has changed"),
    ]:
        with pytest.raises(ValueError, match=f"after no step.*{expected_text}"):
            train(**changes)
    assert train(seed=1, accepted="seed") == 0
    caplog.clear()
    assert train(seed=2, epochs=3) == 4
    assert "the input seed is 2, and was 0; the input epochs is 3, and was 2" in caplog.text
    assert not any("secret" in path.read_text() for path in tmp_path.rglob("manifest.json"))


def test_own_loop_without_a_step_is_rejected_for_other_inputs(tmp_path):
    assert [identities.fit_in_own_loop(directory=str(tmp_path), target=1.0) for _ in range(2)] == [3, 0]
    with pytest.raises(ValueError, match="after no step.*the input target is 2.0, and was 1.0"):
        identities.fit_in_own_loop(directory=str(tmp_path), target=2.0)


def test_resume_logs_its_step_and_path_in_one_line(tmp_path, caplog):
    fit(tmp_path)
    fit(tmp_path)
    [message] = caplog.messages
    manifest = json.loads(Path(message.removeprefix("Resuming from step 8: "), "manifest.json").read_text())
    assert manifest["step"] == 8


@pytest.mark.parametrize("suffix", ["", "/{checkpoint}", "/{checkpoint}/manifest.json"])
@pytest.mark.parametrize("name", ["default", "fold-1"])
def test_folder_within_a_training_is_rejected(tmp_path, name, suffix):
    fit(tmp_path, name=name)
    folder = f"{tmp_path}/{name}" + suffix.format(checkpoint=max((tmp_path / name).iterdir()).name)
    expected_text = f"Pass folder='{tmp_path}'" + " and name='fold-1'" * (name != "default") + ","
    for create in (FolderCheckpoints, lambda **options: Checkpoints(torch.nn.Linear(1, 1), **options)):
        with pytest.raises(ValueError, match=expected_text):
            create(folder=folder)


def test_directory_that_is_named_like_a_checkpoint_is_allowed(tmp_path):
    fit(tmp_path / "20270108-0123abcd")
    assert len(fit(tmp_path).steps) == 8
