"""Reads the environment variables of torchrun, which the plugin's own ranks also have."""

from collections.abc import Mapping

from ..env_vars import read_int
from ..world import World
from .topology import ExternalLaunch, StoreAddress

_LAUNCHER_VARIABLES = ("TORCHELASTIC_RUN_ID", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def read_torch_world(env: Mapping[str, str]) -> World | None:
    if not (env.get("RANK") and env.get("WORLD_SIZE")):
        return None
    rank, world_size = read_int(env, "RANK"), read_int(env, "WORLD_SIZE", minimum=1)
    nproc_per_node = read_int(env, "LOCAL_WORLD_SIZE", default=1, minimum=1)
    return World(
        rank=rank,
        local_rank=read_int(env, "LOCAL_RANK", rank % nproc_per_node),
        node_rank=read_int(env, "GROUP_RANK", rank // nproc_per_node),
        world_size=world_size,
        nproc_per_node=nproc_per_node,
        num_nodes=read_int(env, "GROUP_WORLD_SIZE", world_size // nproc_per_node),
        restart_count=read_int(env, "TORCHELASTIC_RESTART_COUNT"),
    )


def detect_torchrun(env: Mapping[str, str]) -> ExternalLaunch | None:
    if not (all(env.get(name) for name in _LAUNCHER_VARIABLES) and (world := read_torch_world(env))):
        return None
    address = StoreAddress(
        env["MASTER_ADDR"],
        read_int(env, "MASTER_PORT"),
        env["TORCHELASTIC_RUN_ID"],
        read_int(env, "TORCHELASTIC_MAX_RESTARTS"),
        is_running=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )
    return ExternalLaunch(world, address)
