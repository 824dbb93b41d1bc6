"""`process_group`, and functions that inspect, extend and close the default process group."""

from __future__ import annotations

import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from ..cluster.slurm import read_slurm_address
from ..cluster.torchrun import read_torch_world
from ..rank_context import get_rank_context
from ..tcp_store import get_launcher_store
from ..world import World
from .pending_collectives import wait_for_pending_collectives
from .world import get_world

_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"
_group_counter = itertools.count()
# gloo can deadlock if a DDP model holds the last reference to a destroyed group, so the latest group is kept here.
_latest_group: deque[Any] = deque(maxlen=1)


@contextmanager
def process_group(backend: str | None = None, timeout: timedelta | None = None) -> Iterator[World]:
    """Select this rank's device, open the default process group, and close it at the end of the block.

    An already initialized group is used and left open. This also works outside a task, even in a single process.

    Args:
        backend: The `torch.distributed` backend. By default NCCL on a GPU, and gloo otherwise.
        timeout: The timeout of each collective and of the rendezvous. By default, torch's.

    Example:
        with process_group() as world:
            model = DistributedDataParallel(Net().to(world.device))
    """
    import torch
    import torch.distributed as dist

    world = get_world()
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    if dist.is_initialized():
        yield world
        return
    store: dist.Store = dist.HashStore()
    rendezvous_timeout = timeout or dist.default_pg_timeout
    if world.world_size > 1 and read_torch_world(os.environ):
        store, _, _ = next(dist.rendezvous("env://", timeout=rendezvous_timeout))
    elif world.world_size > 1:
        store = get_launcher_store(*read_slurm_address(os.environ), world.rank == 0, rendezvous_timeout.total_seconds())
    dist.init_process_group(
        backend or ("nccl" if world.device.type == "cuda" else "gloo"),
        # The launcher's store outlives a group, so a prefix hides the addresses that an earlier group left in it.
        store=dist.PrefixStore(f"flyte/{world.restart_count}/{next(_group_counter)}", store),
        rank=world.rank,
        world_size=world.world_size,
        timeout=timeout,
    )
    _latest_group.append(dist.group.WORLD)
    try:
        yield world
        get_rank_context().wait_for_background_work()  # It may use groups that are derived from this one.
        wait_for_pending_collectives()
    except BaseException:
        close_default_group(after_error=True)
        raise
    close_default_group()


def is_group_open() -> bool:
    # Importing torch here could precede the user's configuration of it.
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_initialized()


def close_default_group(after_error: bool = False) -> None:
    """Destroy the default group if it is initialized and that is safe. NCCL first finishes its queued collectives."""
    if not is_group_open():
        return
    import torch.distributed as dist

    # Destroying an NCCL group waits for the peers, which would delay reporting the error that gets them stopped.
    may_use_nccl = "nccl" in dist.get_backend_config()
    if not (after_error and may_use_nccl and dist.get_world_size() > 1):
        dist.destroy_process_group()


def create_cpu_group(caller_name: str, min_timeout: timedelta = timedelta(0)) -> Any:
    """Create a gloo group of all ranks, whose collectives cannot interleave with the user's.

    Its timeout is that of the default group, or `min_timeout` if that is longer. Two ranks connect only when they first
    exchange data. A background thread may use it while the main thread destroys it.
    """
    import torch.distributed as dist

    if not dist.is_initialized():
        raise RuntimeError(f"{caller_name} needs the default process group. Call it after `init_process_group()`.")
    previous_value = os.environ.get(_LAZY_INIT)
    os.environ[_LAZY_INIT] = "1"
    try:
        group = dist.new_group(backend="gloo", timeout=max(min_timeout, _get_group_timeout(dist.group.WORLD)))
    finally:
        del os.environ[_LAZY_INIT]
        os.environ.update({_LAZY_INIT: previous_value} if previous_value else {})
    # `destroy_process_group` removes this hook without a lock, which crashes a thread that is starting a collective.
    if remove_hook := getattr(dist.distributed_c10d, "_remove_flight_recorder_hook", None):
        remove_hook(group)
    return group


def _get_group_timeout(group: Any) -> timedelta:
    """Read the timeout from torch's private attributes. A backend without options, such as MPI, has none."""
    import torch.distributed as dist

    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return max(
        (backend_options._timeout for backend_options in options if backend_options), default=dist.default_pg_timeout
    )
