"""The best checkpoint, a chosen step, and weights from another training."""

import json

import pytest
import torch
from tasks import stored_trainings
from tasks.common import with_topology
from tasks.stored_trainings import make_model

from flytekitplugins.pytorch.checkpoint import Checkpoints, load_weights

BEST_RESULT = [[True, True, False, False, True, False, False], 10, 10.0]


@pytest.mark.parametrize(
    ("shape", "kill_epoch"),
    [("1x2", 4), *(pytest.param("1x1", epoch, marks=pytest.mark.thorough) for epoch in (-1, 0, 6))],
)
def test_best_checkpoint_is_exact_after_a_restart(tmp_path, shape, kill_epoch):
    task = with_topology(stored_trainings.track_best, shape, max_restarts=1)
    assert json.loads(task(kill_epoch=kill_epoch, folder=str(tmp_path))) == BEST_RESULT
    assert sorted(path.name.endswith("-best") for path in (tmp_path / "default").iterdir()) == [False, False, True]


@pytest.mark.thorough
def test_best_checkpoint_of_an_earlier_attempt_is_found(submit):
    first_attempt = submit(stored_trainings.track_best, {"kill_epoch": 6}).start()
    first_attempt.restarts_pods = False
    assert not first_attempt.finish().succeeded
    retry = submit(stored_trainings.track_best, {"kill_epoch": -1}, previous=first_attempt).start()
    assert json.loads(retry.get_outputs()) == BEST_RESULT
    model = torch.nn.Linear(1, 1, bias=False)
    load_weights(model, f"{retry.prefix}/raw", step="best")
    assert model.weight.item() == 10


def save_steps(directory, steps, **options):
    model = torch.nn.Linear(1, 1, bias=False)
    checkpoints = Checkpoints(model, folder=directory, **options)
    for step in steps:
        torch.nn.init.constant_(model.weight, step)
        checkpoints.save(step)
        checkpoints.save_best(-abs(step - 2), mode="MAX", step=step)
    checkpoints.wait()
    return model, checkpoints


def test_chosen_step_is_loaded(tmp_path):
    model, checkpoints = save_steps(tmp_path, range(1, 8), keep=3)
    for selector, step in [(5, 5), ("6", 6), ("BEST", 2), (2, 2), ("latest", 7)]:
        assert Checkpoints(model, folder=tmp_path).load(step=selector) == model.weight.item() == step
    with pytest.raises(FileNotFoundError, match=r"no checkpoint of step 4, only of the steps \[2, 5, 6, 7\]"):
        checkpoints.load(step=4)
    checkpoints.load(step=5)
    with pytest.raises(ValueError, match=r"would undo `load\(step=...\)`"):
        checkpoints.steps(range(3))


def test_best_score_outlives_the_object(tmp_path):
    model, _ = save_steps(tmp_path, [2])
    with Checkpoints(model, folder=tmp_path) as checkpoints:
        assert not checkpoints.save_best(-1, "max", step=3)
        checkpoints.save(3)
    assert Checkpoints(model, folder=tmp_path).load(step="best") == 2


def test_best_checkpoint_that_follows_the_latest_is_kept(tmp_path):
    model = torch.nn.Linear(1, 1)
    with Checkpoints(model, torch.optim.SGD(model.parameters()), folder=tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step)
            checkpoints.save_best(-step, step=step)
    checkpoints = Checkpoints(model, torch.optim.SGD(model.parameters()), folder=tmp_path)
    assert checkpoints.load() == 2
    checkpoints.save(3)
    assert checkpoints.load(step="best") == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda checkpoints: checkpoints.save_best(1), "`step` must be the number of finished steps"),
        (lambda checkpoints: checkpoints.save_best(torch.ones(2), step=1), "`score` must be a number"),
        (lambda checkpoints: checkpoints.save_best(1, "lowest"), '`mode` must be "min"'),
        (lambda checkpoints: checkpoints.load(step="first"), '"latest" or "best"'),
        (lambda checkpoints: checkpoints.load(step="best"), "There is no best checkpoint"),
    ],
)
def test_invalid_call_is_rejected(tmp_path, call, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        call(Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path))


@pytest.mark.parametrize("source", ["directory", "export"])
def test_warm_start_reports_the_skipped_keys(tmp_path, source):
    checkpoints = Checkpoints(trained := make_model(), folder=tmp_path)
    checkpoints.save(1)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Identity(), torch.nn.Linear(7, 2), torch.nn.PReLU())
    head = model[2].weight.clone()
    skipped = load_weights(torch.compile(model), tmp_path if source == "directory" else checkpoints.export())
    assert (skipped.missing_keys, skipped.mismatched_keys) == (["3.weight"], ["2.bias", "2.weight"])
    assert skipped.unexpected_keys == sorted(f"1.{key}" for key in trained[1].state_dict())
    assert torch.equal(model[0].weight, trained[0].weight) and torch.equal(model[2].weight, head)
    with pytest.raises(ValueError, match="has no weight that fits the model"):
        load_weights(torch.nn.Linear(5, 7), tmp_path)


def test_sharded_model_starts_from_sharded_weights(tmp_path):
    with_topology(stored_trainings.save_model, "1x2")(folder=str(tmp_path / "run"), kind="fsdp")
    task = with_topology(stored_trainings.start_with_new_head, "1x3")
    assert task(source=str(tmp_path / "run"), expected_path=str(tmp_path / "run-0.pt")) == ["2.bias", "2.weight"]
