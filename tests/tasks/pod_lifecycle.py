"""Tasks for the tests of pod evictions, restarts and signals."""

import asyncio
import ctypes
import os
import signal
import subprocess
import time
import uuid
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from flytekit import FlyteContextManager, FlyteDirectory, current_context, task

from flytekitplugins.pytorch import PyTorch, get_world, output_folder, process_group, should_stop
from flytekitplugins.pytorch.checkpoint import Checkpoints

from .common import wait_for_file, write_marker


@task(task_config=PyTorch())
def count_steps(directory: str) -> tuple[int, int]:
    """Count steps, and save when stopped. Return the step at which the last round started, and its restart count."""
    with process_group() as world, Checkpoints(torch.nn.Linear(1, 1)) as checkpoints:
        step = start_step = checkpoints.load()
        is_released = torch.zeros(1)
        while not is_released:
            step += 1
            if should_stop():
                checkpoints.save(step)
                write_marker(directory, "saved", step)
                break
            write_marker(directory, f"round{world.restart_count}")
            dist.all_reduce(is_released.fill_(os.path.exists(f"{directory}/go")))
            time.sleep(0.02)
        return start_step, world.restart_count


@task(task_config=PyTorch())
def write_files_and_checkpoint(directory: str) -> tuple[FlyteDirectory, str]:
    with process_group() as world:
        (output_folder() / f"part-{world.rank}-{uuid.uuid4().hex}").touch()
    saved_bytes = None
    if world.rank == 0 and (saved_bytes := current_context().checkpoint.read()) is None:
        current_context().checkpoint.write(b"epoch 7")
        write_marker(directory, "written")
        time.sleep(1000)
    return FlyteDirectory(output_folder()), f"{saved_bytes} in round {world.restart_count}"


async def wait_for_sigterm(directory):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    write_marker(directory, "ready")
    await stop.wait()


@task(task_config=PyTorch())
def handle_sigterm(directory: str, handler_kind: str) -> int:
    if handler_kind == "asyncio":
        asyncio.run(wait_for_sigterm(directory))
    elif handler_kind == "after asyncio":  # Closing the event loop restores the default action of SIGTERM.
        with closing(asyncio.new_event_loop()) as loop:
            loop.add_signal_handler(signal.SIGTERM, print)
        write_marker(directory, "ready")
        time.sleep(1000)
    else:  # A C handler, which Python's `signal` module does not see.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGTERM, libc.getpid)
        write_marker(directory, "ready")
        libc.pause()
    return 1


@task(task_config=PyTorch())
def create_orphans() -> int:
    """Return the number of zombie processes that remain."""
    for _ in range(3):
        subprocess.run(["sh", "-c", "true &"], check=True)
    deadline = time.monotonic() + 20
    while any(p.name() in ("sh", "true") for p in psutil.process_iter()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return sum(process.status() == psutil.STATUS_ZOMBIE for process in psutil.process_iter())


@task(task_config=PyTorch())
def use_flytekit_file_system() -> str:
    files = FlyteContextManager.current_context().file_access
    files.raw_output_fs.pipe_file(path := files.get_random_remote_path(), b"stored")
    return files.raw_output_fs.cat_file(path).decode()


@task(task_config=PyTorch(nproc_per_node=2))
def delay_rank_zero() -> int:
    # Instead of the default of 30 minutes.
    dist.default_pg_timeout = dist.distributed_c10d.default_pg_timeout = timedelta(seconds=0.5)
    delay_seconds = 1.5 * (get_world().rank == 0)
    time.sleep(delay_seconds)
    with process_group(timeout=timedelta(hours=3)):
        should_stop()
        time.sleep(delay_seconds)
        should_stop()
        should_stop()
        time.sleep(delay_seconds)
        return Checkpoints(torch.nn.Linear(1, 1)).load()


@task(task_config=PyTorch())
def load_checkpoint(directory: str) -> int:
    write_marker(directory, "ready")
    wait_for_file(Path(directory, "go"))
    return Checkpoints(torch.nn.Linear(1, 1)).load()
