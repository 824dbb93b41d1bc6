"""Tasks for the tests of object stores, of their outages, and of a job's scale."""

import gc
import os
import resource
import signal
import time
from pathlib import Path

import psutil
import torch
from flytekit import FlyteDirectory, FlyteFile, task
from torch.utils.data import DataLoader, DistributedSampler

from flytekitplugins.pytorch import PyTorch, output_folder, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints

from .common import write_marker


@task(task_config=PyTorch(), enable_deck=True)
def resume_after_kill() -> tuple[int, FlyteDirectory]:
    """The last rank is killed after step 4 of 6 if there are several. Return the last round's first step."""
    with process_group() as world, Checkpoints(torch.nn.Linear(2, 1)) as checkpoints:
        first_step = checkpoints.load() + 1
        for step in range(first_step, 7):
            (output_folder() / f"{world.rank}-{step}").write_text("done")
            checkpoints.save(step)
            if (step, world.restart_count) == (4, 0) and world.rank:
                os.kill(os.getpid(), signal.SIGKILL)
    return first_step, FlyteDirectory(output_folder())


@task(task_config=PyTorch(), enable_deck=True)
def train_until_released(directory: str, folder: str = "", fails_at: int = 0) -> int:
    """Return the first step."""
    with process_group(), Checkpoints(torch.nn.Linear(2, 1), folder=folder or None) as checkpoints:
        rows, first_step, is_released = range(100_000), None, torch.zeros(1)
        for step, _ in checkpoints.steps(DataLoader(rows, sampler=DistributedSampler(rows)), save_every=3):
            first_step = first_step or step
            if step == fails_at:
                checkpoints.wait()
                raise ValueError("the step fails")
            write_marker(directory, "step", step)
            time.sleep(0.02)
            torch.distributed.all_reduce(is_released.fill_(Path(directory, "go").exists()))
            if is_released:
                break
    return first_step


@task(task_config=PyTorch(max_restarts=1))
def return_file() -> FlyteFile:
    (path := output_folder() / "model.txt").write_text("weights")
    return FlyteFile(path)


@task(task_config=PyTorch())
def measure_descriptors(directory: str) -> list[int]:
    """Return the descriptors and threads that five more trainings add, the plugin's connections, and the limit."""
    process, samples, trainings = psutil.Process(), [], []
    with process_group():
        initial_socket_count = count_connections(process)
        for index in range(6):
            with Checkpoints(torch.nn.Linear(1, 1), folder=directory, name=str(index)) as checkpoints:
                list(checkpoints.steps([0], same_samples=True))
            trainings.append(checkpoints)
            gc.collect()
            samples.append((process.num_fds(), sum("gloo" in read_name(thread.id) for thread in process.threads())))
        socket_count = count_connections(process) - initial_socket_count
        torch.distributed.barrier()  # A peer's exit would close its connections.
    growth = [last - first for first, last in zip(samples[0], samples[-1], strict=True)]
    return [*growth, socket_count, resource.getrlimit(resource.RLIMIT_NOFILE)[0]]


def count_connections(process):
    return sum(connection.status == psutil.CONN_ESTABLISHED for connection in process.net_connections())


def read_name(thread_id):
    try:
        return Path(f"/proc/self/task/{thread_id}/comm").read_text()
    except OSError:  # The thread has ended.
        return ""
