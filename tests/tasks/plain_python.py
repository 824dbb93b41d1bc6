"""Tasks that do what programs do under torchrun or in a plain task."""

import json
import logging
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from flytekit import FlyteDirectory, FlyteFile, current_context, task

from flytekitplugins.pytorch import PyTorch, get_world, output_folder, run_script

from .common import all_gather_json

# Simulates a library that sets a variable on import, which static analysis of the user's source cannot detect.
if os.path.exists(f"{os.getcwd()}/set-up-on-import") and "RANK" in os.environ:
    vars(os)["environ"]["torch_compile_disable".upper()] = "1"


def is_compile_enabled():
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    return bool(graphs)


@task(task_config=PyTorch(nproc_per_node=2))
def compile_with_env(before: dict[str, str], after: dict[str, str]) -> tuple[bool, bool]:
    was_loaded = "torch._dynamo" in sys.modules
    vars(os)["environ"].update(before)
    torch.optim.SGD([torch.ones(1)])
    vars(os)["environ"].update(after)
    return was_loaded, is_compile_enabled()


@task(task_config=PyTorch(num_workers=1))
def get_set_orders() -> str:
    dist.init_process_group()
    return all_gather_json(list({f"label{i}" for i in range(20)}))


@task(task_config=PyTorch(num_workers=1))
def rendezvous(method_name: str, port: int = 0, path: str = "") -> int:
    world = get_world()
    world_args = {"rank": world.rank, "world_size": world.world_size}
    address, timeout = f"tcp://{os.environ['MASTER_ADDR']}:{port}", timedelta(seconds=60)
    if method_name == "rpc":
        from torch.distributed import rpc

        options = rpc.TensorPipeRpcBackendOptions(init_method=address, _transports=["uv"])
        rpc.init_rpc(f"rank{world.rank}", rpc_backend_options=options, **world_args)
        result = rpc.rpc_sync("rank1", max, (1, 2))
        rpc.shutdown()
        return result
    if method_name == "torchrun":
        code = "import torch.distributed as d; d.init_process_group('gloo'); print(d.get_world_size()); d.barrier()"
        command = ["torchrun", "--nproc-per-node=1", "--no-python", sys.executable, "-c", code]
        return int(
            subprocess.check_output(command, env={**os.environ, "PATH": os.path.dirname(sys.executable)}).split()[-1]
        )
    if method_name == "MASTER_PORT":
        os.environ["MASTER_PORT"] = str(port)
    for _ in range(5 if method_name == "again" else 1):
        method = {"tcp": address, "file": f"file://{path}"}.get(method_name)
        dist.init_process_group("gloo", init_method=method, timeout=timeout, **world_args)
        dist.all_reduce(total := torch.ones(1))
        dist.destroy_process_group()
    return int(total)


@task(task_config=PyTorch(num_workers=1))
def write_logs() -> None:
    print(json.dumps({"message": "MARK from print"}))
    current_context().logging.warning("MARK from Flyte's logger")
    logging.getLogger("training").info("an info line")


@task(task_config=PyTorch(nproc_per_node=2))
def read_stdin() -> str:
    return input("Overwrite? ") if get_world().rank == 0 else sys.stdin.read()


@task(task_config=PyTorch(nproc_per_node=2))
def describe_supervisor() -> str:
    server = psutil.Process().parent()
    maps = [mapping.path for mapping in server.parent().memory_maps()]
    is_forked = server.cmdline() == server.parent().cmdline()
    return json.dumps({"has torch": any("libtorch" in path for path in maps), "forked the server": is_forked})


@task(task_config=PyTorch(num_workers=1))
def run_user_script(command: list[str], data: FlyteFile, times: int = 1) -> FlyteDirectory:
    before = list(sys.argv), list(sys.path)
    for _ in range(times):
        run_script(*command, data, 0.5, 3, output_folder())
    assert (sys.argv, sys.path) == before
    Path(output_folder(), f"after-{get_world().rank}").touch()
    return FlyteDirectory(output_folder())
