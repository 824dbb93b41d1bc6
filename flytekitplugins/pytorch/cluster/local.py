"""The topology of a run outside a pod: all nodes on this machine, or one rank of torchrun or SLURM."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .. import devices
from ..env_vars import LOCAL_SHAPE
from ..settings import Settings
from ..validation import make_value_error
from .base import ClusterEnvironment
from .slurm import detect_slurm_step
from .topology import ExternalLaunch, Topology
from .torchrun import detect_torchrun

MAX_LOCAL_RANKS = 32


class LocalEnvironment(ClusterEnvironment):
    in_pod = False

    def __init__(self, task_env: Mapping[str, str] | None = None) -> None:
        """`task_env` holds the task's own environment variables, which a pod would get from its spec."""
        self._task_env = task_env or {}

    def resolve_topology(self, settings: Settings, env: dict[str, str]) -> Topology | ExternalLaunch:
        env.update(self._task_env)
        return resolve_local_topology(settings, env, devices.list_visible_gpus(env))


def resolve_local_topology(
    settings: Settings, env: Mapping[str, str], gpus: Sequence[str]
) -> Topology | ExternalLaunch:
    min_nodes, max_nodes, nproc_per_node = settings.min_nodes, settings.max_nodes, settings.nproc_per_node
    if requested_shape := env.get(LOCAL_SHAPE, "").strip():
        match = re.fullmatch(r"0*([1-9]\d*)\s*[x×]\s*0*([1-9]\d*)", requested_shape, re.IGNORECASE)
        if not match:
            raise make_value_error(
                LOCAL_SHAPE, requested_shape, 'nodes x ranks per node, both at least 1, such as "2x1"'
            )
        min_nodes, max_nodes, nproc_per_node = int(match[1]), int(match[1]), int(match[2])

    if external := detect_torchrun(env) or detect_slurm_step(env):
        world = external.world
        has_equal_nodes = world.num_nodes * world.nproc_per_node == world.world_size
        fits_task = min_nodes <= world.num_nodes <= max_nodes and nproc_per_node in ("auto", world.nproc_per_node)
        if not (has_equal_nodes and fits_task):
            nodes = min_nodes if min_nodes == max_nodes else f"({min_nodes} to {max_nodes})"
            raise ValueError(
                f"The launcher started a world of {world.shape} ({world.world_size} ranks), but the task's shape is "
                f"{nodes}x{nproc_per_node}. Launch the task's shape, or set {LOCAL_SHAPE}={world.shape}."
            )
        return replace(external, gpu_count=len(gpus)) if world.world_size > 1 else Topology(1, tuple(gpus))

    if nproc_per_node == "auto":
        nproc_per_node = max(1, len(gpus) // min_nodes)
    if (world_size := min_nodes * nproc_per_node) > MAX_LOCAL_RANKS:
        raise ValueError(
            f"The shape {min_nodes}x{nproc_per_node} has {world_size} ranks, and a local run supports at most "
            f"{MAX_LOCAL_RANKS}. Set a smaller shape, such as {LOCAL_SHAPE}=2x1."
        )
    return Topology(nproc_per_node, tuple(gpus), local_node_count=min_nodes)
