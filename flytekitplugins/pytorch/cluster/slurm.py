"""Reads the environment variables of a SLURM job step."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from ..env_vars import read_int
from ..world import World
from .topology import ExternalLaunch, StoreAddress

_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0  # SLURM gives IDs from here on to batch scripts and interactive shells.


def read_slurm_world(env: Mapping[str, str]) -> World | None:
    """Return None outside a step. An allocation's shell also has `SLURM_PROCID`, but is not a rank."""
    step_id = env.get("SLURM_STEP_ID", "")
    if not (step_id.isdecimal() and int(step_id) < _FIRST_RESERVED_STEP_ID):
        return None
    if not (env.get("SLURM_PROCID") and env.get("SLURM_STEP_NUM_TASKS")) or _is_interactive_command(env):
        return None
    world_size = read_int(env, "SLURM_STEP_NUM_TASKS")
    node_count = read_int(env, "SLURM_STEP_NUM_NODES", default=1, minimum=1)
    return World(
        rank=read_int(env, "SLURM_PROCID"),
        local_rank=read_int(env, "SLURM_LOCALID"),
        node_rank=read_int(env, "SLURM_NODEID"),
        world_size=world_size,
        nproc_per_node=math.ceil(world_size / node_count),
        num_nodes=node_count,
    )


def _is_interactive_command(env: Mapping[str, str]) -> bool:
    """Return whether this process was started from `srun --pty bash`, under which only one task runs."""
    if not env.get("SLURM_PTY_PORT"):
        return False
    with suppress(KeyError, ValueError, OSError):
        # An interactive shell puts each command into a new process group.
        return os.getpgid(int(env["SLURM_TASK_PID"])) != os.getpgid(0)
    return True


def read_slurm_address(env: Mapping[str, str]) -> tuple[str, int]:
    """Return the rendezvous address. By default it is the step's first node, with a port derived from the step ID."""
    # The first host of "gpu[03-07,12],cpu1" is "gpu03".
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env.get("SLURM_STEP_NODELIST", "localhost")).split(",")[0]
    host = "localhost" if read_int(env, "SLURM_STEP_NUM_NODES", default=1) == 1 else first_host
    port = 20000 + (read_int(env, "SLURM_JOB_ID") * 97 + read_int(env, "SLURM_STEP_ID")) % 10000
    return env.get("MASTER_ADDR") or host, read_int(env, "MASTER_PORT", default=port)


def detect_slurm_step(env: Mapping[str, str]) -> ExternalLaunch | None:
    world = read_slurm_world(env)
    if world is None or world.world_size <= 1:
        return None
    run_id = f"{env.get('SLURM_JOB_ID')}.{env['SLURM_STEP_ID']}"
    return ExternalLaunch(world, StoreAddress(*read_slurm_address(env), run_id, is_running=False))
