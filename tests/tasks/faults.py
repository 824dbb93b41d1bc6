"""Tasks that fail or hang in a given way, in a given rank and at a given step."""

import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from flytekit import task
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.extend import IgnoreOutputs
from flytekit.types.error import FlyteError

from flytekitplugins.pytorch import PyTorch, get_world, should_stop

from .common import wait_for_file, write_marker
from .shared import faults as shared
from .shared.faults import call_in_except_block, hold_the_gil


class FlakyDiskError(FlyteRecoverableException):
    pass


shared.FAULTS["ignore"] = lambda: shared.raise_error(IgnoreOutputs())


@task(task_config=PyTorch(), enable_deck=True, deck_fields=())
def inject_fault(
    fault: str, rank: int = 1, peers: str = "collective", step: int = 0, rounds: int = 99, timeout: int = 0
) -> int:
    return shared.inject_fault(fault, rank, peers, step, rounds, timeout, FlakyDiskError)


@task(task_config=PyTorch())
def run_until_released(directory: str, style: str = "collective") -> None:
    """Run until the file `go` exists. There are no outputs, so a pod that exits silently counts as a success."""
    dist.init_process_group("gloo")
    world = get_world()

    def save_and_exit(*_):
        time.sleep(0.5)
        write_marker(directory, "saved")
        sys.exit(0)

    if style == "save":
        signal.signal(signal.SIGTERM, save_and_exit)
    if style == "loader":
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        next(batches)
    if style == "should_stop":
        should_stop()
    write_marker(directory, f"round{world.restart_count}", world.world_size)
    if style == "loader":
        hold_the_gil()
    if style == "except":
        return call_in_except_block(lambda: wait_for_file(f"{directory}/go"))
    if style in ("save", "sleep"):
        return wait_for_file(f"{directory}/go")
    is_released, step = torch.zeros(1), 0
    while not is_released:
        step += 1
        if style == "should_stop" and should_stop():
            return write_marker(directory, f"stopped{world.restart_count}", step)
        is_released.fill_(os.path.exists(f"{directory}/go"))
        dist.all_reduce(is_released)
        time.sleep(0.02)
    write_marker(directory, "finished", world.world_size)


@task(task_config=PyTorch())
def keep_rank_zero_running(directory: str) -> int:
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() != 0:
        raise IgnoreOutputs
    wait_for_file(f"{directory}/go")
    return 7


@task(task_config=PyTorch(nproc_per_node=2))
def fail_after_return(fault: str) -> int:
    """The last rank's thread outlives the task function."""

    def run_later():
        threading.main_thread().join()
        {
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "exit": lambda: os._exit(3),
            "hang": lambda: time.sleep(1000),
        }[fault]()

    if get_world().rank == get_world().world_size - 1:
        threading.Thread(target=run_later).start()
    return 1


@task(task_config=PyTorch(nproc_per_node=2))
def handle_failure(err: FlyteError | None = None, history: list[FlyteError] | None = None) -> tuple[str, FlyteError]:
    return f"{err.message} {[error.failed_node_id for error in history]}", err
