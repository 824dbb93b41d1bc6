"""The Flyte 2 task class: what is registered for a config, and how a local call starts the ranks."""

import copy
import inspect
import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

import flyte
from flyte.extend import AsyncFunctionTaskTemplate, TaskPluginRegistry
from flyte.models import SerializationContext
from flyteidl2.plugins.clustered_pb2 import ClusteredTaskSpec
from google.protobuf.json_format import MessageToDict
from kubernetes.client import V1PodSpec

from .. import pod_spec
from ..api import direct_call
from ..config_fields import list_gpu_warnings
from ..env_vars import IN_RANK, INTERPRETER_DEFAULTS, REQUESTED_GPUS
from ..settings import Settings
from ..validation import INT32_MAX
from .config import Config, Elastic, PyTorch, get_settings

POD_COMMAND = "flyte-pytorch-execute"
# A JobSet that runs out of restarts cannot report why, so the leader counts the real ones. These are for pods that are
# deleted without an eviction, and they end a JobSet in whose image the plugin cannot start.
SPARE_RESTARTS = 100
_SALT_SEPARATOR = " for the world "


@dataclass
class _ExtendedTemplate(flyte.PodTemplate):
    """A copy of `source` with the plugin's defaults. An override derives its own from `source` again."""

    source: flyte.PodTemplate | None = None


@dataclass(kw_only=True)
class PyTorchTask(AsyncFunctionTaskTemplate):
    """A task whose function runs once in every rank. `override` constructs it again, from the fields as set here."""

    plugin_config: Config

    def __post_init__(self) -> None:
        super().__post_init__()
        config = self.plugin_config
        if not isinstance(config, Config):  # `override` is about to rebuild it as another plugin's task.
            return
        if self.reusable is not None:
            raise ValueError("`reusable` cannot apply to a PyTorch task, whose pods end with it. Remove it.")
        self._settings = get_settings(config)
        self.task_type, self.task_type_version = ("clustered-task", 1) if self._is_job_set else ("python", 0)
        self.debuggable = False  # The SDK's debugger would run the function without ranks.
        self._extend_pod_template()
        device = self.resources.get_device() if self.resources else None
        gpu_count = device.quantity if device and device.device_class.endswith("GPU") else 0
        self.env_vars = {
            **INTERPRETER_DEFAULTS,
            **(self.env_vars or {}),
            **self._settings.to_env(),
            REQUESTED_GPUS: self._format_gpu_request(gpu_count),
        }
        # The world's shape can change a result, and the SDK derives the cache's version from the function alone.
        cache: Any = self.cache
        salt = cache.salt.partition(_SALT_SEPARATOR)[0] + _SALT_SEPARATOR + self._settings.world_shape
        self.cache = replace(cache, salt=salt)
        direct_call.register_task_function(self.func)
        if IN_RANK not in os.environ:  # Every rank defines the task again.
            for message in list_gpu_warnings(config, gpu_count):
                warnings.warn(f"{self.name}: {message}", stacklevel=4)

    @property
    def _is_job_set(self) -> bool:
        return self._settings.pods_are_restarted

    def _extend_pod_template(self) -> None:
        config, template = self.plugin_config, self.pod_template
        needs_mount = config.increase_shared_mem and not (self.resources and self.resources.shm)
        if isinstance(template, str):  # It is in the cluster, and must have the grace period itself.
            if needs_mount:
                self.resources = replace(self.resources or flyte.Resources(), shm="auto")
            return
        source = template.source if isinstance(template, _ExtendedTemplate) else template
        extended = _ExtendedTemplate(**vars(copy.deepcopy(source) or flyte.PodTemplate()), source=source)
        extended.pod_spec = extended.pod_spec or V1PodSpec(containers=[])
        self._settings = pod_spec.extend_shutdown_grace(self._settings, config, extended.pod_spec)
        pod_spec.apply_defaults(extended, config, needs_mount)
        self.pod_template = extended

    def _format_gpu_request(self, gpu_count: int) -> str:
        """Return "" if a pod template may request GPUs, so that the pod does not check their count."""
        has_own_template = getattr(self.pod_template, "source", True)
        return "" if has_own_template and not gpu_count else f"{gpu_count},{gpu_count}"

    def custom_config(self, sctx: SerializationContext) -> dict[str, Any]:
        if not self._is_job_set:
            return {}
        settings: Settings = self._settings
        # The spec cannot express "auto". Pods read the count from their settings.
        nproc_per_node = 1 if settings.nproc_per_node == "auto" else settings.nproc_per_node
        spec = ClusteredTaskSpec(replicas=settings.max_nodes, nproc_per_node=nproc_per_node)
        spec.failure_policy.max_restarts = min(settings.max_restarts + SPARE_RESTARTS, INT32_MAX)
        spec.failure_policy.restart_on_host_maintenance = spec.failure_policy.resume_after_preemption = True
        return MessageToDict(spec)

    def container_args(self, serialize_context: SerializationContext) -> list[str]:
        _, *arguments = super().container_args(serialize_context)
        retry_count = str(getattr(self.retries, "count", 0))
        return [POD_COMMAND, "--task", self.name, "--retries", retry_count, *["--report"] * self.report, *arguments]

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        from .local import run_in_thread

        return await run_in_thread(self, self._settings, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The SDK calls this outside a run."""
        from .local import run_in_thread, run_locally

        return (run_in_thread if inspect.iscoroutinefunction(self.func) else run_locally)(
            self, self._settings, args, kwargs
        )


TaskPluginRegistry.register(PyTorch, PyTorchTask)
TaskPluginRegistry.register(Elastic, PyTorchTask)
