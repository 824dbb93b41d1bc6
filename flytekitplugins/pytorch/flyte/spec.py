"""Builds the PyTorchJob spec, and warns of config fields that have no effect."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from flytekit import ImageSpec
from flytekit.configuration import SerializationSettings
from flytekit.core.python_auto_container import get_registerable_container_image, update_image_spec_copy_handling
from flytekit.core.resources import ResourceSpec
from flytekitplugins.kfpytorch import task as kf

from ..config_fields import list_gpu_warnings
from ..settings import Settings
from ..validation import INT32_MAX
from .config import (
    CleanPodPolicy,
    Config,
    Master,
    PyTorch,
    RestartPolicy,
    RunPolicy,
    Worker,
)
from .pods import Variant, get_roles

_INIT_CONTAINER_TIMEOUT_SECONDS = (
    200  # After this long without the master, a worker's init container fails and is restarted.
)


class _Builder(SimpleNamespace):
    """kfpytorch's spec builders without its task classes, which import torch and edit the user's pod template."""

    _convert_replica_spec = kf.PyTorchFunctionTask._convert_replica_spec
    build_static_spec = kf.PyTorchFunctionTask.get_custom
    build_elastic_spec = kf.PytorchElasticFunctionTask.get_custom


def build_job_spec(config: Config, variant: Variant, serialization: SerializationSettings) -> dict[str, Any]:
    settings = variant.settings
    if isinstance(config, PyTorch):
        master = _resolve_role(config.master, variant.role_resources[0], serialization)
        worker = _resolve_role(config.worker, variant.role_resources[1], serialization)
        resolved = kf.PyTorch(master, worker, _resolve_run_policy(config, settings), num_workers=settings.max_nodes - 1)
        return _Builder(task_config=resolved).build_static_spec(serialization)
    # The spec cannot express "auto". Pods read the count from their settings, not from the operator.
    nproc_per_node = 1 if settings.nproc_per_node == "auto" else settings.nproc_per_node
    spec = _Builder(
        task_config=replace(config, nproc_per_node=nproc_per_node, run_policy=_resolve_run_policy(config, settings)),
        rdzv_backend="c10d",
        min_nodes=settings.min_nodes,
        max_nodes=settings.max_nodes,
    ).build_elastic_spec(serialization)
    spec["workerReplicas"]["restartPolicy"] = "RESTART_POLICY_ON_FAILURE"
    return spec


def _resolve_run_policy(config: Config, settings: Settings) -> RunPolicy:
    user_policy = config.run_policy or RunPolicy()
    # Each pod may crash in every round, and once more during startup. Only a crash loop exceeds that.
    restarts = settings.max_nodes * (settings.max_restarts + 2) + settings.uncounted_crash_limit
    if not settings.elastic:
        restarts += (settings.max_nodes - 1) * int(settings.join_timeout // _INIT_CONTAINER_TIMEOUT_SECONDS)
    return replace(
        user_policy,
        clean_pod_policy=user_policy.clean_pod_policy or CleanPodPolicy.RUNNING,
        backoff_limit=min(restarts, INT32_MAX) if user_policy.backoff_limit is None else user_policy.backoff_limit,
    )


def _resolve_role[Role: (Master, Worker)](
    role: Role, resources: ResourceSpec | None, serialization: SerializationSettings
) -> Role:
    # Under `Never`, one preemption fails the job, and Flyte reads no record of it.
    role = replace(role, restart_policy=role.restart_policy or RestartPolicy.FAILURE)
    if isinstance(role.image, ImageSpec):
        update_image_spec_copy_handling(role.image, serialization)
    if role.image is not None:
        role = replace(role, image=get_registerable_container_image(role.image, serialization.image_config))
    return replace(role, requests=resources.requests, limits=resources.limits) if resources else role


def list_config_warnings(config: Config, variant: Variant) -> list[str]:
    is_plain_pod = variant.settings.max_nodes == 1
    master, worker = get_roles(config)
    warnings = list_gpu_warnings(config, max(variant.gpus))
    ignored_fields = {
        "`run_policy`": config.run_policy not in (None, RunPolicy()),
        "`master.restart_policy`": master.restart_policy not in (None, RestartPolicy.NEVER),
        "`worker`": replace(worker, replicas=None) != Worker(),
    }
    if is_plain_pod and any(ignored_fields.values()):
        names = " and ".join(name for name, is_set in ignored_fields.items() if is_set)
        warnings.append(f"One node is a plain pod, not a PyTorchJob, so {names} cannot apply. Remove it or add a node.")
    return warnings
