"""`Checkpoints` takes the models, optimizers and loaders that accelerate and Fabric return."""

import functools
import json

import pytest
import torch
from tasks import wrapped_loops
from tasks.common import with_topology
from tasks.wrapped_loops import SAMPLE_COUNT
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins.pytorch.checkpoint import Checkpoints

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
KILL_STEPS = [8, 11, 15]  # Within an epoch, just after one, and at the end.


def read_history(output):
    """Return rank 0's history, after checking that each rank's two runs are equal."""
    runs_by_rank = json.loads(output)
    for interrupted, baseline in runs_by_rank:
        assert interrupted == baseline
    return runs_by_rank[0][0][0]


@pytest.mark.parametrize(
    "options",
    [
        {"scaler": True},
        thorough({}),
        thorough({"use_stateful_dataloader": True}),
        thorough({"use_stateful_dataloader": True, "use_seedable_sampler": True, "data_seed": 1}),
        thorough({"split_batches": True}),
        thorough({"dispatch_batches": True}),
        thorough({"stream": True}),
        thorough({"stream": True, "dispatch_batches": False, "use_stateful_dataloader": True}),
    ],
    ids=str,
)
def test_accelerate_loop_resumes_exactly(options):
    history = read_history(wrapped_loops.train_with_accelerate(options=json.dumps(options), kill_steps=KILL_STEPS))
    epochs = [[result for epoch, _, result, _ in history if epoch == number] for number in range(3)]
    samples = [[sample for _, gathered, _ in epoch for sample in gathered] for epoch in epochs]
    if "dispatch_batches" not in options:  # There, accelerate's own `gather_for_metrics` keeps some padding.
        assert [sorted(epoch) for epoch in samples] == [list(range(SAMPLE_COUNT + 2 * ("stream" in options)))] * 3
    assert "stream" in options or samples[0] != samples[1]
    for epoch in epochs:
        assert [is_synchronized for is_synchronized, _, _ in epoch] == [
            number % 2 == 0 or number == len(epoch) for number in range(1, len(epoch) + 1)
        ]
    assert len({scale for epoch in epochs for _, _, scale in epoch}) > 2 or "scaler" not in options


@pytest.mark.parametrize("variant", ["scaler", thorough("plain"), thorough("nested"), thorough("fsdp")])
def test_fabric_loop_resumes_exactly(variant):
    history = read_history(wrapped_loops.train_with_fabric(variant=variant, kill_steps=KILL_STEPS))
    assert len(history) == 15 and history[0][1] != history[5][1]


@pytest.mark.thorough
@pytest.mark.parametrize(("shape", "dispatch_batches"), [("1x1", True), ("1x2", True), ("1x2", False)])
def test_trainer_resumes_a_shuffled_stream(shape, dispatch_batches):
    train = functools.partial(
        with_topology(wrapped_loops.train_on_stream, shape, max_restarts=1), dispatch_batches=dispatch_batches
    )
    assert train(kill_step=10) == (baseline := train(kill_step=0))
    assert baseline.startswith("16 ")


@pytest.mark.parametrize("has_loader", [False, True])
def test_shuffle_buffer_loses_no_sample(tmp_path, has_loader):
    datasets = pytest.importorskip("datasets")

    def read_samples(directory, max_steps=None):
        stream = datasets.Dataset.from_dict({"x": range(30)}).to_iterable_dataset().shuffle(0, buffer_size=8).map(dict)
        loader = StatefulDataLoader(stream) if has_loader else stream
        with Checkpoints(torch.nn.Identity(), folder=tmp_path / directory) as checkpoints:
            return [int(row["x"]) for _, row in checkpoints.steps(loader, epochs=1, max_steps=max_steps)]

    assert read_samples("resumed", 11) + read_samples("resumed") == read_samples("baseline")


@pytest.mark.thorough
def test_all_nodes_get_the_best_model():
    first, second = json.loads(wrapped_loops.load_best_model())
    assert first == second and first[0] < 8
