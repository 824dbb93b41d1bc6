import json
import os
import random
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import psutil
import torch
import torch.distributed as dist
from flytekit import FlyteContextManager, task
from torch.nn.parallel import DistributedDataParallel

from flytekitplugins.pytorch import PyTorch, get_world, process_group, rank_zero_only

from .common import all_gather_json

RANK_AT_IMPORT = os.environ.get("RANK")
UNPICKLABLE = threading.Lock()
PREFIXES = ("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_", "NODE_", "MASTER_", "TORCHELASTIC_", "TORCH_NCCL_", "OMP_")


def get_rank_env():
    return {name: value for name, value in os.environ.items() if name.startswith(PREFIXES)}


@task(task_config=PyTorch())
def describe_ranks() -> str:
    dist.init_process_group()
    with UNPICKLABLE:
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    stores = [c.laddr.ip for c in psutil.net_connections() if c.laddr.port == int(os.environ["MASTER_PORT"])]
    gathered_json = all_gather_json(
        {
            "env": get_rank_env(),
            "at_import": RANK_AT_IMPORT,
            "group": [dist.get_rank(), dist.get_world_size()],
            "world": vars(get_world()),
            "rank_zero_only": rank_zero_only(lambda: "ran")(),
            "pid": os.getpid(),
            "pod": os.environ.get("HOSTNAME"),
            "threads": torch.get_num_threads(),
            "listening": listening + stores,
            "random": [
                random.random(),
                numpy.random.rand(),
                torch.rand(1, dtype=torch.float64).item(),
                FlyteContextManager.current_context().file_access.get_random_string(),
            ],
        }
    )
    return gathered_json if dist.get_rank() == 0 else None


@task(task_config=PyTorch())
def count_ranks() -> int:
    dist.init_process_group()
    ones = torch.ones(1)
    dist.all_reduce(ones)
    return int(ones)


@task(task_config=PyTorch())
def add_in_place(values: torch.Tensor) -> torch.Tensor:
    dist.init_process_group()
    values += 1
    dist.barrier()
    return values


@task(task_config=PyTorch())
def reopen_process_group() -> int:
    total = 0
    for _ in range(3):
        with process_group():
            ones = torch.ones(1)
            dist.all_reduce(ones)
            total += int(ones)
    return total


@task(task_config=PyTorch())
def describe_process(name: str) -> str:
    return json.dumps([os.environ.get(name), os.getcwd(), os.getppid()])


@dataclass
class Holder:
    model: object


class UnusualValues(NamedTuple):
    large: torch.Tensor
    many: object
    with_grad: torch.Tensor
    model: torch.nn.Module
    nested: object


@task(task_config=PyTorch())
def return_unusual_values() -> UnusualValues:
    dist.init_process_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    many = {str(i): torch.full((2,), i) for i in range(5000)}
    with_grad = torch.ones(2, requires_grad=True) * 3
    return UnusualValues(torch.arange(20_000_000), many, with_grad, model, [Holder(model)])


@task(task_config=PyTorch())
def return_unconvertible_value(sharded: bool) -> tuple[int, object]:
    with process_group():
        if sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.tensor import Shard, distribute_tensor

            return 1, distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    return 1, threading.Lock()


@task(task_config=PyTorch())
def repeat_own_rank(times: int) -> str:
    return os.environ["RANK"] * times
