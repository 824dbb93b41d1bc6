"""Trainings that are written once, for both front ends."""

import os
import resource
import signal
import time

import psutil
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from flytekitplugins.pytorch import log_metrics, output_folder, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.rank_context import get_job_context


def train_until_released(directory):
    """Obey the files in `directory`, which may be in an object store. Each start records its first and last step."""
    files, start_name, step = get_job_context().get_filesystem(directory), f"{time.time_ns()}", None
    with process_group() as world, Checkpoints(torch.nn.Linear(2, 1)) as checkpoints:
        rows, is_released, step_count = range(100_000), torch.zeros(1), 0
        try:
            for step, _ in checkpoints.steps(DataLoader(rows, sampler=DistributedSampler(rows)), save_every=10**6):
                if (step_count := step_count + 1) == 3 and world.rank == 0:
                    files.pipe_file(f"{directory}/start-{start_name}", str(step - 2).encode())
                files.invalidate_cache()
                if files.exists(f"{directory}/raise-{world.rank}"):
                    raise ValueError("the root cause")
                if files.exists(request := f"{directory}/kill-{world.rank}"):
                    files.rm_file(request)
                    kill_supervisor()
                torch.distributed.all_reduce(is_released.fill_(step_count > 3 and files.exists(f"{directory}/go")))
                if is_released:
                    break
                time.sleep(0.05)
        finally:
            if world.rank == 0:
                files.pipe_file(f"{directory}/end-{start_name}", str(step).encode())


def kill_supervisor():
    """It may be process 1, which only the kernel can kill. The kernel does so when a CPU limit is exceeded."""
    resource.prlimit(psutil.Process().parent().ppid(), resource.RLIMIT_CPU, (1, 1))


def train_model(folder="", max_steps=12, kill_step=0):
    """Return the exported weights and the last round's first step. The last rank is killed once after `kill_step`."""
    with process_group() as world:
        torch.manual_seed(0)
        rows, first_step = torch.randn(64, 4), 0
        model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1)))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        loader = DataLoader(rows, 4, sampler=DistributedSampler(rows))
        with Checkpoints(model, optimizer, folder=folder or None, name="model [1]") as checkpoints:
            for step, batch in checkpoints.steps(loader, max_steps=max_steps, save_every=2):
                first_step = first_step or step
                optimizer.zero_grad()
                (loss := (model(batch) - batch.sum(1, keepdim=True)).square().mean()).backward()
                optimizer.step()
                log_metrics({"loss": loss})
                (output_folder() / f"step #{step}?-{world.rank}").write_text("done")
                if step == kill_step and not world.restart_count:
                    checkpoints.wait()
                    if world.rank == world.world_size - 1:
                        os.kill(os.getpid(), signal.SIGKILL)
            return checkpoints.export(), first_step
