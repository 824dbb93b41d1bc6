"""Loops that the ranks leave after different numbers of batches."""

import contextlib
import itertools
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from flytekitplugins.pytorch import process_group, should_stop
from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.rank_context import get_rank_context

from .common import all_gather_json, kill_self
from .sdk import PyTorch, task


class Shard(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@task(task_config=PyTorch(nproc_per_node=3, max_restarts=1))
def infer(style: str, counts: list[int], kill_step: int = 0) -> str:
    """Each rank handles `counts[rank]` rows in each epoch. Return the rows, and the steps of the last round."""
    with process_group() as world, torch.no_grad():
        count, results, steps = counts[world.rank], [], []
        rows = list(range(100 * world.rank, 100 * world.rank + (9 if "break" in style else count)))
        loader = rows if "sized" in style else DataLoader(Shard(rows))
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        checkpoints = Checkpoints(model, extras={"results": results})

        def run_steps():
            for step, row in checkpoints.steps(loader, save_every=1):
                if (step, world.restart_count) == (kill_step, 0):
                    checkpoints.wait()
                    kill_self()
                model(torch.ones(1))
                results.append(int(row))
                steps.append(step)
                if "break" in style and len(results) % count == 0:
                    break

        with contextlib.nullcontext() if "no with" in style else checkpoints:
            for epoch in checkpoints.epochs(2) if "epochs" in style else [0]:
                run_steps()
                if style == "epochs, outer break" and epoch == world.rank:
                    break
                if style != "epochs, outer break":
                    dist.barrier()
            return all_gather_json([results, steps])


@task(task_config=PyTorch(nproc_per_node=2))
def train_unevenly(style: str) -> None:
    with process_group() as world:
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        rows = [
            float(row)
            for row in range(world.rank, 7 if world.rank or ("stream" not in style and "sized" not in style) else 4)
        ]
        other_group = dist.new_group()
        with Checkpoints(model, optimizer if "late" not in style else ()) as checkpoints:
            for step, _ in checkpoints.steps(rows if style == "sized" else DataLoader(Shard(rows))):
                if (step, world.rank) == (5, 0) and style == "raise":
                    raise LookupError("The loop's own error.")
                if (step, world.rank) == (5, 0):
                    break
                if "late" not in style:
                    model(torch.ones(1)).backward()
                    optimizer.step()
                elif step == 6:
                    dist.barrier()
            if style == "break, then collective":
                dist.barrier(other_group)


@task(task_config=PyTorch(nproc_per_node=2))
def save_before_steps() -> int:
    with process_group() as world, Checkpoints(nn.Linear(1000, 1000)) as checkpoints:
        checkpoints.save(0, wait=False)
        time.sleep(0.2 * world.rank)
        return len(list(checkpoints.steps(range(3), same_samples=True)))


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=1))
def break_on_sigterm(style: str) -> list[int]:
    """Return the steps, with a 0 at the end of each epoch."""

    def is_stopping():
        return should_stop() if "should_stop" in style else get_rank_context().sigterm.received

    with process_group() as world, Checkpoints(nn.Linear(1, 1), extras={"steps": (steps := [])}) as checkpoints:
        for _ in checkpoints.epochs(2) if "epochs" in style else [0]:
            for step, _ in checkpoints.steps(range(6), save_every=100, same_samples=True):
                steps.append(step)
                if (step, world.restart_count) == (3, 0):
                    os.kill(os.getpid(), signal.SIGTERM)
                if is_stopping():
                    break
            steps.append(0)
            if "outer" in style and is_stopping():
                break
    return steps


@task(task_config=PyTorch())
def count_samples_by_epoch(directory: str, stop_step: int) -> list[int]:
    with process_group() as world:
        rows, progress = torch.ones(24, 1), {"sample_count": 0, "epoch_ends": []}
        loader = DataLoader(rows, batch_size=2, sampler=torch.utils.data.DistributedSampler(rows))
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        with Checkpoints(model, optimizer, extras={"progress": progress}, folder=directory) as checkpoints:
            for _ in checkpoints.epochs(3):
                for step, batch in checkpoints.steps(loader):
                    if step == stop_step:
                        return []
                    model(batch).mean().backward()
                    optimizer.step()
                    progress["sample_count"] += len(batch) * world.world_size
                progress["epoch_ends"].append(progress["sample_count"])
    return progress["epoch_ends"]


@task(task_config=PyTorch())
def read_three_batches(directory: str) -> int:
    with process_group(), Checkpoints(nn.Identity(), folder=directory) as checkpoints:
        return len(list(checkpoints.steps(itertools.count(), same_samples=True, max_steps=3)))
