"""The config types for Flyte 2: `PyTorch` and `Elastic`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .. import config_fields, validation
from ..config_fields import ONE_BY_DEFAULT, SupervisionFields
from ..settings import Settings

_EQUAL_PODS = "A JobSet's pods are equal: use `num_workers`, and the environment's `image` and `resources`."
_NCCL_VARIABLE = "Set torch's variable {} in the environment's `env_vars`."


def _make_unsupported_field(remedy: str) -> Any:
    """Declare a field of Flyte 1's config, or of Flyte 2's own `Elastic`, that cannot apply here."""
    return field(default=None, repr=False, metadata={"remedy": remedy})


@dataclass(kw_only=True)
class _Config(SupervisionFields):
    nproc_per_node: int | str = ONE_BY_DEFAULT
    max_restarts: int | str = 0
    increase_shared_mem: bool = True
    use_job_set: bool = False
    run_policy: None = _make_unsupported_field("A JobSet has none. For a deadline, use the task's `timeout`.")

    def __post_init__(self) -> None:
        for declared in fields(self):
            if "remedy" in declared.metadata and getattr(self, declared.name) is not None:
                raise ValueError(f"`{declared.name}` cannot apply on Flyte 2. {declared.metadata['remedy']}")
        config_fields.normalize_fields(self)
        self.use_job_set = validation.parse_bool("use_job_set", self.use_job_set)
        self._build_settings()  # Validates the remaining fields.

    def _build_settings(self) -> Settings:
        raise NotImplementedError


@dataclass(kw_only=True)
class PyTorch(_Config):
    """Run a task on a fixed number of nodes: the first one and `num_workers` more.

    Args:
        num_workers: Zero, the default, is a plain pod. More are a JobSet.
        nproc_per_node: Ranks in each pod, or "auto" for one per GPU (one rank without GPUs).
        max_restarts: How many times all ranks restart after a failure. Preemptions do not count.
        increase_shared_mem: Mount a memory-backed /dev/shm unless the task has one.
        use_job_set: Make one node a JobSet too, which survives more evictions than a plain pod.
        join_timeout: How long pods wait for each other to start.
        heartbeat_timeout: How long a pod may miss heartbeats before it counts as lost.
        shutdown_grace: How long ranks get to save after SIGTERM. By default 20, or what the pod template allows.
        stall_timeout: Fail a job that has stalled for this long. By default it is only reported.
        log_ranks: The ranks whose output reaches the console. By default, all.

    Durations are seconds or a `timedelta`.

    Example:
        environment = flyte.TaskEnvironment("train", plugin_config=PyTorch(num_workers=1, nproc_per_node=8))
    """

    num_workers: int | str | None = 0
    master: None = _make_unsupported_field(_EQUAL_PODS)
    worker: None = _make_unsupported_field(_EQUAL_PODS)

    def _build_settings(self) -> Settings:
        node_count = 1 + (validation.parse_optional_int("num_workers", self.num_workers) or 0)
        return config_fields.build_settings(self, min_nodes=node_count, max_nodes=node_count)


@dataclass(kw_only=True)
class Elastic(_Config):
    """The same as `PyTorch`, with the names of torch's launcher.

    Args:
        nnodes: The number of nodes. One is a plain pod, and more are a JobSet. A range is rejected.
        nproc_per_node: Ranks in each pod, or "auto" for one per GPU (one rank without GPUs).
        max_restarts: How many times all ranks restart after a failure. Preemptions do not count.
        start_method: Accepted, without effect: ranks always fork from a clean process.
        monitor_interval: Accepted, without effect: a failure is noticed at once.
        rdzv_configs: Timeouts, by torch's names.
        increase_shared_mem: Mount a memory-backed /dev/shm unless the task has one.
        use_job_set: Make one node a JobSet too, which survives more evictions than a plain pod.
        join_timeout: How long pods wait for each other to start.
        heartbeat_timeout: How long a pod may miss heartbeats before it counts as lost.
        shutdown_grace: How long ranks get to save after SIGTERM. By default 20, or what the pod template allows.
        stall_timeout: Fail a job that has stalled for this long. By default it is only reported.
        log_ranks: The ranks whose output reaches the console. By default, all.

    Example:
        environment = flyte.TaskEnvironment("train", plugin_config=Elastic(nnodes=2, nproc_per_node=8))
    """

    nnodes: int | str = 1
    start_method: str = "spawn"
    monitor_interval: float = 5
    rdzv_configs: Mapping[str, Any] = field(default_factory=dict)
    rdzv_backend: None = _make_unsupported_field("Remove it: the pods have a rendezvous of their own.")
    nccl_heartbeat_timeout_sec: None = _make_unsupported_field(
        _NCCL_VARIABLE.format("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC")
    )
    nccl_async_error_handling: None = _make_unsupported_field(_NCCL_VARIABLE.format("TORCH_NCCL_ASYNC_ERROR_HANDLING"))
    nccl_enable_monitoring: None = _make_unsupported_field(_NCCL_VARIABLE.format("TORCH_NCCL_ENABLE_MONITORING"))
    nccl_collective_timeout_sec: None = _make_unsupported_field("Pass `timeout` to `init_process_group`.")

    def _build_settings(self) -> Settings:
        if (settings := config_fields.build_elastic_settings(self)).has_node_range:
            raise ValueError(
                f"`nnodes={self.nnodes!r}` is a range, but a JobSet has a fixed size. Pass one number, such as "
                f"nnodes={settings.max_nodes}. Pods that are preempted are replaced, and the training resumes."
            )
        return settings


Config = PyTorch | Elastic


def get_settings(config: Config) -> Settings:
    """`pods_are_restarted` tells a JobSet from a plain pod."""
    settings = config._build_settings()
    is_job_set = config.use_job_set or settings.max_nodes > 1
    return replace(settings, elastic=is_job_set, pods_are_restarted=is_job_set, last_call_timeout=0)
