"""Fails or hangs in a given way, in a given rank and at a given step."""

import ctypes
import os
import shutil
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from flytekitplugins.pytorch import get_world, output_folder
from flytekitplugins.pytorch.rank.files import RankFiles

if os.environ.get("BROKEN_IMAGE"):
    import a_module_that_this_image_lacks  # noqa: F401


class CustomBaseException(BaseException):
    pass


class LockedError(Exception):
    def __init__(self, text, code):
        super().__init__(text)
        self.lock = threading.Lock()


def raise_error(error):
    raise error


def close_then_raise():
    dist.destroy_process_group()
    time.sleep(1)
    raise ValueError("the root cause")


def raise_with_cleanup(seconds):
    try:
        raise ValueError("the root cause")
    finally:
        dist.destroy_process_group()
        time.sleep(seconds)


def call_in_except_block(action):
    try:
        {}["cache"]
    except KeyError:
        action()


def fill_the_disk():
    assert shutil.disk_usage(output_folder()).total < 1 << 30, "The test must mount a small disk."
    with open(output_folder() / "big", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def hold_the_gil():
    ctypes.PyDLL(None).system(b'touch "$TORCHELASTIC_ERROR_FILE.held"; sleep 1000')


def wait_for_gil_holders(count):
    while len(list(Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1].glob("*/*.held"))) < count:
        time.sleep(0.02)


def block_signals_briefly():
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    dist.barrier()
    time.sleep(0.3)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    time.sleep(1000)


def raise_store_timeout():
    dist.HashStore().wait(["never"], timedelta(milliseconds=1))


def load_batch():
    time.sleep(1000)


FAULTS = {
    "raise": lambda: raise_error(ValueError("the root cause")),
    "barrier and raise": lambda: dist.barrier() or raise_error(ValueError("the root cause")),
    "close first": close_then_raise,
    "cleanup": lambda: raise_with_cleanup(1),
    "endless cleanup": lambda: raise_with_cleanup(1000),
    "user connection error": lambda: raise_error(ConnectionResetError(104, "Connection reset by peer: the root cause")),
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit 0": lambda: sys.exit(0),
    "hard exit 0": lambda: os._exit(0),
    "hard exit 3": lambda: os._exit(3),
    "base exception": lambda: raise_error(CustomBaseException("the root cause")),
    "unpicklable": lambda: raise_error(LockedError("the root cause", 7)),
    "huge": lambda: raise_error(ValueError("the root cause \udc80" + "é\n" * 3_000_000 + "its last output")),
    "markup": lambda: raise_error(ValueError("<script>alert('the root cause')</script>")),
    "return": lambda: None,
    "hang": load_batch,
    "hang in except": lambda: call_in_except_block(load_batch),
    "torch-like message": lambda: raise_error(ValueError("the root cause: NCCL_TIMEOUT must be a number")),
    "full disk": fill_the_disk,
    "gil": hold_the_gil,
    "masked": block_signals_briefly,
}


def inject_fault(fault, rank, peers, step, rounds, timeout, retryable_error):
    """Run `FAULTS[fault]` in `rank` (-1 for all) in the first `rounds` rounds, and return the restart count.

    `peers` selects what the other ranks do meanwhile.
    """
    world = get_world()
    dist.init_process_group("gloo")
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=timeout)) if timeout else None
    for _ in range(step):
        dist.all_reduce(torch.ones(100))
    if world.restart_count >= rounds:
        dist.barrier()
    elif rank in (world.rank, -1):
        print(f"<b>last output</b> of rank {world.rank}")
        time.sleep(1 if peers == "return" else 0)
        wait_for_gil_holders(world.world_size - 1 if peers == "gil" else 0)
        raise_error(retryable_error("the root cause")) if fault == "recoverable" else FAULTS[fault]()
    elif peers == "collective":
        dist.barrier(group)
    elif peers == "collective in except":
        call_in_except_block(lambda: dist.barrier(group))
    elif peers == "wrap":
        try:
            dist.barrier()
        except RuntimeError as error:
            raise retryable_error("a secondary error") from error
    elif peers == "slow exit":
        # Simulates a rank that is stopped between raising an error and writing its result.
        write_return_value = RankFiles.write_return_value
        RankFiles.write_return_value = lambda *args: dist.barrier() or time.sleep(0.3) or write_return_value(*args)
        raise_store_timeout()
    elif peers == "ignore sigterm":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(1000)
    elif peers != "return":
        FAULTS[peers]()
    return world.restart_count
