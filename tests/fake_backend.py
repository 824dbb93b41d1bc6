"""A model of the pod specs that Flyte 1.16's backend creates from a task template and a node's overrides.

`data/pods/` has pod specs from the real backend and operator, and the tests compare this model with them.
"""

import copy
import posixpath
from dataclasses import dataclass, field

from flyteidl.core import tasks_pb2, workflow_pb2
from google.protobuf.json_format import MessageToDict
from kubernetes.utils import parse_quantity

GPU = "nvidia.com/gpu"
RESOURCE_NAMES = {"CPU": "cpu", "MEMORY": "memory", "GPU": GPU, "EPHEMERAL_STORAGE": "ephemeral-storage"}
SIDES = ("requests", "limits")


class RejectedError(Exception):
    """Propeller or the API server rejects the pod."""


@dataclass
class Platform:
    defaults: dict = field(default_factory=lambda: {"cpu": "500m", "memory": "500Mi"})
    limits: dict = field(default_factory=dict)
    # Pod specs by template name. The default template has the name "".
    templates: dict = field(default_factory=dict)
    operator: bool = True


def get_primary_container(pod):
    return next(container for container in pod["containers"] if container["name"] == pod["primary"])


def get_env(container, pod_uid=""):
    """Return the container's environment variables. For a duplicate name, the last value wins."""
    fields = {"metadata.uid": pod_uid}
    return {
        entry["name"]: fields[entry["valueFrom"]["fieldRef"]["fieldPath"]] if "valueFrom" in entry else entry["value"]
        for entry in container.get("env", [])
    }


def get_shared_memory_volume(pod):
    """Return the volume that is visible at /dev/shm. Later mounts hide earlier ones."""
    mounts = [
        m
        for m in get_primary_container(pod).get("volumeMounts", [])
        if posixpath.normpath(m["mountPath"]) == "/dev/shm"
    ]
    return next(volume for volume in pod["volumes"] if volume["name"] == mounts[-1]["name"]) if mounts else None


def build_pod_specs(template, overrides=None, platform=None):
    """Return pod specs by role, each with the extra keys `primary` and `labels`. A plain pod has the role "master"."""
    overrides, platform = overrides or workflow_pb2.TaskNodeOverrides(), platform or Platform()
    if template.type != "pytorch" or not platform.operator:
        return {"master": _build_pod_spec(template, overrides, platform, {})}
    custom = MessageToDict(template.custom)
    roles = ["worker"] if "elasticConfig" in custom else ["master", "worker"]
    return {role: _build_pod_spec(template, overrides, platform, custom.get(f"{role}Replicas", {})) for role in roles}


def _build_pod_spec(template, overrides, platform, replica):
    pod = _build_base_pod_spec(template, overrides)
    container = get_primary_container(pod)
    override_resources = _to_quantities(MessageToDict(overrides.resources))
    # These replace the node's resources, and omitted ones get the platform's defaults.
    if replica.get("resources"):
        override_resources = _apply_platform_resources(_to_quantities(replica["resources"]), platform)
    own_resources = {side: dict(container.get("resources", {}).get(side, {})) for side in SIDES}
    for quantities in own_resources.values():
        if "gpu" in quantities:
            quantities[GPU] = quantities.pop("gpu")
    container["resources"] = _apply_platform_resources(
        {side: own_resources[side] | override_resources[side] for side in SIDES}, platform
    )

    if base := platform.templates.get(template.metadata.pod_template_name):
        by_name = {item["name"]: item for item in base.get("containers", [])}
        containers = [
            _merge_specs(
                _merge_specs(by_name.get("default", {}), by_name.get("primary", {}) if c is container else {}), c
            )
            for c in pod["containers"]
        ]
        pod = _merge_specs(base, pod) | {"containers": containers}
        container = get_primary_container(pod)

    requested = [r.shared_memory for r in (template.extended_resources, overrides.extended_resources)]
    if memory := next((item for item in reversed(requested) if item.mount_name), None):
        size = {"sizeLimit": memory.size_limit} if memory.size_limit else {}
        pod.setdefault("volumes", []).append({"name": memory.mount_name, "emptyDir": {"medium": "Memory", **size}})
        container.setdefault("volumeMounts", []).append({"name": memory.mount_name, "mountPath": memory.mount_path})
    container["image"] = replica.get("image") or overrides.container_image or container["image"]

    paths = [mount["mountPath"] for mount in container.get("volumeMounts", [])]
    for names in (paths, [volume["name"] for volume in pod.get("volumes", [])]):
        if len(set(names)) < len(names):
            raise RejectedError(f"Duplicate in {names}")
    return {"terminationGracePeriodSeconds": 30} | pod


def _build_base_pod_spec(template, overrides):
    labels = dict(template.k8s_pod.metadata.labels)
    if (override := overrides.pod_template).primary_container_name:
        labels |= override.metadata.labels
        return MessageToDict(override.pod_spec) | {"primary": override.primary_container_name, "labels": labels}
    if template.HasField("k8s_pod"):
        name = template.config["primary_container_name"]
        return MessageToDict(template.k8s_pod.pod_spec) | {"primary": name, "labels": labels}
    specified: tasks_pb2.Container = template.container
    container = {
        "name": "primary",
        "image": specified.image,
        "args": list(specified.args),
        "env": [{"name": pair.key, "value": pair.value} for pair in specified.env],
        "resources": _to_quantities(MessageToDict(specified.resources)),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {"containers": [container], "primary": "primary", "labels": labels}


def _to_quantities(resources):
    return {
        side: {RESOURCE_NAMES[entry["name"]]: entry["value"] for entry in resources.get(side, [])} for side in SIDES
    }


def _apply_platform_resources(resources, platform):
    """A missing request or limit defaults to the other one, and the platform's limit silently caps both."""
    requests, limits = resources["requests"], resources["limits"]
    for name in {"cpu", "memory"} | (set(RESOURCE_NAMES.values()) & {*requests, *limits}):
        specified = [v for v in (requests.get(name), limits.get(name)) if v and parse_quantity(v)]
        request, limit = (specified[0], specified[-1]) if specified else [platform.defaults.get(name, "0")] * 2
        limits[name] = min(limit, platform.limits.get(name, limit), key=parse_quantity)
        requests[name] = min(request, limits[name], key=parse_quantity)
    return resources


def _merge_specs(base, overlay):
    """Merge recursively. Values of `overlay` win, and lists are concatenated."""
    if isinstance(base, dict) and isinstance(overlay, dict):
        return copy.deepcopy(base) | {key: _merge_specs(base.get(key), value) for key, value in overlay.items()}
    return copy.deepcopy(base + overlay if isinstance(base, list) else overlay)
