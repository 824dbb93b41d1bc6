"""Reads and rewrites the overrides of workflow nodes, which flytekit does not pass to a task."""

from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from flytekit import FlyteContextManager, Resources, Workflow
from flytekit.core import workflow
from flytekit.core.condition import BranchNode
from flytekit.core.context_manager import ExecutionState, FlyteEntities
from flytekit.core.node import Node
from flytekit.core.resources import ResourceSpec, convert_resources_to_resource_model
from flytekit.models.task import Resources as ResourcesModel

from . import resources
from .pods import PodOptions, ResolvedPods

_RESOURCE_NAMES = ResourcesModel.ResourceName
_FIELDS = {
    _RESOURCE_NAMES.CPU: "cpu",
    _RESOURCE_NAMES.MEMORY: "mem",
    _RESOURCE_NAMES.GPU: "gpu",
    _RESOURCE_NAMES.EPHEMERAL_STORAGE: "ephemeral_storage",
}

type CallSite = tuple[tuple[str, int, int], ...]


def get_overrides(node: Node) -> PodOptions:
    sides = (node._resources.requests, node._resources.limits) if node._resources else ((), ())
    resource_spec = ResourceSpec(*(Resources(**{_FIELDS[entry.name]: entry.value for entry in side}) for side in sides))
    return PodOptions(resource_spec, node._container_image, node._pod_template)


def set_overrides(node: Node, overrides: PodOptions) -> None:
    resource_spec = overrides.resources
    model = convert_resources_to_resource_model(resource_spec.requests, resource_spec.limits)
    node._resources = None if resource_spec == resources.make_empty_spec() else model
    node._container_image, node._pod_template = overrides.image, overrides.template


class _WatchedNode(Node):
    requested: PodOptions
    resolve: Callable[[PodOptions], PodOptions]

    def with_overrides(self, *args: Any, **kwargs: Any) -> Node:
        set_overrides(self, self.requested)
        super().with_overrides(*args, **kwargs)
        self.requested = get_overrides(self)
        set_overrides(self, self.resolve(self.requested))
        return self


def watch_overrides(node: Node, resolve: Callable[[PodOptions], PodOptions]) -> None:
    """After each `with_overrides`, call `resolve` with all of the user's overrides, and store its result."""
    node.__class__, node.requested, node.resolve = _WatchedNode, PodOptions(), resolve


def resolve_overrides_once(node: Node, resolve: Callable[[PodOptions], ResolvedPods]) -> ResolvedPods:
    """Resolve the final overrides of a node that could not be watched."""
    if not hasattr(node, "resolved_pods"):
        node.resolved_pods = resolve(get_overrides(node))
        set_overrides(node, node.resolved_pods.node)
    return node.resolved_pods


def find_map_nodes(name: str) -> list[Node]:
    """Return all nodes that share the template of the map task `name`. flytekit creates them without the task."""
    state = FlyteContextManager.current_context().execution_state
    in_dynamic = state is not None and state.mode is ExecutionState.Mode.DYNAMIC_TASK_EXECUTION
    matches = []
    for entity in FlyteEntities.entities:
        if isinstance(entity, workflow.PythonFunctionWorkflow) and not entity.compiled:
            if in_dynamic:
                continue  # It is not being registered.
            try:
                entity.compile()
            except Exception:
                entity.compiled = False  # The error recurs if that workflow is registered.
                continue
        if isinstance(entity, workflow.PythonFunctionWorkflow | Workflow):
            matches += [
                node for node in _flatten_branches(entity.nodes) if getattr(node.flyte_entity, "name", "") == name
            ]
    return matches


def _flatten_branches(nodes: Iterable[Node | None]) -> Iterator[Node]:
    for node in filter(None, nodes):
        if isinstance(node.flyte_entity, BranchNode):
            block = node.flyte_entity._ifelse_block
            cases = [block.case, *(block.other or [])]
            yield from _flatten_branches([*(case.then_node for case in cases), block.else_node])
        else:
            yield node


def get_call_site(frame: FrameType | None) -> CallSite:
    """Return the user's frames from a workflow's body to `frame`. They are equal in compilation and a local run."""
    site: list[tuple[str, int, int]] = []
    while frame and frame.f_globals is not vars(workflow):
        if not frame.f_globals.get("__name__", "").startswith("flytekit."):
            # The bytecode offset distinguishes calls on one line. In outer frames it changes as Python specializes the
            # code.
            site.append((frame.f_code.co_filename, frame.f_lineno, 0 if site else frame.f_lasti))
        frame = frame.f_back
    return tuple(site) if frame else ()
