"""What the plugin adds to a task's Kubernetes pod spec: shared memory, and a grace period."""

import math
from dataclasses import replace
from typing import Any

from kubernetes.client import V1Container, V1EmptyDirVolumeSource, V1PodSpec, V1Volume, V1VolumeMount

from .config_fields import SupervisionFields, is_default
from .settings import SECONDS_AFTER_GRACE, Settings
from .validation import parse_seconds

_KUBERNETES_GRACE_SECONDS = 30
_SHARED_MEMORY_VOLUME = "flyte-pytorch-shm"
# The cluster's pod template may also mount "/dev/shm", and Kubernetes rejects two mounts at one path. Flyte and
# Kubernetes compare paths as strings, so the trailing slash avoids that. containerd and CRI-O normalize the path, and
# the later mount hides the earlier one.
_SHARED_MEMORY_PATH = "/dev/shm/"


def get_primary_container(template: Any) -> V1Container:
    """`template` is either SDK's `PodTemplate`. If it lacks that container, return an empty one."""
    name, containers = template.primary_container_name, template.pod_spec.containers
    return next((container for container in containers if container.name == name), None) or V1Container(name=name)


def extend_shutdown_grace(settings: Settings, config: SupervisionFields, pod: V1PodSpec | None) -> Settings:
    """By default, the ranks get as long as the pod's grace period allows."""
    if not is_default(config.shutdown_grace):
        return settings
    return replace(settings, shutdown_grace=max(settings.shutdown_grace, _get_grace_seconds(pod) - SECONDS_AFTER_GRACE))


def apply_defaults(template: Any, config: SupervisionFields, needs_mount: bool) -> V1Container:
    """Change `template` in place, and return its primary container."""
    pod, primary = template.pod_spec, get_primary_container(template)
    if primary not in pod.containers:
        pod.containers.append(primary)
    # Flyte sets this on a plain task's container, but not on a container from a pod template.
    primary.termination_message_policy = primary.termination_message_policy or "FallbackToLogsOnError"
    mounts = primary.volume_mounts or []
    if needs_mount and not any(mount.mount_path.rstrip("/") == _SHARED_MEMORY_PATH.rstrip("/") for mount in mounts):
        primary.volume_mounts = [*mounts, V1VolumeMount(name=_SHARED_MEMORY_VOLUME, mount_path=_SHARED_MEMORY_PATH)]
        pod.volumes = [
            *(pod.volumes or []),
            V1Volume(name=_SHARED_MEMORY_VOLUME, empty_dir=V1EmptyDirVolumeSource(medium="Memory")),
        ]

    shutdown_grace = parse_seconds("shutdown_grace", config.shutdown_grace, allow_zero=True)
    required_grace = math.ceil(shutdown_grace) + SECONDS_AFTER_GRACE
    # An explicit `shutdown_grace` always sets the field, because the cluster's pod template may have a shorter one.
    if _get_grace_seconds(pod) < required_grace or not is_default(config.shutdown_grace):
        pod.termination_grace_period_seconds = max(required_grace, _get_grace_seconds(pod))
    return primary


def _get_grace_seconds(pod: V1PodSpec | None) -> int:
    grace_seconds = pod.termination_grace_period_seconds if pod else None
    return _KUBERNETES_GRACE_SECONDS if grace_seconds is None else grace_seconds
