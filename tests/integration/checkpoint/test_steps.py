"""With `steps`, `resumable` and `FolderCheckpoints`, an interrupted training equals the uninterrupted baseline."""

import json
import os
import signal
from collections import Counter

import network_hosts
import pytest
import torch
from fake_pods import PrivateDisks
from tasks import resumable_trainings
from tasks.common import read_markers, with_topology
from tasks.resumable_trainings import read_log

from flytekitplugins.pytorch import JobFailedError, resumable
from flytekitplugins.pytorch.checkpoint import Checkpoints, FolderCheckpoints

pytestmark = pytest.mark.filterwarnings("ignore")
THOROUGH_FRAMEWORK = [pytest.mark.thorough, pytest.mark.frameworks]
KINDS = {
    "loop": resumable_trainings.train_with_steps,
    "lightning": resumable_trainings.train_with_lightning,
    "transformers": resumable_trainings.train_with_transformers,
}


def train(kind, ranks=2, restarts=0, **plan):
    return with_topology(KINDS[kind], f"1x{ranks}", max_restarts=restarts)(plan=json.dumps(plan, default=str))


def make_case(kind, fault, at, quick=False, **plan):
    name = " ".join(map(str, [kind, fault, at, *plan.values()]))
    marks = [pytest.mark.thorough] * (not quick) + [pytest.mark.frameworks] * (kind != "loop")
    return pytest.param(kind, fault, at, plan, id=name, marks=marks)


@pytest.mark.parametrize(
    ("kind", "fault", "at", "plan"),
    [
        make_case("loop", "kill", 17, True),
        make_case("loop", "sigterm", 10, True, accumulate=5, save_every=None),
        make_case(
            "loop", "kill in save", 13, True, loader="subset", workers=2, variant="persistent", start_method="fork"
        ),
        make_case("loop", "kill", 19, loader="stream"),
        make_case("loop", "sigterm", 36, True),
        make_case("loop", "kill", 19, loader="subset with generator"),
        make_case("loop", "kill", 13, loader="subset"),
        make_case("loop", "kill", 5, loader="subset", workers=1, variant="persistent"),
        make_case("loop", "kill", 17, loader="subset", workers=1),
        make_case("loop", "kill", 17, loader="stateful"),
        make_case("loop", "kill", 13, loader="stateful", workers=2, start_method="fork"),
        make_case("loop", "kill", 30, save_every=0.01, ranks=3),
        make_case("lightning", "kill", 17, True, loader="same"),
        make_case("lightning", "sigterm", 4, accumulate=3, save_every=None),
        make_case("lightning", "kill", 13, workers=2),
        make_case("lightning", "kill", 27, loader="same", ranks=3, samples=72),
        make_case("lightning", "kill in save", 15, variant="frequent validation", epochs=1, samples=96),
        make_case("lightning", "kill", 17, loader="stream"),
        make_case("lightning", "kill", 17, loader="stateful"),
        make_case("lightning", "kill", 17, variant="fsdp"),
        make_case("lightning", "kill", 31, ranks=1, workers=1, variant="persistent"),
        make_case("transformers", "kill", 15, True, variant="masks"),
        make_case("transformers", "sigterm", 3, variant="lora", accumulate=5, save_every=None),
        make_case("transformers", "kill in save", 13, workers=1),
        make_case("transformers", "kill", 11, variant="max_steps", ranks=3),
        make_case("transformers", "kill", 27, variant="best"),
        make_case("transformers", "kill", 25, ranks=1),
    ],
)
def test_interrupted_training_equals_baseline(tmp_path, kind, fault, at, plan):
    assert train(kind, restarts=1, fault=fault, at=at, log=tmp_path, **plan) == train(kind, **plan)
    repeats = Counter(read_log(tmp_path, "steps"))
    assert repeats[1] == 1, "The training restarted from step 1."
    assert fault != "sigterm" or max(repeats.values()) == 1
    assert len(read_log(tmp_path, "after")) == plan.get("ranks", 2)


@pytest.mark.parametrize("kind", ["loop", *(pytest.param(k, marks=THOROUGH_FRAMEWORK) for k in list(KINDS)[1:])])
def test_resumable_training_equals_plain_loop_and_is_not_repeated(tmp_path, kind):
    plan = {"directory": tmp_path / "saved", "log": tmp_path, "epochs": 4}
    assert train(kind, **plan) == (plain := train(kind, variant="plain", epochs=4))
    steps = read_log(tmp_path, "steps")
    assert (train(kind, **plan), read_log(tmp_path, "steps")) == (plain, steps)


@pytest.mark.parametrize("kind", ["loop", *(pytest.param(k, marks=THOROUGH_FRAMEWORK) for k in list(KINDS)[1:])])
def test_resizing_skips_and_repeats_no_sample(tmp_path, kind):
    plan = {"directory": tmp_path / "saved", "log": tmp_path, "samples": 60, "epochs": 2, "save_every": 100}
    for ranks in (4, 2):
        at = max(read_log(tmp_path, "steps"), default=0) + 1
        with pytest.raises(JobFailedError, match="SIGTERM"):
            # transformers renumbers its steps for the new epoch length.
            train(kind, ranks, fault="sigterm", at=at * 2 - 1 if kind == "transformers" else at, **plan)
    train(kind, 3, **plan)
    trained = read_log(tmp_path, "trained")
    counts = Counter(trained)
    assert (len(counts), min(counts.values())) == (60, 2)
    assert len(trained) - 120 < 3 * (2 if kind == "transformers" else 1)  # The padding of one epoch.
    assert kind == "transformers" or len(read_log(tmp_path, "read")) == len(trained)


@pytest.mark.thorough
@pytest.mark.frameworks
@pytest.mark.parametrize(("kind", "expected_rate"), [("lightning", 100_000), ("transformers", 20_000)])
def test_resumable_rejects_a_different_training_unless_it_is_accepted(tmp_path, kind, expected_rate):
    plan = {"directory": tmp_path / "saved", "samples": 8, "epochs": 1}
    train(kind, **plan)
    for change, expected_text in [
        ({"rate_factor": 2}, "lr of optimizer0"),
        ({"epochs": 2, "samples": 12}, "dataset_length is 12"),
        ({"at": 9}, "no step.*the input plan"),
    ]:
        with pytest.raises(ValueError, match=expected_text):
            train(kind, **plan | change)
    train(kind, **plan | {"epochs": 2}, rate_factor=2, accept_changes="lr", log=tmp_path)
    assert read_log(tmp_path, "rates")[0] == expected_rate  # The linear schedule of transformers is half done.


def test_loader_that_cannot_be_resharded_is_rejected(tmp_path):
    with pytest.raises(JobFailedError):
        train("loop", fault="sigterm", at=3, loader="subset", directory=tmp_path)
    with pytest.raises(ValueError, match="middle of an epoch.*DistributedSampler"):
        train("loop", 3, loader="subset", directory=tmp_path)


@pytest.mark.parametrize("loader", ["same", "same list"])
def test_identical_samples_in_all_ranks_are_rejected(loader):
    with pytest.raises(ValueError, match="all 2 ranks the same samples.*same_samples=True"):
        train("loop", loader=loader)


@pytest.mark.parametrize(
    ("call", "expected_text"),
    [
        (lambda c: c.steps([1], save_every=0), "`save_every` must be an integer.*or a timedelta"),
        (lambda c: c.steps(iter([1]), epochs=2), "read again in each epoch"),
        (lambda c: [resumable(c)], "a Trainer of Lightning or transformers"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, call, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        list(call(Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path)))


def test_steps_resumes_from_a_checkpoint_without_position(tmp_path):
    Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path).save(4)
    handler = signal.getsignal(signal.SIGTERM)
    with Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path) as checkpoints:
        assert list(checkpoints.steps("abc", epochs="2")) == [(5, "b"), (6, "c")]
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.thorough
@pytest.mark.skipif(bool(network_hosts.get_skip_reason()), reason=str(network_hosts.get_skip_reason()))
@pytest.mark.parametrize(("kind", "variant"), [("lightning", None), ("lightning", "fsdp"), ("transformers", "lora")])
@pytest.mark.frameworks
def test_preemption_with_separate_disks_repeats_no_step(submit, tmp_path, kind, variant):
    inputs = {"plan": json.dumps({"fault": "pause", "at": 7, "log": str(tmp_path), "variant": variant})}
    first = submit(with_topology(KINDS[kind], "2x1"), inputs, network=PrivateDisks(), env=PrivateDisks.ENV).start()
    first.wait_until(lambda: read_markers(tmp_path, "paused"), "the seventh step")
    first.drain(0)
    (tmp_path / "go").touch()
    assert first.get_outputs().split()[:2] == train(kind, variant=variant).split()[:2]
    assert max(Counter(read_log(tmp_path, "steps")).values()) == 1


def test_directory_checkpoint_is_restored_on_every_node(run_task):
    expected = {"empty": "", "rank [0]/step": "2", "rank [1]/step": "2"}
    assert (
        json.loads(run_task(with_topology(resumable_trainings.save_custom_format, "2x1", max_restarts=1)))
        == [expected] * 2
    )


def test_corrupt_directory_checkpoint_is_skipped(tmp_path):
    checkpoints = FolderCheckpoints(folder=tmp_path)
    for step in (1, 2):
        with checkpoints.saving(step, wait=True) as path:
            (path / "step").write_text(str(step))
    max(tmp_path.rglob("packs/*")).write_text("7")
    assert (checkpoints.load() / "step").read_text() == "1"
    assert os.listdir(checkpoints.load()) == ["step"]
    with pytest.raises(ValueError, match="was saved by `resumable` or `FolderCheckpoints`"):
        Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path).load()
