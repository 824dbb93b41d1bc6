"""`get_world` and `rank_zero_only`."""

import functools
import os
from collections.abc import Callable

from ..cluster.slurm import read_slurm_world
from ..cluster.torchrun import read_torch_world
from ..world import World


def get_world() -> World:
    """Return this process's ranks and the size of its job. It needs no process group, and works outside a task.

    It reads `RANK` and `WORLD_SIZE`, or else the variables of a SLURM step. Without either, the world size is 1.

    Example:
        if get_world().local_rank == 0:
            download_data()
    """
    return read_torch_world(os.environ) or read_slurm_world(os.environ) or World()


def rank_zero_only[**P, T](function: Callable[P, T]) -> Callable[P, T | None]:
    """Make a function run only in global rank 0.

    Args:
        function: The function to wrap. In every other rank, calling it does nothing and returns None.

    Example:
        @rank_zero_only
        def report(loss: float) -> None:
            print(f"loss {loss:.3f}")
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if get_world().rank == 0 else None

    return wrapper
