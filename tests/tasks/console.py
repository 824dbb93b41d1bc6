import asyncio
import atexit
import ctypes
import io
import os
import socket
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins.pytorch import PyTorch, get_world, process_group

KEPT_OPEN = []


@task(task_config=PyTorch(nproc_per_node=2))
def print_lines(megabytes: int = 0) -> None:
    rank = get_world().rank
    for i in range(200):
        sys.stdout.write(f"line {i} ")
        sys.stdout.write(f"of {rank}\n")
    ctypes.CDLL(None).printf(b"from C\n")
    subprocess.run(["echo", "from a child"], check=True)
    os.write(2, b"not text \xff\xfe\n")
    for _ in range(megabytes):
        os.write(1, b"x" * 2**20)
    sys.stdout.write("unfinished")


@task(task_config=PyTorch(nproc_per_node=2))
def defer_work_to_exit(directory: str) -> None:
    log = open(f"{directory}/{get_world().rank}", "w")  # noqa: SIM115
    KEPT_OPEN.append(log)
    threading.Timer(0.3, log.write, ["thread "]).start()
    atexit.register(log.write, "handler")


class SlowWriter(io.RawIOBase):
    def writable(self):
        return True

    def close(self):
        time.sleep(0.3)


@task(task_config=PyTorch(nproc_per_node=2))
def leave_event_loop_running() -> None:
    """A daemon thread uses sockets while the rank's exit closes a writer, as flytekit's event loop does."""
    loop, reader = asyncio.new_event_loop(), socket.socket()

    def wake_up():
        loop.call_soon_threadsafe(loop.call_later, 0.01, wake_up)
        reader.getsockname()

    wake_up()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    KEPT_OPEN.append(SlowWriter())


@task(task_config=PyTorch(nproc_per_node=2))
def show_progress_bars() -> None:
    from rich.progress import Progress
    from tqdm import tqdm

    dist.init_process_group()
    for _ in tqdm(range(2), desc="outer", mininterval=0, disable=dist.get_rank() != 0):
        for _ in tqdm(range(5), desc="inner", leave=False, mininterval=0, disable=dist.get_rank() != 0):
            time.sleep(0.02)
    dist.barrier()
    for i in tqdm(range(10), desc="both", mininterval=0):
        time.sleep(0.02)
        if i == 5:
            tqdm.write("halfway")
    dist.barrier()
    if dist.get_rank() == 0:
        with Progress(refresh_per_second=50) as progress:
            jobs = [progress.add_task(name, total=10) for name in ("first", "second")]
            for i in range(10):
                for job in jobs:
                    progress.advance(job)
                time.sleep(0.03)
                if i == 5:
                    print("outside rich")


@task(task_config=PyTorch(nproc_per_node=2, stall_timeout=3))
def hit_breakpoint() -> int:
    dist.init_process_group()
    value = 40 + dist.get_rank()
    breakpoint()
    dist.barrier()
    return value


@task(task_config=PyTorch(nproc_per_node=2, stall_timeout=3))
def run_slow_steps() -> int:
    dist.init_process_group()
    for _ in range(5):
        time.sleep(1)
        dist.all_reduce(torch.ones(1))
    return 1


class DeadlockOnDelete:
    """Blocks with the GIL held in `__del__`, as can a DDP model that outlives its gloo group."""

    def __del__(self):
        ctypes.PyDLL(None).system(b"sleep 1000")


@task(task_config=PyTorch(nproc_per_node=2, stall_timeout=2))
def deadlock_on_return() -> None:
    DeadlockOnDelete()


@task(task_config=PyTorch(nproc_per_node=2, stall_timeout=60))
def close_group_with_live_ddp() -> int:
    with process_group():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        dist.all_reduce(torch.ones(1))
    return 1
