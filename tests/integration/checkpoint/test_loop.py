"""The forms of a loop: `epochs`, `max_steps`, `break`, and ranks with uneven data."""

import contextlib
import itertools
import json

import pytest
import torch
from tasks import uneven_ranks
from tasks.common import with_topology
from tasks.identities import fit
from torch import nn
from torch.optim import lr_scheduler

from flytekitplugins.pytorch.checkpoint import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore")


class Interruption(Exception):
    pass


def make_training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.5)

    def take_step():
        model.zero_grad()
        model(torch.rand(1)).square().sum().backward()
        optimizer.step()

    return model, optimizer, take_step


def load_step(directory):
    return Checkpoints(make_training()[0], folder=directory).load()


def test_steps_in_a_plain_epoch_loop_shows_the_right_form(tmp_path):
    with Checkpoints(nn.Identity(), folder=tmp_path) as checkpoints:
        assert len(list(checkpoints.steps("ab"))) == 2
        with pytest.raises(ValueError, match=r"for epoch in checkpoints.epochs\(10\):\n    for step, batch in"):
            checkpoints.steps("ab")


@pytest.mark.parametrize("options", [[{}, {}], [{"epochs": 3}]])
def test_steps_runs_once_in_each_epoch(tmp_path, options):
    with (
        pytest.raises(ValueError, match="once for each epoch"),
        Checkpoints(nn.Identity(), folder=tmp_path) as checkpoints,
    ):
        for _ in checkpoints.epochs(2):
            for call_options in options:
                list(checkpoints.steps("ab", **call_options))


def train_with_stages(directory, interruption=None):
    """As in torchvision's tutorials: a warm-up within the first epoch, and layers that are unfrozen later."""
    model, optimizer, take_step = make_training()
    events = []

    def train_one_epoch(epoch):
        warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3) if epoch == 0 else None
        for step, _ in checkpoints.steps(range(3 + epoch), save_every=1):
            reach(step)
            take_step()
            if warm_up:
                warm_up.step()

    def reach(point):
        if point == interruption:
            checkpoints.wait()
            raise Interruption
        events.append(point)

    with (
        contextlib.suppress(Interruption),
        Checkpoints(model, optimizer, extras={"events": events}, folder=directory) as checkpoints,
    ):
        for epoch in checkpoints.epochs(3):
            if epoch:
                optimizer.add_param_group({"params": model[2 - epoch].parameters()})
            reach(f"start {epoch}")
            train_one_epoch(epoch)
            checkpoints.save(epoch)
            reach(f"end {epoch}")
            optimizer.param_groups[0]["lr"] /= 2
    return events, [parameter.item() for parameter in model.parameters()]


@pytest.mark.parametrize(
    "point", [*range(1, 13), *(f"{side} {epoch}" for side in ("start", "end") for epoch in range(3))]
)
def test_code_between_epochs_takes_effect_once(tmp_path, point):
    train_with_stages(tmp_path / "resumed", point)
    assert train_with_stages(tmp_path / "resumed") == train_with_stages(tmp_path / "baseline")


def test_scheduler_that_outlives_its_epoch_fails_on_the_first_run(tmp_path):
    model, optimizer, _ = make_training()
    with (
        pytest.raises(ValueError, match="StepLR of optimizer0 did not exist"),
        Checkpoints(model, optimizer, folder=tmp_path) as checkpoints,
    ):
        for _ in checkpoints.epochs(2):
            scheduler = lr_scheduler.StepLR(optimizer, 1)
            for _ in checkpoints.steps("ab"):
                scheduler.step()


def test_iterator_that_spans_epochs_is_not_silently_restarted(tmp_path):
    def read(interrupted_step):
        rows = itertools.count()
        with contextlib.suppress(Interruption), Checkpoints(nn.Identity(), folder=tmp_path) as checkpoints:
            for _ in checkpoints.epochs(3):
                for step, row in checkpoints.steps(itertools.islice(rows, 2), save_every=1):
                    checkpoints.wait()
                    assert row == step - 1
                    if step == interrupted_step:
                        raise Interruption

    read(3)
    read(5)
    with pytest.raises(ValueError, match="batches of epoch 1 differ"):
        read(None)


def test_epochs_without_steps_are_saved(tmp_path):
    def run_epochs(interrupted_epoch):
        with (
            contextlib.suppress(Interruption),
            Checkpoints(nn.Identity(), extras=extras, folder=tmp_path) as checkpoints,
        ):
            for epoch in checkpoints.epochs(4):
                checkpoints.wait()
                if epoch == interrupted_epoch:
                    raise Interruption
                extras["epochs"].append(epoch)
                checkpoints.save(epoch)
                yield epoch

    extras = {"epochs": []}
    assert [list(run_epochs(epoch)) for epoch in (2, None, None)] == [[0, 1], [2, 3], []]
    assert extras == {"epochs": [0, 1, 2, 3]}


def test_code_at_the_end_of_an_epoch_runs_once_across_a_resize(tmp_path):
    with_topology(uneven_ranks.count_samples_by_epoch, "1x2")(directory=str(tmp_path), stop_step=9)
    assert uneven_ranks.count_samples_by_epoch(directory=str(tmp_path), stop_step=0) == [24, 48, 72]


@pytest.mark.parametrize(("first_form", "second_form"), itertools.product(["steps", "epochs"], repeat=2))
@pytest.mark.parametrize("max_steps", [4, 6])
def test_training_continues_after_max_steps_in_either_form(tmp_path, first_form, second_form, max_steps):
    torch.manual_seed(0)
    expected = fit(tmp_path / "baseline").indexes
    torch.manual_seed(0)
    first = fit(tmp_path / "resumed", first_form, max_steps=max_steps)
    assert fit(tmp_path / "resumed", second_form, max_steps=max_steps).steps == []
    assert (first.steps[-1], first.indexes + fit(tmp_path / "resumed", second_form).indexes) == (max_steps, expected)


@pytest.mark.parametrize(("loader", "expected"), [("ab", "ababa"), (iter("abc"), "abc"), ("", "")])
def test_max_steps_alone_repeats_the_loader(tmp_path, loader, expected):
    steps = Checkpoints(nn.Identity(), folder=tmp_path).steps(loader, max_steps="5")
    assert "".join(batch for _, batch in steps) == expected


def test_max_steps_of_steps_ends_epochs_once(tmp_path):
    for _ in range(2):
        with Checkpoints(nn.Identity(), extras={"ends": (ends := [])}, folder=tmp_path) as checkpoints:
            for epoch in checkpoints.epochs(9):
                list(checkpoints.steps("ab", max_steps=3))
                ends.append(epoch)
        assert ends == [0, 1]


@pytest.mark.parametrize(
    ("style", "expected_step"),
    [("break", 19), ("break first", 18), ("return", 19), ("progress bar", 19), ("raise", 10), ("raise later", 10)],
)
def test_only_a_clean_exit_saves_the_state_at_a_break(tmp_path, style, expected_step):
    model, optimizer, take_step = make_training()

    def train():
        with Checkpoints(model, optimizer, folder=tmp_path) as checkpoints:
            references = [checkpoints.steps(range(50), save_every=10)]
            for step, _ in references[0] if style == "progress bar" else references.pop():
                checkpoints.wait()
                if (step, style) == (19, "break first"):
                    break
                take_step()
                if step == 19 and style == "return":
                    return
                if step == 19 and style == "raise":
                    raise Interruption
                if step == 19:
                    break
            if style == "raise later":
                raise Interruption

    with contextlib.suppress(Interruption):
        train()
    loaded, _, _ = make_training()
    assert Checkpoints(loaded, folder=tmp_path).load() == expected_step
    assert torch.equal(loaded[2].bias, model[2].bias) == ("raise" not in style)


def test_training_that_has_reached_max_steps_returns_at_any_world_size(tmp_path):
    inputs = {"directory": str(tmp_path)}
    assert [with_topology(uneven_ranks.read_three_batches, shape)(**inputs) for shape in ("1x2", "1x1")] == [3, 0]


def test_save_after_a_break_is_the_last(tmp_path):
    with Checkpoints(make_training()[0], folder=tmp_path) as checkpoints:
        for _ in checkpoints.steps("abc"):
            break
        checkpoints.save(7)
    assert load_step(tmp_path) == 7


@pytest.mark.parametrize("style", ["own flag", "should_stop", "epochs, own flag", "epochs, outer, should_stop"])
def test_break_after_sigterm_is_not_an_early_stop(style):
    expected = [*range(1, 7), 0] + [*range(7, 13), 0] * ("epochs" in style)
    assert uneven_ranks.break_on_sigterm(style=style) == expected


def test_training_may_alternate_between_the_forms(tmp_path):
    steps = [
        fit(tmp_path, form, epochs=4, max_steps=limit).steps
        for form, limit in [("epochs", 2), ("steps", 10), ("epochs", None)]
    ]
    assert list(itertools.chain(*steps)) == list(range(1, 17))


def test_background_save_before_steps_is_waited_for():
    assert uneven_ranks.save_before_steps() == 3


def make_uneven_case(style, counts, kill_step=0, is_quick=False):
    return pytest.param(style, counts, kill_step, marks=[] if is_quick else pytest.mark.thorough)


@pytest.mark.parametrize(
    ("style", "counts", "kill_step"),
    [
        make_uneven_case("stream", [0, 7, 2], 6, is_quick=True),
        make_uneven_case("break", [2, 9, 4], is_quick=True),
        make_uneven_case("epochs", [5, 1, 3], 9, is_quick=True),
        make_uneven_case("sized", [2, 7, 4], 6),
        make_uneven_case("break", [2, 7, 4], 6),
        make_uneven_case("break, no with", [2, 7, 4]),
        make_uneven_case("epochs, break", [2, 5, 4]),
    ],
)
def test_ranks_with_uneven_data_finish(style, counts, kill_step):
    ranks = json.loads(uneven_ranks.infer(style=style, counts=counts, kill_step=kill_step))
    epoch_count = 2 if "epochs" in style else 1
    assert [rows for rows, _ in ranks] == [
        list(range(100 * rank, 100 * rank + count)) * epoch_count for rank, count in enumerate(counts)
    ]
    if kill_step and "break" not in style:
        assert max(len(steps) for _, steps in ranks) == max(counts) * epoch_count - kill_step + 1


def test_ranks_may_leave_in_different_epochs():
    ranks = json.loads(uneven_ranks.infer(style="epochs, outer break", counts=[2, 2, 2]))
    assert [len(rows) for rows, _ in ranks] == [2, 4, 4]


@pytest.mark.parametrize(
    ("style", "expected_text"),
    [
        ("sized", r"different lengths, \[4, 6\]"),
        ("stream", "Rank 0 has left the loop after 4, but rank 1 has started a collective in step 5"),
        pytest.param(
            "stream, late collective",
            "after 4, but rank 1 has started a collective in step 6",
            marks=pytest.mark.thorough,
        ),
        pytest.param("break", "after 4, but rank 1", marks=pytest.mark.thorough),
        ("break, then collective", "after 4, but rank 1"),
    ],
)
def test_uneven_ranks_with_a_collective_fail_with_the_counts(style, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        uneven_ranks.train_unevenly(style=style)


def test_exception_in_one_rank_is_not_reported_as_uneven_data():
    with pytest.raises(LookupError, match="own error"):
        uneven_ranks.train_unevenly(style="raise")
