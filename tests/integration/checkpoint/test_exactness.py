"""A training that is saved, killed and resumed equals the uninterrupted baseline, bit for bit."""

import gc
import json
import tempfile
import weakref

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tasks import trainings
from tasks.common import with_topology
from tasks.sdk import PyTorch, task
from tasks.trainings import make_config

from flytekitplugins.pytorch.checkpoint import Checkpoints

PER_RANK_EXTRAS = ("generators", "loader")


def can_train(model, wrapper, optimizer, extras):
    """Apply torch's own limits: ZeRO needs plain tensors of one dtype, and a scheduler a fixed number of groups."""
    if optimizer == "zero" and ("sdp" in wrapper or wrapper == "own" or (model == "bf16" and "outside" in extras)):
        return False
    return not {"schedule", "added group"} <= set(extras)


def generate_configs(wrappers, optimizers, extras):
    choices = map(st.sampled_from, (list(trainings.MODELS), wrappers, optimizers))
    return (
        st.tuples(*choices, st.sets(st.sampled_from(extras)))
        .filter(lambda r: can_train(*r))
        .map(lambda r: make_config(*r))
    )


def limit_examples(count):
    return settings(max_examples=count, phases=[Phase.explicit, Phase.generate])


QUICK_AND_THOROUGH = pytest.mark.parametrize("count", [1, pytest.param(60, marks=pytest.mark.thorough)])


@QUICK_AND_THOROUGH
def test_killed_training_equals_baseline(count):
    @limit_examples(count)
    @given(
        generate_configs(list(trainings.WRAPPERS), list(trainings.OPTIMIZERS), trainings.EXTRAS),
        st.integers(1, 4),
        st.integers(1, 4),
        st.booleans(),
    )
    @example(make_config("batch norm", "none", "nadam", ["generators", "loader", "best", "schedule"]), 2, 3, False)
    @example(make_config("bf16", "hsdp", "nadam", ["ema", "outside", "added group"]), 4, 2, False)
    @example(make_config("batch norm", "compiled", "zero", ["ema", "added group"]), 2, 3, True)
    @example(make_config(), 3, 1, False)
    def check(training_config, ranks, killed_after, wait):
        train = with_topology(trainings.train_and_describe, f"1x{ranks}", max_restarts=1)
        assert train(training_config=training_config, killed_after=killed_after, wait=wait) == train(
            training_config=training_config
        )

    check()


@QUICK_AND_THOROUGH
def test_different_world_size_gets_same_state_and_new_random_streams(count):
    @limit_examples(count)
    @given(
        generate_configs(
            ["ddp", "fsdp", "hsdp"], ["adam", "sgd", "nadam"], sorted(set(trainings.EXTRAS) - set(PER_RANK_EXTRAS))
        ),
        st.sampled_from(["ddp", "fsdp", "hsdp"]),
        st.lists(st.integers(1, 4), min_size=2, max_size=2, unique=True),
    )
    @example(make_config("batch norm", "ddp", extras=["ema", "best"]), "fsdp", [2, 3])
    @example(make_config("tied", "hsdp", extras=["ema", "outside"]), "ddp", [4, 2])
    def check(saved_config, wrapper, sizes):
        loaded_config = json.dumps(json.loads(saved_config) | {"wrapper": wrapper})
        with tempfile.TemporaryDirectory() as directory:
            before = json.loads(
                with_topology(trainings.train_and_describe, f"1x{sizes[0]}")(
                    training_config=saved_config, directory=directory, last_step=3
                )
            )
            after = json.loads(
                with_topology(trainings.train_and_describe, f"1x{sizes[1]}")(
                    training_config=loaded_config, directory=directory, last_step=3
                )
            )
        samples = [sample for rank in before + after for sample in rank.pop("random")]
        assert len(set(samples)) == len(samples)
        assert after == [before[0]] * sizes[1]

    check()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"wrapper": "none"}, "model 0.weight"),
        ({"optimizer": "zero"}, "optimizer0"),
        ({"extras": ["generators"]}, r"extras\['torch'\]"),
        ({"extras": ["loader"]}, r"extras\['loader'\]"),
    ],
)
def test_per_rank_state_is_rejected_at_different_world_size(tmp_path, options, name):
    inputs = {"training_config": make_config(**options), "directory": str(tmp_path), "last_step": 1}
    with_topology(trainings.train_and_describe, "1x2")(**inputs)
    with pytest.raises(ValueError, match=f"saved by 2 ranks, and {name} differs between them"):
        trainings.train_and_describe(**inputs)


def test_replicated_state_is_stored_once(tmp_path):
    @task(task_config=PyTorch(nproc_per_node=3))
    def save_model(directory: str) -> None:
        torch.distributed.init_process_group()
        torch.manual_seed(0)
        Checkpoints(torch.nn.Sequential(*(torch.nn.Linear(250, 100) for _ in range(30))), folder=directory).save(1)

    save_model(directory=str(tmp_path))
    sizes = [path.stat().st_size for path in tmp_path.rglob("rank-*")]
    assert (sum(sizes) < 3.3e6, min(sizes) > 3e5) == (True, True)


class Fp32State(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.float())
            parameter.copy_(master.sub_(parameter.grad, alpha=0.003))


def train_single_rank(make_optimizer, directory, last_step, variant):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4, sparse=variant == "sparse"))
    if variant != "sparse":
        model.append(torch.nn.Linear(4, 4, bias=False)).to(torch.bfloat16 if variant == "bf16" else torch.float32)
    model[0].requires_grad_(variant != "frozen")
    optimizer = make_optimizer(list(model.parameters()))
    checkpoints = Checkpoints(model, optimizer, folder=directory)

    def closure():
        optimizer.zero_grad()
        (loss := (model(torch.randint(4, (3,))) - 1).square().mean()).backward()
        return loss

    for step in range(checkpoints.load() + 1, last_step + 1):
        if step == 2:
            model.requires_grad_()
        optimizer.step(closure)
    checkpoints.save(last_step)
    return [parameter.tolist() for parameter in model.parameters()]


DENSE_OPTIMIZERS = [
    name for name in torch.optim.__all__ if name[0].isupper() and name not in ("Optimizer", "SparseAdam")
]


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        *((getattr(torch.optim, name), "") for name in DENSE_OPTIMIZERS),
        (torch.optim.SparseAdam, "sparse"),
        (torch.optim.Adagrad, "sparse"),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), "sparse"),
        (torch.optim.AdamW, "frozen"),
        (Fp32State, "bf16"),
    ],
)
def test_every_optimizer_resumes_exactly(tmp_path, kind, variant):
    train_single_rank(kind, tmp_path / "resumed", 3, variant)
    assert train_single_rank(kind, tmp_path / "resumed", 9, variant) == train_single_rank(
        kind, tmp_path / "baseline", 9, variant
    )


@pytest.mark.parametrize(("model", "wrapper"), [("tied", "fsdp"), ("batch norm", "compiled"), ("bf16", "hsdp")])
def test_export_contains_the_full_unwrapped_model(model, wrapper):
    file, expected = with_topology(trainings.export_model, "1x2")(training_config=make_config(model, wrapper))
    new_model = trainings.MODELS[model]()
    new_model.load_state_dict(load_file(file.path))
    assert trainings.compute_digest(new_model.state_dict()) == expected


@pytest.mark.thorough
def test_export_from_pods_is_a_task_output(submit):
    file, _ = (
        submit(with_topology(trainings.export_model, "2x1"), {"training_config": make_config("tied", "fsdp")})
        .start()
        .get_outputs()
    )
    assert sorted(load_file(file.download())) == ["0.bias", "0.weight", "2.bias", "2.weight"]


def test_export_of_different_models_is_rejected():
    with pytest.raises(ValueError, match="the ranks hold different ones"):
        with_topology(trainings.export_model, "1x2")(training_config=make_config(wrapper="none"))


@pytest.mark.parametrize("form", ["steps", "epochs", "break"])
def test_finished_training_frees_its_optimizer_and_loader_without_the_collector(form):
    def train():
        model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(range(4))
        optimizer = torch.optim.SGD(model.parameters())
        with Checkpoints(model, optimizer, name="trial") as checkpoints:
            for _ in checkpoints.epochs(2) if form == "epochs" else [0]:
                for step, _ in checkpoints.steps(loader):
                    optimizer.step()
                    if (form, step) == ("break", 2):
                        break
        return list(map(weakref.ref, (optimizer, loader)))

    @task(task_config=PyTorch())
    def count_live_objects() -> int:
        gc.disable()
        try:
            return sum(reference() is not None for reference in train())
        finally:
            gc.enable()

    count_live_objects()  # torch's lazy imports keep their callers' frames.
    assert count_live_objects() == 0
