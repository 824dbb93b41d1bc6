"""Trainings built from a model, a wrapper, an optimizer and extras. Each returns digests of all of its state."""

import copy
import hashlib
import json
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from flytekitplugins.pytorch import get_world, process_group, should_stop
from flytekitplugins.pytorch.checkpoint import Checkpoints

from .common import all_gather_json, kill_self, wait_for_file, write_marker
from .sdk import FlyteFile, PyTorch, task


def make_tied_model():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    return model


MODELS = {
    "dropout": lambda: nn.Sequential(nn.Linear(5, 7), nn.Dropout(), nn.Linear(7, 1)),
    "batch norm": lambda: nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)),
    "tied": make_tied_model,
    "bf16": lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)).bfloat16(),
}


def make_mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])


def make_hybrid_mesh(size):
    return make_mesh(size // 2, 2) if size % 2 == 0 else make_mesh(size)


WRAPPERS = {
    "none": lambda model, _: model,
    "ddp": lambda model, _: nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4),
    "compiled": lambda model, _: torch.compile(nn.parallel.DistributedDataParallel(model), disable=True),
    "fsdp": lambda model, size: fully_shard(model, mesh=make_mesh(size)),
    "hsdp": lambda model, size: fully_shard(model, mesh=make_hybrid_mesh(size)),
}


def make_zero_optimizer(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.1)


OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.AdamW(parameters, 0.1),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "nadam": lambda parameters: torch.optim.NAdam(parameters, 0.1),
    "zero": make_zero_optimizer,
}
EXTRAS = ("schedule", "ema", "generators", "loader", "best", "outside", "added group")


def make_config(model="dropout", wrapper="ddp", optimizer="adam", extras=()):
    """Return the arguments of `build_training` as JSON."""
    return json.dumps({"model": model, "wrapper": wrapper, "optimizer": optimizer, "extras": sorted(extras)})


def build_training(model, wrapper, optimizer, extras):
    world = get_world()
    torch.manual_seed(world.rank * (wrapper == "none"))
    unwrapped = MODELS[model]()
    ema = WRAPPERS[wrapper if "sdp" in wrapper else "none"](copy.deepcopy(unwrapped), world.world_size)
    run = SimpleNamespace(model=WRAPPERS[wrapper](unwrapped, world.world_size), unwrapped=unwrapped, extras={})
    run.scale = nn.Parameter(torch.ones(()))
    parameters = list(unwrapped.parameters())
    run.late_parameters = [parameters.pop()] if "added group" in extras else []
    run.optimizer = OPTIMIZERS[optimizer](parameters + [run.scale] * ("outside" in extras))
    if "schedule" in extras:
        run.extras["schedule"] = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    if "ema" in extras:
        run.extras["ema"] = ema
    if "generators" in extras:
        run.extras["torch"] = torch.Generator().manual_seed(world.rank)
        run.extras |= {"numpy": np.random.default_rng(world.rank), "python": random.Random(world.rank)}
    if "loader" in extras:
        from torchdata.stateful_dataloader import StatefulDataLoader

        run.extras["loader"] = StatefulDataLoader(range(world.rank, 100, world.world_size), generator=torch.Generator())
    if "best" in extras:
        run.extras |= {"best": {"score": np.float32(0), "history": []}, "last": None}
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(world.rank + 100)
    return run


def take_step(run, step, batches):
    extras, noise = run.extras, random.random() + np.random.rand()
    if step == 2 and run.late_parameters:
        run.optimizer.add_param_group({"params": run.late_parameters})
    if "torch" in extras:
        noise += torch.rand((), generator=extras["torch"]).item() + extras["numpy"].random() + extras["python"].random()
    noise += next(batches).item() / 100 if "loader" in extras else 0
    run.model.zero_grad()
    run.optimizer.zero_grad()
    inputs = (torch.randn(4, 5) + noise).to(run.unwrapped[0].weight.dtype)
    (run.model(inputs).square().mean() + (run.scale - step).square()).backward()
    run.optimizer.step()
    if "schedule" in extras:
        extras["schedule"].step()
    if "ema" in extras:
        for average, parameter in zip(extras["ema"].parameters(), run.unwrapped.parameters(), strict=True):
            average.detach().lerp_(parameter.detach(), 0.5)
    if "best" in extras:
        extras["best"] |= {"score": np.float32(step), "history": [*extras["best"]["history"], step]}
        extras["last"] = step


def compute_digest(*trees):
    def format_leaf(leaf):
        full = leaf.full_tensor() if isinstance(leaf, DTensor) else leaf
        return f"{full.dtype}{full.tolist()}" if torch.is_tensor(full) else repr(full)

    return hashlib.sha256("".join(map(format_leaf, tree_leaves(trees))).encode()).hexdigest()[:12]


def describe_state(run):
    optimizer = getattr(run.optimizer, "optim", run.optimizer)
    states = [sorted(optimizer.state.get(p, {}).items()) for g in optimizer.param_groups for p in g["params"]]
    return {
        "model": compute_digest(get_model_state_dict(run.model)),
        "optimizer": compute_digest(states, [group["lr"] for group in run.optimizer.param_groups], run.scale),
        "ema": compute_digest(list(run.extras["ema"].parameters()) if "ema" in run.extras else []),
        "plain": compute_digest(run.extras.get("best"), run.extras.get("last")),
        "random": [random.random(), np.random.rand(), torch.rand(()).item()],
    }


@task(task_config=PyTorch())
def train_and_describe(
    training_config: str, directory: str = "", last_step: int = 5, killed_after: int = -1, wait: bool = True
) -> str:
    with process_group() as world:
        run = build_training(**json.loads(training_config))
        options = {
            "extras": run.extras,
            "folder": directory or None,
            "accept_changes": ["training_config", "last_step"],
        }
        with Checkpoints(run.model, run.optimizer, **options) as checkpoints:
            start_step = checkpoints.load()
            assert start_step == max(0, killed_after) * world.restart_count or directory
            batches = iter(run.extras.get("loader", ()))
            for step in range(start_step + 1, last_step + 1):
                take_step(run, step, batches)
                if step == killed_after + 1 and (world.rank, world.restart_count) == (world.world_size - 1, 0):
                    checkpoints.wait()
                    kill_self()
                if step == killed_after or (directory and step == last_step):
                    checkpoints.save(step, wait)
        return all_gather_json(describe_state(run))


@task(task_config=PyTorch())
def export_model(training_config: str) -> tuple[FlyteFile, str]:
    with process_group():
        run = build_training(**json.loads(training_config))
        take_step(run, 1, None)
        weights = Checkpoints(run.model).export()
        return weights, compute_digest(get_model_state_dict(run.model))


def fit(target, name=None, should_kill=False):
    """Return the weight, which reaches `target` in three steps, and the step from which the training resumed."""
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with Checkpoints(model, optimizer, name=name) as checkpoints:
        for step in range((start_step := checkpoints.load()) + 1, 4):
            optimizer.zero_grad()
            (model.weight - target).square().sum().backward()
            optimizer.step()
            checkpoints.save(step)
            if should_kill and step == 2 and get_world().restart_count == 0:
                kill_self()
    return f"{model.weight.item():.0f} from {start_step}"


@task(task_config=PyTorch())
def fit_target(target: float) -> str:
    return fit(target)


@task(task_config=PyTorch(max_restarts=1))
def train_folds(style: str) -> list[str]:
    targets = (1.0, 2.0, 3.0)[get_world().restart_count * style.startswith("skips") :]
    return [
        fit(target, f"fold [{target}]" if "named" in style else None, should_kill=target == 2) for target in targets
    ]


@task(task_config=PyTorch(shutdown_grace=100))
def save_during_grace_period(directory: str) -> int:
    """After SIGTERM, wait for the file `go` and then save step 9."""
    checkpoints = Checkpoints(nn.Linear(1, 1), folder=f"{directory}/checkpoints")
    if start_step := checkpoints.load():
        return start_step
    checkpoints.save(8)
    while not should_stop():
        write_marker(directory, "training")
    wait_for_file(f"{directory}/go")
    checkpoints.save(9)
    return 0
