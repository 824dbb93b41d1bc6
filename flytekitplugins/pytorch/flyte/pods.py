"""Resolves a task's pod specs from its config, its decorator and one workflow node's overrides, without side effects.

A role takes precedence over an override, and an override over the decorator. Each changes only the fields that it sets.
"""

import copy
from dataclasses import dataclass, field, replace

from flytekit import ImageSpec, PodTemplate
from flytekit.core.resources import ResourceSpec
from kubernetes.client import V1Container, V1EnvVar, V1EnvVarSource, V1ObjectFieldSelector

from .. import pod_spec
from ..config_fields import is_default
from ..env_vars import POD_UID
from ..settings import Settings
from . import resources
from .config import Config, Elastic, Master, Worker, get_settings


@dataclass(frozen=True)
class PodOptions:
    """The pod options of a decorator, or of a node's overrides."""

    resources: ResourceSpec = field(default_factory=resources.make_empty_spec)
    image: str | ImageSpec | None = None
    template: PodTemplate | None = None
    shared_memory: bool = False  # Whether Flyte itself mounts /dev/shm.


@dataclass(frozen=True)
class Variant:
    """The effects of overrides that a node cannot store. Nodes that differ in them need separate task templates."""

    settings: Settings
    gpus: tuple[int, int]  # The GPU count of the leader pod, and of each follower.
    role_resources: tuple[ResourceSpec | None, ResourceSpec | None]


@dataclass(frozen=True)
class ResolvedPods:
    task: PodOptions  # Never depends on the overrides.
    node: PodOptions
    variant: Variant


def get_roles(config: Config) -> tuple[Master, Worker]:
    return (Master(), Worker()) if isinstance(config, Elastic) else (config.master, config.worker)


def resolve_pod_specs(config: Config, task: PodOptions, node: PodOptions) -> ResolvedPods:
    """Return what to register for the task and for the node, so that the backend creates the requested pods."""
    settings = get_settings(config)
    is_plain = settings.max_nodes == 1
    master, worker = get_roles(config)
    template = node.template or task.template  # The backend replaces one with the other.
    # flytekit uses the resources of the template's container only where the task declares none.
    declares_resources = task.resources != resources.make_empty_spec()
    container = V1Container(name="") if declares_resources else get_primary_container(template)
    shared_resources = resources.merge_resources(
        task.resources if declares_resources else resources.read_container_resources(container), node.resources
    )
    leader_resources, follower_resources = (
        resources.apply_role(role, shared_resources) if resources.has_resources(role) else None
        for role in (master, worker)
    )

    settings = pod_spec.extend_shutdown_grace(settings, config, template.pod_spec if template else None)
    gpus = [
        max(resources.count_gpus(role_resources or shared_resources), resources.count_amd_gpus(container))
        for role_resources in (leader_resources, follower_resources)
    ]
    variant = Variant(
        settings,
        (gpus[0], gpus[0 if is_plain else 1]),
        (None, None) if is_plain else (leader_resources, follower_resources),
    )

    # A PyTorchJob's spec applies the roles last. A plain pod has no spec, so its `master` is merged into the task and
    # the node.
    role = master if is_plain else Master()
    template_role = replace(role, requests=None, limits=None) if declares_resources else role
    needs_mount = config.increase_shared_mem and not task.shared_memory
    needs_template = (
        task.template
        or needs_mount
        or resources.has_resources(template_role)
        or not is_default(config.shutdown_grace)
        or not is_plain
    )
    return ResolvedPods(
        PodOptions(
            resources.apply_role(role, task.resources) if declares_resources else task.resources,
            role.image or task.image,
            _apply_pod_defaults(task.template or PodTemplate(), config, template_role, needs_mount)
            if needs_template
            else None,
        ),
        PodOptions(
            leader_resources
            if is_plain and leader_resources and node.resources != resources.make_empty_spec()
            else node.resources,
            None if role.image else node.image,
            node.template and _apply_pod_defaults(node.template, config, template_role, needs_mount),
        ),
        variant,
    )


def get_primary_container(template: PodTemplate | None) -> V1Container:
    return pod_spec.get_primary_container(template or PodTemplate())


def _apply_pod_defaults(user_template: PodTemplate, config: Config, role: Master, needs_mount: bool) -> PodTemplate:
    """Return a copy of `user_template` with the settings of `config` and `role` applied."""
    template = copy.deepcopy(user_template)
    primary = pod_spec.apply_defaults(template, config, needs_mount)
    if get_settings(config).max_nodes > 1:
        uid = V1EnvVarSource(field_ref=V1ObjectFieldSelector(field_path="metadata.uid"))
        primary.env = [*(primary.env or []), V1EnvVar(name=POD_UID, value_from=uid)]
    if role.image:
        primary.image = None  # It would take precedence over the task's image.
    if resources.has_resources(role):
        primary.resources = resources.apply_role_to_container(role, primary)
    return template
