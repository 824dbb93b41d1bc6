"""The result of resolving a cluster environment: which ranks this process starts, and where they rendezvous."""

from dataclasses import dataclass

from ..world import World


@dataclass(frozen=True)
class Topology:
    """The ranks that this process starts, and the pods of its job. Pod 0 is the leader and has rank 0."""

    nproc_per_node: int
    gpus: tuple[str, ...] = ()
    local_node_count: int = 1  # More than 1 in a local run, where this process starts the ranks of all nodes.
    pod_index: int = 0
    min_pod_count: int = 1
    pod_names: tuple[str, ...] = ("",)  # The name is empty outside a pod.
    host: str = "localhost"  # With `port`, the leader's address.
    port: int = 0
    restarts_together: bool = False  # Whether one pod's failure replaces all pods, as in a JobSet.

    @property
    def has_peers(self) -> bool:
        return len(self.pod_names) > 1

    @property
    def keeps_job_state(self) -> bool:
        """Whether another incarnation of the leader may continue the job."""
        return self.has_peers or self.restarts_together

    @property
    def pod_name(self) -> str:
        return self.pod_names[self.pod_index]

    @property
    def in_pod(self) -> bool:
        return bool(self.pod_name)

    @property
    def local_rank_count(self) -> int:
        return self.local_node_count * self.nproc_per_node

    @property
    def shares_gpus(self) -> bool:
        return 0 < len(self.gpus) < self.local_rank_count

    def get_rank_gpus(self, world: World) -> tuple[str, ...]:
        """Return the GPUs that are visible to a rank: those of its node, or the one that it shares."""
        if self.shares_gpus:
            return (self.gpus[world.rank * len(self.gpus) // self.local_rank_count],)
        gpus_per_node = len(self.gpus) // self.local_node_count
        start = world.node_rank % self.local_node_count * gpus_per_node
        return self.gpus[start : start + gpus_per_node]

    def create_worlds(self, pod_rank: int, pod_count: int, restart_count: int) -> list[World]:
        """Return a `World` for each rank of this pod, in a round in which it is number `pod_rank` of `pod_count`."""
        node_count = pod_count * self.local_node_count
        return [
            World(
                rank=node_rank * self.nproc_per_node + local_rank,
                local_rank=local_rank,
                node_rank=node_rank,
                world_size=node_count * self.nproc_per_node,
                nproc_per_node=self.nproc_per_node,
                num_nodes=node_count,
                restart_count=restart_count,
            )
            for node_rank in range(pod_rank * self.local_node_count, (pod_rank + 1) * self.local_node_count)
            for local_rank in range(self.nproc_per_node)
        ]


@dataclass(frozen=True)
class StoreAddress:
    """The address of the store at which the ranks of one round rendezvous."""

    host: str
    port: int
    run_id: str
    max_restarts: int = 0
    is_running: bool = True  # Whether the store is already running, so that rank 0 does not start it.


@dataclass(frozen=True)
class ExternalLaunch:
    """torchrun or SLURM has started this process as one rank."""

    world: World
    address: StoreAddress
    gpu_count: int = 0
