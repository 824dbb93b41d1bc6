"""How a rank loads a flytekit task."""

from dataclasses import dataclass

from flytekit import PythonFunctionTask
from flytekit.core.python_auto_container import default_task_resolver
from flytekit.tools.module_loader import load_object_from_module

from ..launcher import task_source
from ..rank.preload import PreloadPlan
from ..supervisor import preload_plan


@dataclass(frozen=True)
class ResolverSource:
    """A task that a pod's first process knows only by its resolver and that resolver's arguments."""

    resolver: str
    arguments: tuple[str, ...]

    def load(self) -> PythonFunctionTask:
        task = load_object_from_module(self.resolver).load_task(list(self.arguments))
        return task_source.unwrap_task(task, PythonFunctionTask)


def find_task_source(task: PythonFunctionTask | ResolverSource) -> tuple[task_source.TaskSource, PreloadPlan]:
    """Return how child ranks load `task`, and what the fork server may import for them."""
    if not isinstance(task, ResolverSource):
        return task_source.find_task_source(task, type(task), lambda value: value.task_function, task.environment)
    if task.resolver != default_task_resolver.location:
        return task, preload_plan.plan_for_copied_task(None)
    return task, task_source.plan_for_pod(task.arguments[1], task.arguments[3])
