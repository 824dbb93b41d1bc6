"""After a load the live state equals that at the save, or the error names what differs."""

import json
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tasks import sharded_state
from tasks.common import with_topology
from torch import nn
from torch.optim import lr_scheduler

from flytekitplugins.pytorch.checkpoint import Checkpoints, modules, optimizers, state_entries

pytestmark = pytest.mark.filterwarnings("ignore")


class Network(nn.Sequential):
    def __init__(self, scale=1.0):
        super().__init__(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
        self.register_buffer("call_count", torch.zeros(()), persistent=False)
        self.register_buffer("scale", torch.tensor(scale), persistent=False)

    def forward(self, rows):
        self.call_count.data += 1
        self.register_buffer("cache", torch.ones(int(self.call_count)), persistent=False)
        return super().forward(rows * self.scale)


def start_training(directory, model=None, optimizer_class=torch.optim.Adam, **options):
    model = model or Network()
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    checkpoints = Checkpoints(model, optimizer, folder=directory, **options)
    checkpoints.load()
    return model, optimizer, checkpoints


def save_training(directory, *args, **options):
    model, optimizer, checkpoints = start_training(directory, *args, **options)
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    model[1].eval().requires_grad_(False)
    optimizer.param_groups[0]["lr"] = 0.05
    checkpoints.save(1)
    return model


def test_flags_and_non_persistent_buffers_are_restored(tmp_path):
    save_training(tmp_path)
    model, _, _ = start_training(tmp_path)
    assert [(module.training, module.weight.requires_grad) for module in model] == [
        (True, True),
        (False, False),
        (True, True),
    ]
    assert (model.call_count.item(), model.cache.tolist()) == (1, [1])


def test_load_for_inference_restores_only_weights(tmp_path):
    saved, model = save_training(tmp_path), Network(scale=2.0).bfloat16().eval()
    Checkpoints(model, folder=tmp_path).load(required=True)
    assert (model[0].training, model[1].weight.requires_grad, model.scale.item()) == (False, True, 2)
    assert torch.equal(model[0].weight, saved[0].weight.bfloat16())


@pytest.mark.parametrize(
    ("entry_class", "remove_item", "expected_text"),
    [
        (optimizers.OptimizerEntry, lambda state: state["state"].pop("2.bias"), "optimizer0 2.bias.step is missing"),
        (
            optimizers.OptimizerEntry,
            lambda state: state["param_groups"][0].update(lr=0.1),
            "param_groups.0.lr is 0.1, and was 0.05",
        ),
        (modules.RequiresGradEntry, lambda state: state.pop("1.bias"), "model 1.bias.requires_grad is True"),
        (modules.TrainingModeEntry, lambda state: state.pop("1."), "model 1.training is True, and was False"),
        (
            modules.TransientBuffersEntry,
            lambda state: state.pop(("model", "call_count")),
            "model call_count has other values",
        ),
        (modules.TransientBuffersEntry, lambda state: state.pop(("model", "cache")), "model cache is missing"),
    ],
)
def test_item_that_is_removed_from_a_save_is_named(tmp_path, monkeypatch, entry_class, remove_item, expected_text):
    get_state = entry_class.get_state
    monkeypatch.setattr(entry_class, "get_state", lambda entry: [state := get_state(entry), remove_item(state)][0])
    save_training(tmp_path)
    with pytest.raises(ValueError, match=f"not what it was at the save: .*{expected_text}"):
        start_training(tmp_path)


@pytest.mark.parametrize("name", ["0.weight", "1.running_mean"])
def test_tensor_that_is_not_restored_is_named(tmp_path, monkeypatch, name):
    save_training(tmp_path)
    restore = state_entries.ModelEntry.restore
    monkeypatch.setattr(
        state_entries.ModelEntry,
        "restore",
        lambda entry, state: restore(entry, {key: state[key] for key in state.keys() - {name}}),
    )
    with pytest.raises(ValueError, match=f"save: model {name} has other values\\."):
        start_training(tmp_path)


def test_fault_in_a_load_hook_is_named_after_resharding(tmp_path):
    with_topology(sharded_state.reload_sharded, "1x2")(directory=str(tmp_path))
    with pytest.raises(ValueError, match="model weight has other values"):
        with_topology(sharded_state.reload_sharded, "1x3")(directory=str(tmp_path))


@pytest.mark.parametrize(
    ("make_model", "name"),
    [
        (lambda: Network(scale=2.0), "scale"),
        (lambda: Network().requires_grad_(False), "requires_grad"),
        (lambda: Network().double(), "dtype"),
    ],
)
def test_changed_model_setup_must_be_accepted(tmp_path, make_model, name):
    save_training(tmp_path)
    with pytest.raises(ValueError, match=rf"accept_changes=\['{name}'\]"):
        start_training(tmp_path, make_model())
    assert start_training(tmp_path, make_model(), accept_changes=name)[0].call_count == 1


class Adapter(nn.Module):
    """Its `state_dict` leaves out the frozen base, as is usual with LoRA, and by mistake a trainable parameter."""

    def __init__(self, seed):
        super().__init__()
        self.base = nn.Parameter(torch.randn(100_000, generator=torch.Generator().manual_seed(seed)), False)
        self.average = nn.Parameter(torch.zeros(3), False)
        self.adapter, self.gate = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))

    def state_dict(self, *args, **kwargs):
        return {"adapter": self.adapter.detach()}

    def load_state_dict(self, state_dict, *args, **kwargs):
        return super().load_state_dict(state_dict, strict=False)


def test_weights_outside_the_state_dict_are_stored_unless_the_program_rebuilds_them(tmp_path):
    saved, _, checkpoints = start_training(tmp_path, Adapter(0))
    saved.average.data += 1
    checkpoints.save(1)
    model, _, _ = start_training(tmp_path, Adapter(0))
    assert all(map(torch.equal, model.parameters(), saved.parameters()))
    assert next(tmp_path.rglob("rank-0.bin")).stat().st_size < 100_000
    with pytest.raises(ValueError, match="save: model base has other values"):
        start_training(tmp_path, Adapter(1))


def test_optimizer_that_omits_state_fails_the_first_save(tmp_path):
    class ForgetfulAdam(torch.optim.Adam):
        def state_dict(self):
            state = super().state_dict()
            return state | {"state": {key: {"step": values["step"]} for key, values in state["state"].items()}}

    with pytest.raises(TypeError, match="`state_dict` of optimizer0 omits 0.bias.exp_avg"):
        save_training(tmp_path, None, ForgetfulAdam)


def make_extras(model):
    parts = {
        "counts": np.zeros(3),
        "totals": defaultdict(float),
        "seen": set(),
        "sums": torch.zeros(2),
        "origin": torch.zeros(2),
    }
    nested = {
        "totals": parts["totals"],
        "pair": (parts["sums"], 0),
        "moving": parts["origin"],
        "best": model.weight.detach(),
    }
    return parts, {"counts": parts["counts"], "seen": parts["seen"], "nested": nested}


def test_plain_extras_are_restored_in_place_unless_they_were_replaced(tmp_path):
    parts, extras = make_extras(model := nn.Linear(2, 1))
    checkpoints = Checkpoints(model, extras=extras, folder=tmp_path)
    for name in ("counts", "sums"):
        parts[name] += 1
    parts["totals"]["loss"] += 1
    parts["seen"].add(4)
    extras["nested"] |= {"moving": torch.ones(2), "best": torch.full((1, 2), 7.0)}
    checkpoints.save(1)

    parts, extras = make_extras(resumed := nn.Linear(2, 1))
    Checkpoints(resumed, extras=extras, folder=tmp_path).load()
    assert (parts["counts"].sum(), parts["sums"].sum(), parts["totals"], parts["seen"]) == (3, 2, {"loss": 1}, {4})
    assert (parts["origin"].sum(), extras["nested"]["moving"].sum(), extras["nested"]["best"].sum()) == (0, 2, 14)
    assert torch.equal(resumed.weight, model.weight)


class TimmStyleScheduler:
    def __init__(self, optimizer):
        self.optimizer, self.last_epoch = optimizer, 0

    def step(self):
        self.last_epoch += 1

    def state_dict(self):
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_all_schedulers_of_an_optimizer_are_saved_without_being_named(tmp_path):
    for start_step in (0, 1, 2):
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
        schedulers = [
            lr_scheduler.ExponentialLR(optimizer, 0.9),
            torch.optim.swa_utils.SWALR(optimizer, 0.1),
            TimmStyleScheduler(optimizer),
        ]
        checkpoints = Checkpoints(model, optimizer, folder=tmp_path)
        assert [checkpoints.load(), *(scheduler.last_epoch for scheduler in schedulers)] == [start_step] * 4
        for scheduler in schedulers:
            scheduler.step()
        checkpoints.save(start_step + 1)


def test_two_schedulers_of_one_class_need_names(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
    schedulers = [lr_scheduler.StepLR(optimizer, size) for size in (1, 2)]
    with pytest.raises(ValueError, match="more than one StepLR of optimizer0. Pass each in `extras`"):
        Checkpoints(model, optimizer, folder=tmp_path).save(1)
    Checkpoints(model, optimizer, extras={"first": schedulers[0]}, folder=tmp_path).save(1)


@pytest.mark.parametrize("kind", ["StepLR of optimizer0", r"extras\['late'\]"])
def test_object_that_is_created_after_the_load_fails_the_next_save(tmp_path, kind):
    _, optimizer, checkpoints = start_training(tmp_path, extras=(extras := {}))
    checkpoints.save(1)
    late_object = lr_scheduler.StepLR(optimizer, 1) if "StepLR" in kind else extras.setdefault("late", random.Random())
    with pytest.raises(ValueError, match=f"{kind} did not exist when the training began"):
        checkpoints.save(2)
    assert late_object is not None


def test_steady_saves_do_not_search_the_heap(tmp_path, monkeypatch):
    _, _, checkpoints = start_training(tmp_path)
    checkpoints.save(1)
    monkeypatch.delattr("gc.get_referrers")
    checkpoints.save(2)
    assert json.loads(max(tmp_path.rglob("manifest.json")).read_text())["step"] == 2


def test_strided_shards_load_at_any_world_size(tmp_path):
    for ranks in (2, 3):
        assert with_topology(sharded_state.reload_strided, f"1x{ranks}")(directory=str(tmp_path)) == list(range(24))
    Checkpoints(model := nn.Linear(2, 12, bias=False), folder=tmp_path).load(required=True)
    assert model.weight.flatten().tolist() == list(range(24))


@pytest.mark.parametrize("source", ["own", pytest.param("torchao", marks=pytest.mark.thorough)])
def test_quantized_optimizer_state_keeps_its_type_and_values(tmp_path, source):
    def train(name, last_step, ranks=2):
        inputs = {"directory": str(tmp_path / name), "last_step": last_step, "source": source}
        return with_topology(sharded_state.train_quantized, f"1x{ranks}")(**inputs)

    train("resumed", 2)
    assert train("resumed", 4) == train("baseline", 4)
    with pytest.raises(ValueError, match="optimizer0 state.weight.exp_avg differs between them"):
        train("resumed", 5, ranks=1)


def test_export_of_an_ema_model_has_the_buffers_of_rank_zero():
    file, expected_mean = with_topology(sharded_state.export_ema, "1x2")()
    assert load_file(file.path)["1.running_mean"].tolist() == expected_mean
