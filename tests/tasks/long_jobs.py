import itertools
import json
import os
import sys
import time

import flytekit
import torch
import torch.distributed as dist
from flytekit import task
from torch.nn.parallel import DistributedDataParallel

from flytekitplugins.pytorch import Elastic, PyTorch, get_world, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.checkpoint.save_scheduler import SaveScheduler
from flytekitplugins.pytorch.checkpoint.training_state import TrainingState
from flytekitplugins.pytorch.rank_context import get_rank_context
from flytekitplugins.pytorch.repository.layout import CheckpointRepository

from .common import kill_self, write_marker


def run_before_call(owner, name, number, action):
    """Patch `owner.name` so that `action` runs just before its `number`-th call."""
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*args, **kwargs):
        if next(calls) == number:
            action()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


@task(task_config=PyTorch(num_workers=1, nproc_per_node=2, max_restarts=2, shutdown_grace=100))
def train_fsdp_with_faults(directory: str) -> torch.Tensor:
    """Run the FSDP2 example. Its first attempt has a kill, a kill in a save, and a wait for the test's SIGTERM."""
    import fsdp_resume

    world = get_world()

    def wait_for_sigterm():
        write_marker(directory, "paused")
        while not get_rank_context().sigterm.defer():
            time.sleep(0.01)

    def defer_until_saved(action):
        """Wrap `action` to wait for background saves, so that the next round's checkpoint does not depend on timing."""
        return lambda: [wait() for wait in list(get_rank_context().background_waits)] and action()

    if os.environ["FLYTE_ATTEMPT_NUMBER"] == "0" and world.rank == 3:
        if world.restart_count == 0:
            run_before_call(SaveScheduler, "should_save", 26, defer_until_saved(kill_self))
        elif world.restart_count == 1:
            run_before_call(
                TrainingState,
                "save",
                2,
                defer_until_saved(lambda: run_before_call(CheckpointRepository, "write_file", 1, kill_self)),
            )
        else:
            run_before_call(SaveScheduler, "should_save", 4, wait_for_sigterm)
    return fsdp_resume.train.task_function()


@task(task_config=PyTorch(max_restarts=1))
def use_flytekit_checkpoint() -> str:
    dist.init_process_group()
    checkpoint = flytekit.current_context().checkpoint
    saved_bytes = checkpoint.read()
    dist.barrier()
    if get_world().restart_count == 0:
        if dist.get_rank() == 0:
            checkpoint.write(b"from round 0")
            kill_self()
        dist.barrier()
    return saved_bytes.decode()


class PartlyUsedModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = torch.nn.Linear(4, 1), torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.used(x)


def make_training(wrap):
    torch.manual_seed(0)
    model = wrap(PartlyUsedModel())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def step(number):
        optimizer.zero_grad()
        model(torch.full((1, 4), float(number))).square().sum().backward()
        optimizer.step()

    return model, optimizer, step


def get_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def compute_baseline_weights(step_count):
    model, _, step = make_training(lambda model: model)
    for number in range(1, step_count + 1):
        step(number)
    return get_weights(model)


@task(task_config=PyTorch(nproc_per_node=2))
def train_and_save(directory: str, last_step: int, kill_at: int = 0, killed_rank: int = 0) -> str:
    """Save after each step. Rank `killed_rank` is killed at its `kill_at`-th file operation of the last save."""
    with process_group() as world:
        model, optimizer, step = make_training(lambda m: DistributedDataParallel(m, find_unused_parameters=True))
        checkpoints = Checkpoints(model, optimizer, folder=directory or None, keep=1)
        start_step = checkpoints.load()
        loaded = get_weights(model)
        for number in range(start_step + 1, last_step + 1):
            step(number)
            if kill_at and number == last_step and world.rank == killed_rank:
                operation_numbers = itertools.count(1)
                sys.addaudithook(
                    lambda _, args, n=operation_numbers: (
                        directory in str(args[:1]) and next(n) == kill_at and kill_self()
                    )
                )
            checkpoints.save(number)
        return json.dumps([start_step, loaded, get_weights(model)])


@task(task_config=PyTorch(nproc_per_node=2))
def save_without_waiting(directory: str) -> None:
    dist.init_process_group()
    model = torch.nn.Linear(1000, 1000, bias=False)
    torch.nn.init.ones_(model.weight)
    Checkpoints(model, folder=directory).save(5, wait=False)
    torch.nn.init.zeros_(model.weight)


@task(task_config=Elastic(nnodes="2:3", rdzv_configs={"last_call_timeout": 0}))
def return_large_tensor() -> torch.Tensor:
    dist.init_process_group()
    return torch.ones(125_000_000) if dist.get_rank() == 0 else None
