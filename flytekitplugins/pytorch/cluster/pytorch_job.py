"""The topology of a pod: one of a Kubeflow PyTorchJob, or a plain pod, which is a job of one node."""

import re
import socket
from collections.abc import Mapping, Sequence

from ..settings import Settings
from ..validation import parse_int
from .base import ClusterEnvironment
from .pod import count_pod_ranks, get_leader_port, select_pod_gpus
from .topology import Topology

_OPERATOR_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")


class PyTorchJobEnvironment(ClusterEnvironment):
    in_pod = True

    def resolve_topology(self, settings: Settings, env: dict[str, str]) -> Topology:
        return resolve_pod_topology(settings, env, select_pod_gpus(env), socket.gethostname())


def resolve_pod_topology(settings: Settings, env: Mapping[str, str], gpus: Sequence[str], hostname: str) -> Topology:
    nproc_per_node = count_pod_ranks(settings, gpus)
    own_names = [name for name in (env.get("_F_WN"), env.get("HOSTNAME"), hostname) if name]
    if settings.max_nodes == 1:
        return Topology(nproc_per_node, tuple(gpus), pod_names=(own_names[0],))

    required_variables = ("PET_RDZV_ENDPOINT",) if settings.elastic else _OPERATOR_VARIABLES
    if missing_variables := [name for name in required_variables if not env.get(name)]:
        raise RuntimeError(
            f"This task needs {settings.max_nodes} pods, but runs in a pod without the Kubeflow operator's variables "
            f"({', '.join(missing_variables)}). Flyte's `pytorch` backend plugin is off by default: enable it and "
            "install the training operator, or give the task one node."
        )
    if settings.elastic:
        host, _, port = env["PET_RDZV_ENDPOINT"].rpartition(":")
        index, pod_names = _identify_elastic_pod(own_names, settings.max_nodes)
    else:
        host, port = env["MASTER_ADDR"], env["MASTER_PORT"]
        index, pod_names = _identify_static_pod(env, settings.max_nodes)
    return Topology(
        nproc_per_node,
        tuple(gpus),
        pod_index=index,
        min_pod_count=settings.min_nodes,
        pod_names=tuple(pod_names),
        host=host.strip("[]"),
        port=get_leader_port(port),
    )


def _identify_elastic_pod(own_names: Sequence[str], pod_count: int) -> tuple[int, list[str]]:
    """Return this pod's index and the names of all pods."""
    match = next(filter(None, (re.match(r"(.*worker-)(\d+)(\.|$)", name) for name in own_names)), None)
    if not match or int(match[2]) >= pod_count:
        raise RuntimeError(
            f"An elastic pod reads its index from its name, but {own_names[0]!r} does not end in worker-0 to "
            f"worker-{pod_count - 1}. Do not change the hostname that the operator sets."
        )
    return int(match[2]), [f"{match[1]}{index}" for index in range(pod_count)]


def _identify_static_pod(env: Mapping[str, str], pod_count: int) -> tuple[int, list[str]]:
    """Return this pod's index and the names of all pods. The operator's `RANK` and `WORLD_SIZE` count pods."""
    if parse_int("WORLD_SIZE", env["WORLD_SIZE"]) != pod_count:
        raise RuntimeError(
            f"The operator started {env['WORLD_SIZE']} pods (WORLD_SIZE), but the task was registered with "
            f"{pod_count}. Register it again, and do not set WORLD_SIZE yourself."
        )
    job_prefix = env["MASTER_ADDR"].partition("master-0")[0] if "master-0" in env["MASTER_ADDR"] else ""
    worker_names = [f"{job_prefix}worker-{index}" for index in range(pod_count - 1)]
    return parse_int("RANK", env["RANK"], 0, pod_count - 1), [f"{job_prefix}master-0", *worker_names]
