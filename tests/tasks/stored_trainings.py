"""Trainings whose checkpoints are read later: by score, by step and from outside."""

import json

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from flytekitplugins.pytorch import output_folder, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints, load_weights

from .common import kill_self
from .sdk import PyTorch, task

SCORES = [5.0, 3.0, 4.0, float("nan"), 1.0, 2.0, 6.0]


def make_model(class_count=3):
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, class_count))


def get_full_state(model):
    return {
        key: value.full_tensor() if isinstance(value, DTensor) else value for key, value in model.state_dict().items()
    }


@task(task_config=PyTorch())
def track_best(kill_epoch: int, folder: str = "") -> str:
    """The weight counts the steps."""
    with process_group() as world:
        model, improvements = nn.Linear(1, 1, bias=False), []
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with Checkpoints(model, optimizer, extras={"improvements": improvements}, folder=folder or None) as checkpoints:
            for epoch in checkpoints.epochs(len(SCORES)):
                for _ in checkpoints.steps(range(2), save_every=3, same_samples=True):
                    optimizer.zero_grad()
                    (-model(torch.ones(1))).backward()
                    optimizer.step()
                improvements.append(checkpoints.save_best(torch.tensor(SCORES[epoch] - 9 * world.rank * epoch)))
                if (epoch, world.restart_count) == (kill_epoch, 0):
                    checkpoints.wait()
                    kill_self()
            all_improvements = list(improvements)
            return json.dumps([all_improvements, checkpoints.load(step="best"), model.weight.item()])


@task(task_config=PyTorch())
def save_model(folder: str, kind: str) -> None:
    with process_group() as world:
        torch.manual_seed(world.rank if kind == "per rank" else 0)
        model = make_model()
        trained = (
            nn.parallel.DistributedDataParallel(model)
            if kind == "ddp"
            else fully_shard(model)
            if kind == "fsdp"
            else model
        )
        trained(torch.randn(4, 5) + world.rank).sum().backward()
        (output_folder() / f"rank-{world.rank}").write_text("text")
        Checkpoints(trained, folder=folder).save(5)
        torch.save(get_full_state(model), f"{folder}-{world.rank}.pt")


@task(task_config=PyTorch())
def start_with_new_head(source: str, expected_path: str) -> list[str]:
    with process_group():
        model = fully_shard(make_model(class_count=4))
        skipped = load_weights(model, source)
        state, expected = get_full_state(model), torch.load(expected_path)
        assert all(torch.equal(state[key], expected[key]) for key in state if key not in skipped.mismatched_keys)
        return skipped.mismatched_keys
