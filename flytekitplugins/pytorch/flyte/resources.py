"""Merges resource specs, and reads them from a pod template's container."""

from typing import Any

from flytekit import Resources
from flytekit.core.resources import ResourceSpec
from kubernetes.client import V1Container, V1ResourceRequirements
from kubernetes.utils import parse_quantity

from ..validation import make_value_error
from .config import Master, Worker

# The names that flytekit writes. The backend replaces "gpu" with the platform's resource name.
_KUBERNETES_NAMES = {"cpu": "cpu", "mem": "memory", "gpu": "gpu", "ephemeral_storage": "ephemeral-storage"}
_SIDES = ("requests", "limits")


def make_empty_spec() -> ResourceSpec:
    return ResourceSpec(Resources(), Resources())


def has_resources(role: Master | Worker) -> bool:
    return role.requests is not None or role.limits is not None


def _get_container_side(container: V1Container, side: str) -> dict[str, Any]:
    return getattr(container.resources, side, None) or {}


def read_container_resources(container: V1Container) -> ResourceSpec:
    sides = [
        {"gpu": _get_container_side(container, side).get("nvidia.com/gpu"), **_get_container_side(container, side)}
        for side in _SIDES
    ]
    return ResourceSpec(
        *(Resources(**{field_name: side.get(name) for field_name, name in _KUBERNETES_NAMES.items()}) for side in sides)
    )


def _get_set_fields(resources: Resources) -> dict[str, Any]:
    return {name: value for name in _KUBERNETES_NAMES if (value := getattr(resources, name)) is not None}


def merge_resources(base: ResourceSpec, override: ResourceSpec) -> ResourceSpec:
    return ResourceSpec(
        *(
            Resources(**_get_set_fields(getattr(base, side)) | _get_set_fields(getattr(override, side)))
            for side in _SIDES
        )
    )


def apply_role(role: Master | Worker, task: ResourceSpec) -> ResourceSpec:
    """Merge a role's resources over the task's.

    A task value that conflicts with the role's is replaced, because the backend would clamp the role's value to it.
    """
    requests, limits = {}, {}
    for name in _KUBERNETES_NAMES:
        role_request, role_limit = getattr(role.requests, name, None), getattr(role.limits, name, None)
        request = getattr(task.requests, name) if role_request is None else role_request
        limit = getattr(task.limits, name) if role_limit is None else role_limit
        role_sets_one_side = (role_request is None) != (role_limit is None)
        # Kubernetes requires a GPU request to equal its limit.
        if (
            role_sets_one_side
            and None not in (request, limit)
            and (name == "gpu" or _parse_amount(request) > _parse_amount(limit))
        ):
            request = limit = role_limit if role_request is None else role_request
        requests[name], limits[name] = (None if value is None else str(value).strip() for value in (request, limit))
    return ResourceSpec(Resources(**requests), Resources(**limits))


def apply_role_to_container(role: Master | Worker, container: V1Container) -> V1ResourceRequirements:
    """Return the container's resources with the role's merged over them. Other devices and claims are kept."""
    container_resources, sides = read_container_resources(container), {}
    for side in _SIDES:
        old, new = (
            _get_set_fields(getattr(resources, side))
            for resources in (container_resources, apply_role(role, container_resources))
        )
        changed = {_KUBERNETES_NAMES[name]: value for name, value in new.items() if value != old.get(name)}
        sides[side] = _get_container_side(container, side) | changed
    return V1ResourceRequirements(claims=getattr(container.resources, "claims", None), **sides)


def count_gpus(resources: ResourceSpec) -> int:
    return int(_parse_amount(resources.limits.gpu or 0) or _parse_amount(resources.requests.gpu or 0))


def count_amd_gpus(container: V1Container) -> int:
    return int(
        _parse_amount(
            (_get_container_side(container, "requests") | _get_container_side(container, "limits")).get(
                "amd.com/gpu", 0
            )
        )
    )


def _parse_amount(quantity: Any) -> float:
    try:
        return float(parse_quantity(str(quantity).strip()))
    except ValueError:
        raise make_value_error("Resources", quantity, 'a Kubernetes quantity such as "2", "500m" or "16Gi"') from None
