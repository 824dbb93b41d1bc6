"""The topology of a pod of a JobSet, as Flyte 2's `clustered-task` plugin creates it: one indexed Job of equal pods."""

from collections.abc import Mapping, Sequence

from ..settings import Settings
from ..validation import parse_int
from .base import ClusterEnvironment
from .pod import count_pod_ranks, get_leader_port, select_pod_gpus
from .topology import Topology

LEADER_HOST = "{name}-workers-0-0.{name}"  # The pod's search domains complete it.
_VARIABLES = ("JOBSET_NAME", "JOB_COMPLETION_INDEX", "NNODES", "MASTER_PORT")


class JobSetEnvironment(ClusterEnvironment):
    in_pod = True

    def resolve_topology(self, settings: Settings, env: dict[str, str]) -> Topology:
        return resolve_job_set_topology(settings, env, select_pod_gpus(env))


def resolve_job_set_topology(settings: Settings, env: Mapping[str, str], gpus: Sequence[str]) -> Topology:
    pod_count = settings.max_nodes
    if missing_variables := [name for name in _VARIABLES if not env.get(name)]:
        raise RuntimeError(
            f"This task is a JobSet, but runs in a pod without its variables ({', '.join(missing_variables)}). "
            "Install the JobSet controller and use a backend with the `clustered-task` plugin, or make it a plain pod."
        )
    if parse_int("NNODES", env["NNODES"]) != pod_count:
        raise RuntimeError(
            f"The JobSet has {env['NNODES']} pods (NNODES), but the task was registered with {pod_count}. "
            "Do not set NNODES yourself."
        )
    name = env["JOBSET_NAME"]
    return Topology(
        count_pod_ranks(settings, gpus),
        tuple(gpus),
        pod_index=parse_int("JOB_COMPLETION_INDEX", env["JOB_COMPLETION_INDEX"], 0, pod_count - 1),
        min_pod_count=pod_count,
        pod_names=tuple(f"{name}-workers-0-{index}" for index in range(pod_count)),
        host=LEADER_HOST.format(name=name) if pod_count > 1 else "localhost",
        port=get_leader_port(env["MASTER_PORT"]),
        restarts_together=True,
    )
