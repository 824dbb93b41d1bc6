import pytest
import torch

from flytekitplugins.pytorch.checkpoint.accumulation import AccumulationTracker


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        pytest.param("b b bAa b b bAa", "- - + - - +", id="accumulation"),
        pytest.param("bAa bAa bAa", "+ + +", id="second optimizer is idle"),
        pytest.param("bAa b . b bAa", "+ - - - +", id="skipped batch"),
        pytest.param("abA . . .", "+ + + +", id="evaluation"),
        pytest.param("abA f f f", "+ - + +", id="evaluation with a graph"),
        pytest.param("b ba b ba", "- + - +", id="scaler skips the update"),
        pytest.param("ab ab ab", "- + +", id="updates by hand"),
    ],
)
def test_save_waits_only_for_an_update_in_progress(batches, expected):
    """In a batch, "f" is a forward pass, "b" also a backward pass, "A" the first optimizer's step and "a" its reset.

    In `expected`, "-" forbids a save.
    """
    model = torch.nn.ParameterList([torch.ones(1), torch.ones(1)])
    optimizers = [torch.optim.SGD([parameter]) for parameter in model]
    actions = {
        "f": lambda: model[0] * model[1],
        "b": lambda: (model[0] * model[1]).backward(),
        "A": optimizers[0].step,
        "a": model.zero_grad if "A" not in batches else optimizers[0].zero_grad,
        ".": lambda: None,
    }
    observed = []
    with AccumulationTracker(optimizers, model) as tracker:
        for batch in batches.split():
            for action in batch:
                actions[action]()
            observed.append(tracker.end_batch())
    assert observed == [symbol != "-" for symbol in expected.split()]


def test_only_gradients_that_no_optimizer_has_applied_are_pending():
    model = torch.nn.ParameterList([torch.ones(1), torch.ones(1)])
    optimizers = [torch.optim.SGD([model[0]]), torch.optim.SGD(model.parameters())]
    with AccumulationTracker(optimizers, model) as tracker:
        for optimizer, expected in zip(optimizers, [[model[1]], []], strict=True):
            (model[0] * model[1]).backward()
            optimizer.step()
            tracker.end_batch()
            assert list(map(id, tracker.list_pending_parameters())) == list(map(id, expected))
