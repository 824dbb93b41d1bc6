"""How the child ranks of a local run load a task: by importing it, or from a pickled copy."""

import inspect
import pickle
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Protocol

import cloudpickle

from ..rank import importing
from ..rank.preload import PreloadPlan, guard_user_import
from ..supervisor import preload_plan


class TaskSource(Protocol):
    def load(self) -> Any:
        """Return the task, with any decorators that are around it."""


@dataclass(frozen=True)
class _PickleSource:
    """A task that a rank cannot import, pickled with the globals that it uses."""

    data: bytes

    def load(self) -> Any:
        return pickle.loads(self.data)


def find_task_source(
    task: Any, task_class: type, get_function: Callable[[Any], Callable[..., Any]], env_names: Collection[str]
) -> tuple[TaskSource, PreloadPlan]:
    """Return how ranks load `task`, and what the fork server may import for them. `env_names` are the task's."""
    function = get_function(task)
    attributes = vars(module) if (module := sys.modules.get(function.__module__)) else {}
    candidates = {function.__name__: unwrap_task(attributes.get(function.__name__), task_class)}
    candidates |= {name: value for name, value in attributes.items() if issubclass(type(value), task_class)}
    names = (
        name
        for name, value in candidates.items()
        if issubclass(type(value), task_class) and get_function(value) is function
    )
    if (name := next(names, None)) and (reference := importing.make_reference(function.__module__, name)):
        script_path = reference.script.path if reference.script else None
        plan = preload_plan.plan_for_task(reference.module, function.__name__, reference.root, script_path)
        return reference, replace(plan, per_rank_variables=plan.per_rank_variables - set(env_names))
    try:
        return _PickleSource(cloudpickle.dumps(task)), preload_plan.plan_for_copied_task(function)
    except Exception as error:
        raise TypeError(
            f"Cannot pickle the task function for its ranks: {error}. Define the task at the top level of a module, "
            "where ranks can import it by name and it may use any globals."
        ) from error


def plan_for_pod(module: str, name: str) -> PreloadPlan:
    """A pod's first process has not imported the task's module, so the module has set no variable in it."""
    return replace(preload_plan.plan_for_task(module, name), per_rank_variables=frozenset())


def load_task(source: TaskSource, task_class: type) -> Any:
    """Load the task in a child rank."""
    with guard_user_import(source.module if isinstance(source, importing.ModuleAttribute) else "the task's module"):
        return unwrap_task(source.load(), task_class)


def unwrap_task(value: Any, task_class: type) -> Any:
    """Remove any decorators around a task."""
    return inspect.unwrap(value, stop=lambda wrapper: issubclass(type(wrapper), task_class))
