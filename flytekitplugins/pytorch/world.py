"""`World`: the ranks of one process and the size of its job."""

from __future__ import annotations

import functools
import os
import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .devices import get_device_name
from .env_vars import RUN_ID

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class World:
    """The ranks of one process and the size of its job. `get_world()` and `process_group()` return it.

    Attributes:
        rank: This process's global rank, from 0.
        local_rank: Its rank within its node, from 0.
        node_rank: Its node's rank, from 0. A node is a pod, or in a local run the group of ranks that simulates one.
        world_size: The number of processes.
        nproc_per_node: The number of processes in each node.
        num_nodes: The number of nodes.
        restart_count: How many rounds came before this one. A round is one start of all ranks.

    Example:
        world = get_world()
        my_files = files[world.rank :: world.world_size]
        model.to(world.device)
    """

    rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    world_size: int = 1
    nproc_per_node: int = 1
    num_nodes: int = 1
    restart_count: int = 0

    @property
    def shape(self) -> str:
        """Nodes x ranks per node, such as "2x4"."""
        return f"{self.num_nodes}x{self.nproc_per_node}"

    @property
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU if there is no GPU."""
        import torch

        return torch.device(get_device_name(self.local_rank, torch.cuda.device_count()))

    @property
    def run_id(self) -> str:
        """32 hex digits that all ranks, rounds and retries of one task execution share, for W&B's `id`."""
        return os.environ.get(RUN_ID) or _get_process_run_id()


@functools.cache
def _get_process_run_id() -> str:
    return uuid.uuid4().hex
