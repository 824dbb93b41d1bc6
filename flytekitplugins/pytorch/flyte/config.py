"""The config types: `PyTorch`, `Elastic` and the types of their fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from flytekit import ImageSpec, Resources
from flytekitplugins.kfpytorch import task as kf

from .. import validation
from ..config_fields import ONE_BY_DEFAULT, SupervisionFields, build_elastic_settings, build_settings, normalize_fields
from ..settings import Settings

# kfpytorch has no type annotations, and a type checker lets a class with an untyped base take any argument. So the
# bases are hidden from type checkers, and their fields are declared again below.
if TYPE_CHECKING:
    _KfRunPolicy = object
    _KfMaster = object
    _KfWorker = object
    _KfPyTorch = object
    _KfElastic = object
else:
    _KfRunPolicy = kf.RunPolicy
    _KfMaster = kf.Master
    _KfWorker = kf.Worker
    _KfPyTorch = kf.PyTorch
    _KfElastic = kf.Elastic


# These two replace kfpytorch's enums, whose members all compare equal and are not hashable.
class RestartPolicy(Enum):
    """When the operator restarts a pod.

    Attributes:
        ALWAYS: Whenever it ends, even with success.
        FAILURE: When it fails. The default, with which a job survives a preemption.
        NEVER: A pod that fails or is preempted ends the job, and Flyte does not learn why.

    Example:
        Worker(replicas=3, restart_policy=RestartPolicy.FAILURE)
    """

    ALWAYS = kf.RestartPolicy.ALWAYS.value
    FAILURE = kf.RestartPolicy.FAILURE.value
    NEVER = kf.RestartPolicy.NEVER.value


class CleanPodPolicy(Enum):
    """Which pods the operator deletes when the job ends.

    Attributes:
        NONE: None of them, so that their logs stay.
        ALL: All of them.
        RUNNING: Those that still run or wait, and so hold GPUs. The default.

    Example:
        RunPolicy(clean_pod_policy=CleanPodPolicy.RUNNING)
    """

    NONE = kf.CleanPodPolicy.NONE.value
    ALL = kf.CleanPodPolicy.ALL.value
    RUNNING = kf.CleanPodPolicy.RUNNING.value


@dataclass
class RunPolicy(_KfRunPolicy):
    """How the operator treats the job as a whole. It does not apply to one node, which is a plain pod.

    Args:
        clean_pod_policy: Which pods are deleted when the job ends.
        ttl_seconds_after_finished: How long the job and its pods are kept after it ends.
        active_deadline_seconds: How long the job may run before the operator fails it.
        backoff_limit: The total number of container restarts allowed, or 0 for no limit. By default, a few
            more than a job needs if all of its pods can start.

    Example:
        PyTorch(num_workers=3, run_policy=RunPolicy(active_deadline_seconds=24 * 3600))
    """

    clean_pod_policy: CleanPodPolicy | None = None
    ttl_seconds_after_finished: int | None = None
    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None


@dataclass
class Master(_KfMaster):
    """The pod that holds rank 0. Unset fields are taken from the task.

    Args:
        image: An image name or an `ImageSpec`.
        requests: The pod's resource requests.
        limits: The pod's resource limits. Set GPUs here.
        restart_policy: When the operator restarts it.

    Example:
        PyTorch(num_workers=3, master=Master(limits=Resources(mem="256Gi")))
    """

    image: str | ImageSpec | None = None
    requests: Resources | None = None
    limits: Resources | None = None
    restart_policy: RestartPolicy | None = None


@dataclass
class Worker(_KfWorker):
    """The pods other than the master. Unset fields are taken from the task.

    Args:
        image: An image name or an `ImageSpec`.
        requests: Each pod's resource requests.
        limits: Each pod's resource limits. Set GPUs here.
        replicas: How many there are. The same as `PyTorch(num_workers=...)`.
        restart_policy: When the operator restarts one.

    Example:
        PyTorch(worker=Worker(replicas=3, limits=Resources(gpu="8")), nproc_per_node="auto")
    """

    image: str | ImageSpec | None = None
    requests: Resources | None = None
    limits: Resources | None = None
    replicas: int | None = None
    restart_policy: RestartPolicy | None = None


@dataclass
class PyTorch(SupervisionFields, _KfPyTorch):
    """Run a task on a fixed number of nodes: the master and `num_workers` workers.

    Args:
        master: Image, resources and restart policy of the pod that holds rank 0.
        worker: The same for the other pods, and their count.
        run_policy: The operator's policy for the job.
        num_workers: The same as `Worker(replicas=...)`. Zero, the default, is a plain pod with no operator.
        increase_shared_mem: Mount a memory-backed /dev/shm unless the task has one.
        nproc_per_node: Ranks in each pod, or "auto" for one per GPU (one rank without GPUs).
        max_restarts: How many times all ranks restart in the same pods after a failure. Preemptions do not count.
        join_timeout: How long pods wait for each other to start.
        heartbeat_timeout: How long a pod may miss heartbeats before it counts as lost.
        shutdown_grace: How long ranks get to save after SIGTERM. By default 20, or what the pod template allows.
        stall_timeout: Fail a job that has stalled for this long. By default it is only reported.
        log_ranks: The ranks whose output reaches the console. By default, all.

    Durations are seconds or a `timedelta`.

    Example:
        @task(task_config=PyTorch(num_workers=1, nproc_per_node=8), limits=Resources(gpu="8"))
        def train() -> float:
            torch.distributed.init_process_group()  # 2 nodes of 8 ranks
            ...
    """

    master: Master = field(default_factory=Master)
    worker: Worker = field(default_factory=Worker)
    run_policy: RunPolicy | None = None
    num_workers: int | str | None = None
    increase_shared_mem: bool = True
    nproc_per_node: int | str = ONE_BY_DEFAULT
    max_restarts: int | str = 0

    def __post_init__(self) -> None:
        self.master = _validate_role("master", self.master, Master)
        self.worker = _validate_role("worker", self.worker, Worker)
        self.worker.replicas = validation.parse_optional_int("worker.replicas", self.worker.replicas)
        self.num_workers = validation.parse_optional_int("num_workers", self.num_workers)
        counts = {self.num_workers, self.worker.replicas} - {None}
        if len(counts) > 1:
            raise ValueError(
                f"`num_workers={self.num_workers}` and `worker.replicas={self.worker.replicas}` disagree. "
                "They mean the same: set one of them."
            )
        if not counts and self.worker != Worker():
            raise ValueError(
                "`worker` has settings but no count of replicas. Set `Worker(replicas=...)` or `num_workers`."
            )
        _validate_shared_fields(self)
        images = [role.image for role in (self.master, self.worker) if isinstance(role.image, ImageSpec)]
        if any(counts) and any(image.runtime_packages for image in images):
            raise ValueError(
                "A job's pods share their variables, so a role's image cannot have `runtime_packages`. "
                "Move them to its `packages`, or to the task's `container_image`."
            )

    def _to_settings(self) -> Settings:
        nodes = 1 + int(self.num_workers or self.worker.replicas or 0)
        pods_are_restarted = self.worker.restart_policy is not RestartPolicy.NEVER
        return build_settings(self, min_nodes=nodes, max_nodes=nodes, pods_are_restarted=pods_are_restarted)


@dataclass
class Elastic(SupervisionFields, _KfElastic):
    """Run a task on a number of equal nodes that may change while it runs.

    Args:
        nnodes: A count, or a range "min:max". One node is a plain pod with no operator.
        nproc_per_node: Ranks in each pod, or "auto" for one per GPU (one rank without GPUs).
        start_method: Accepted, without effect: ranks always fork from a clean process.
        monitor_interval: Accepted, without effect: a failure is noticed at once.
        max_restarts: How many times all ranks restart after a failure. Pods that join or leave do not count.
        rdzv_configs: Timeouts, by torch's names. `last_call_timeout` is how long the first round waits for more
            than the minimum of nodes.
        increase_shared_mem: Mount a memory-backed /dev/shm unless the task has one.
        run_policy: The operator's policy for the job.
        join_timeout: How long pods wait for the minimum of nodes to start.
        heartbeat_timeout: How long a pod may miss heartbeats before it counts as lost.
        shutdown_grace: How long ranks get to save after SIGTERM, or when the number of nodes changes.
        stall_timeout: Fail a job that has stalled for this long. By default it is only reported.
        log_ranks: The ranks whose output reaches the console. By default, all.

    Durations are seconds or a `timedelta`.

    Example:
        @task(task_config=Elastic(nnodes="2:8", nproc_per_node="auto", max_restarts=3))
        def train() -> float:
            torch.distributed.init_process_group()  # with the nodes that are there
            ...
    """

    nnodes: int | str = 1
    nproc_per_node: int | str = ONE_BY_DEFAULT
    start_method: str = "spawn"
    monitor_interval: float = 5
    max_restarts: int | str = 0
    rdzv_configs: Mapping[str, Any] = field(default_factory=dict)
    increase_shared_mem: bool = True
    run_policy: RunPolicy | None = None

    def __post_init__(self) -> None:
        _validate_shared_fields(self)

    def _to_settings(self) -> Settings:
        return build_elastic_settings(self)


Config = PyTorch | Elastic


def get_settings(config: Config) -> Settings:
    return config._to_settings()


def _validate_shared_fields(config: Config) -> None:
    normalize_fields(config)
    config.run_policy = _validate_run_policy(config.run_policy)
    get_settings(config)  # Validates the remaining fields.


def _validate_role[Role: (Master, Worker)](name: str, value: Any, role_class: type[Role]) -> Role:
    """Return a validated copy, so that one `Worker` can be used in several configs."""
    if value is None:
        return role_class()
    if not isinstance(value, getattr(kf, role_class.__name__)):
        raise validation.make_value_error(name, value, f"a `{role_class.__name__}`")
    role = role_class(**vars(value))
    role.restart_policy = validation.parse_enum(f"{name}.restart_policy", role.restart_policy, RestartPolicy)
    if isinstance(role.image, str):
        role.image = role.image.strip() or None
    elif not isinstance(role.image, ImageSpec | None):
        raise validation.make_value_error(f"{name}.image", role.image, "an image name or an `ImageSpec`")
    for side, resources in (("requests", role.requests), ("limits", role.limits)):
        if resources is not None and (
            not isinstance(resources, Resources)
            or any(isinstance(amount, tuple | list) for amount in vars(resources).values())
        ):
            raise validation.make_value_error(
                f"{name}.{side}", resources, "a `Resources` with one value for each resource"
            )
    return role


def _validate_run_policy(value: Any) -> RunPolicy | None:
    if value is None:
        return None
    if not isinstance(value, kf.RunPolicy):
        raise validation.make_value_error("run_policy", value, "a `RunPolicy`")
    return RunPolicy(
        validation.parse_enum("run_policy.clean_pod_policy", value.clean_pod_policy, CleanPodPolicy),
        validation.parse_optional_int("run_policy.ttl_seconds_after_finished", value.ttl_seconds_after_finished),
        validation.parse_optional_int("run_policy.active_deadline_seconds", value.active_deadline_seconds, minimum=1),
        validation.parse_optional_int("run_policy.backoff_limit", value.backoff_limit),
    )
