"""Small trainings that differ in their names, hyperparameters, data and inputs."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from flytekitplugins.pytorch import get_world, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints, FolderCheckpoints

from .common import kill_self, wait_for_file, write_marker
from .sdk import PyTorch, task


def fit(
    directory,
    form="steps",
    epochs=2,
    max_steps=None,
    sample_count=8,
    batch_size=2,
    target=1.0,
    optimizer_class=torch.optim.SGD,
    lr=0.1,
    weight_decay=0.0,
    make_scheduler=None,
    **options,
):
    """Return the steps that were taken, with their learning rates and samples."""
    model = nn.Linear(1, 1)
    optimizer = optimizer_class(model.parameters(), lr=lr, weight_decay=weight_decay)
    loader = DataLoader(
        TensorDataset(torch.arange(sample_count), torch.full((sample_count, 1), target)), batch_size, True
    )
    scheduler = make_scheduler and make_scheduler(optimizer, epochs * len(loader))
    run = SimpleNamespace(steps=[], rates=[], indexes=[], optimizer=optimizer)
    with Checkpoints(model, optimizer, folder=directory, **options) as checkpoints:
        if form == "steps":
            steps = checkpoints.steps(loader, epochs, same_samples=True, max_steps=max_steps)
        else:
            steps = (item for _ in checkpoints.epochs(epochs, max_steps) for item in checkpoints.steps(loader))
        for step, (indexes, rows) in steps:
            run.steps.append(step)
            run.rates.append(optimizer.param_groups[0]["lr"])
            run.indexes += indexes.tolist()
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
    return run


@task(task_config=PyTorch(max_restarts=2))
def train_twice(style: str, directory: str) -> None:
    with process_group() as world:
        write_marker(directory, "round", world.restart_count)
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            if style in ("steps", "one folder", "one name"):
                fit(directory if style == "one folder" else None, name="trial" if style == "one name" else None)
            elif style == "files":
                FolderCheckpoints().load()
            elif style == "same model":
                with Checkpoints(model, optimizer) as checkpoints:
                    checkpoints.save(checkpoints.load() + 1)
            else:
                model = nn.Linear(1, 1)
                checkpoints = Checkpoints(model, torch.optim.SGD(model.parameters()) if style == "load" else ())
                checkpoints.save(checkpoints.load() + 1)


@task(task_config=PyTorch(max_restarts=1))
def use_several_objects() -> list[int]:
    """Create a `Checkpoints` for each save, with a learning rate that is decayed by hand."""
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start_step = Checkpoints(model, optimizer).load()
    optimizer.param_groups[0]["lr"] /= 2
    Checkpoints(model, optimizer).save(start_step + 3)
    if not start_step:
        kill_self()
    Checkpoints(nn.Linear(2, 2)).export()
    return [start_step, Checkpoints(nn.Linear(1, 1)).load(required=True)]


@task(task_config=PyTorch())
def scale_with_world(directory: str, epochs: int) -> list[float]:
    with process_group() as world:
        rows, rates = torch.ones(12, 1), []
        loader = DataLoader(rows, 4 // world.world_size, sampler=DistributedSampler(rows))
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * world.world_size)
        with Checkpoints(model, optimizer, folder=directory) as checkpoints:
            for _, batch in checkpoints.steps(loader, epochs):
                model(batch).mean().backward()
                optimizer.step()
                rates.append(optimizer.param_groups[0]["lr"])
        return rates


@task(task_config=PyTorch())
def fit_in_own_loop(directory: str, target: float) -> int:
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpoints(model, optimizer, folder=directory) as checkpoints:
        steps = range(checkpoints.load() + 1, 4)
        for step in steps:
            (model.weight - target).square().sum().backward()
            optimizer.step()
            checkpoints.save(step)
    return len(steps)


@task(task_config=PyTorch())
def hold_training(directory: str, marker: str) -> int:
    """Save the next step, wait for the file `go-<marker>`, and save one more."""
    checkpoints = Checkpoints(nn.Linear(1, 1), folder=f"{directory}/saved")
    checkpoints.save(step := checkpoints.load() + 1)
    write_marker(directory, marker, get_world().run_id)
    wait_for_file(f"{directory}/go-{marker}")
    checkpoints.save(step + 1)
    return step + 1
