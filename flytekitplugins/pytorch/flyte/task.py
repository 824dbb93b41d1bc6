"""The flytekit task class."""

import copy
import functools
import os
import sys
import types
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from flytekit import FlyteContext, FlyteContextManager, ImageSpec, PodTemplate, PythonFunctionTask
from flytekit.configuration import Image, SerializationSettings
from flytekit.core.context_manager import FlyteEntities
from flytekit.core.python_auto_container import default_notebook_task_resolver
from flytekit.core.resources import ResourceSpec
from flytekit.extend import TaskPlugins, TaskResolverMixin
from flytekit.models.literals import LiteralMap
from flytekit.models.task import Container

from ..api import direct_call
from ..env_vars import IN_RANK, INTERPRETER_DEFAULTS, REQUESTED_GPUS
from ..settings import Settings
from ..validation import make_value_error
from . import nodes, pods, resources, spec
from .config import Config, Elastic, Master, PyTorch, get_settings
from .pods import PodOptions, Variant
from .task_names import make_name_suffix

# A string, because importing the module would slow down every program that only defines a task.
RESOLVER = "flytekitplugins.pytorch.flyte.resolver.PodResolver"


class _OriginalTaskResolver:
    """Wraps a task's resolver, so that the pod of a copy loads the original task, which is the importable one."""

    def __init__(self, resolver: TaskResolverMixin) -> None:
        self._resolver = resolver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._resolver, name)

    def loader_args(self, settings: SerializationSettings, task: "PyTorchTask") -> list[str]:
        if self._resolver.location == default_notebook_task_resolver.location:
            return ["entity-name", task.name]
        return self._resolver.loader_args(settings, task._original)


class PyTorchTask(PythonFunctionTask):
    """A task whose function runs once in every rank. Each workflow node and each `with_config` has its own copy."""

    def __init__(self, task_config: Config, task_function: Callable[..., Any], **kwargs: Any) -> None:
        if kwargs.get("execution_mode", self.ExecutionBehavior.DEFAULT) != self.ExecutionBehavior.DEFAULT:
            raise ValueError(
                "A @dynamic workflow has no ranks, so it takes no PyTorch config. Put it on a task that it calls."
            )
        self._original, self._suffix, self._accepts_config_override = self, "", True
        self._overrides = PodOptions()
        self._mapped_variant: Variant | None = None
        self._call_sites: dict[nodes.CallSite, list[PyTorchTask]] = {}
        # flytekit adds the task to its entity list during construction, even if it then raises, and later asks every
        # listed entity for its image.
        self._task_config, self.pod_template, self.shared_memory = task_config, None, None
        super().__init__(task_config, task_function, task_type_version=1, **kwargs)
        self._accepts_config_override = False
        direct_call.register_task_function(task_function)
        self._warn_and_register_images()

    @property
    def _task_config(self) -> Config:
        return self._config

    @_task_config.setter
    def _task_config(self, config: Config) -> None:
        """flytekit assigns here at construction and in `with_overrides`."""
        if not self._accepts_config_override:
            raise ValueError(
                f"This override would resize every use of {self.name}. Use `with_config(task, config)` instead."
            )
        self._config: Config = replace(config)

    def _resolve_pods(self, overrides: PodOptions) -> pods.ResolvedPods:
        decorator_options = PodOptions(
            self._resources, self._container_image, self._user_template, bool(self.shared_memory)
        )
        return pods.resolve_pod_specs(self._config, decorator_options, overrides)

    @property
    def _variant(self) -> Variant:
        return self._mapped_variant or self._resolve_pods(self._overrides).variant

    def _resolve_overrides(self, overrides: PodOptions) -> PodOptions:
        """Apply `overrides`, and rename this copy if they change its template.

        Flyte keys templates and caches by name.
        """
        self._overrides, resolved, suffix = overrides, self._resolve_pods(overrides), ""
        if (self._config, resolved.variant) != (self._original._config, self._original._variant):
            suffix = make_name_suffix(self._config, resolved.variant)
        is_new, self._suffix = suffix not in ("", self._suffix), suffix
        if is_new:
            self._warn_and_register_images()
        return resolved.node

    def _warn_and_register_images(self) -> None:
        if IN_RANK in os.environ:  # Every rank defines the task again.
            return
        for message in spec.list_config_warnings(self._config, self._variant):
            code = getattr(self._task_function, "__code__", None)
            location = (code.co_filename, code.co_firstlineno) if code else (self.name, 0)
            warnings.warn_explicit(f"{self.name}: {message}", UserWarning, *location)
        for role in pods.get_roles(self._config):
            if isinstance(role.image, ImageSpec):
                carrier = self._original._copy()
                carrier.__class__, carrier._config = _ImageCarrier, PyTorch(Master(role.image))
                FlyteEntities.entities.append(carrier)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        site = nodes.get_call_site(sys._getframe(1))
        compilation = FlyteContextManager.current_context().compilation_state
        if compilation is None or compilation.mode != 1:
            return PythonFunctionTask.__call__(self._get_compiled_copy(site), *args, **kwargs)
        task = self._copy()
        task._accepts_config_override = True
        outputs = PythonFunctionTask.__call__(task, *args, **kwargs)
        nodes.watch_overrides(compilation.nodes[-1], task._resolve_overrides)
        if site:
            self._call_sites.setdefault(site, []).append(task)
        return outputs

    def _get_compiled_copy(self, site: nodes.CallSite) -> "PyTorchTask":
        """Return the copy that compilation created at `site`, because a local run calls the task before
        `with_overrides`.
        """
        first, *others = self._call_sites.get(site, [self])
        if any(other._config != first._config for other in others):
            raise ValueError(
                f"{site[0][0]}:{site[0][1]} gives {self.name} several configs, and a local run cannot tell which is "
                "meant. Use `with_config(task, config)(...)` instead of `with_overrides(task_config=config)`."
            )
        return self if first._config == self._config else first

    def _copy(self) -> "PyTorchTask":
        task = copy.copy(self)
        task._call_sites, task._accepts_config_override = {}, False
        # It is bound to the original task, and so to its resolver.
        if self._get_command_fn == self.get_default_command:
            task.reset_command_fn()
        return task

    def __eq__(self, other: object) -> bool:
        """Copies with the same template are equal, so that flytekit registers them once."""
        return isinstance(other, PyTorchTask) and self._original is other._original and self._suffix == other._suffix

    def __hash__(self) -> int:
        return hash((id(self._original), self._suffix))

    @property
    def name(self) -> str:
        return super().name + self._suffix

    @property
    def task_function(self) -> Callable[..., Any]:
        """`map_task` names its template, and so its cached results, after this function."""
        return _copy_with_suffix(self._task_function, self._suffix) if self._suffix else self._task_function

    @property
    def task_resolver(self) -> Any:
        return _OriginalTaskResolver(self._task_resolver)

    @property
    def task_type(self) -> str:
        return "pytorch" if get_settings(self._config).max_nodes > 1 else "python-task"

    @property
    def container_image(self) -> str | ImageSpec | None:
        return self._resolve_pods(PodOptions()).task.image

    @property
    def resources(self) -> ResourceSpec:
        return self._resolve_pods(PodOptions()).task.resources

    @property
    def pod_template(self) -> PodTemplate | None:
        return self._resolve_pods(PodOptions()).task.template

    @pod_template.setter
    def pod_template(self, template: PodTemplate | None) -> None:
        self._user_template = template

    @property
    def environment(self) -> dict[str, str]:
        variant = self._variant
        return {**super().environment, **variant.settings.to_env(), REQUESTED_GPUS: "{},{}".format(*variant.gpus)}

    def _get_container(self, settings: SerializationSettings) -> Container:
        """flytekit builds the containers of the task's pod and of a node's pod template from this."""
        if settings.default_resources and self._resources == resources.make_empty_spec():
            self._resources: ResourceSpec = settings.default_resources
        container, image = super()._get_container(settings), self.container_image
        template_names = (variable.name for variable in pods.get_primary_container(self._user_template).env or [])
        defined_names = {*container.env, *template_names, *((isinstance(image, ImageSpec) and image.env) or ())}
        container.env.update({name: value for name, value in INTERPRETER_DEFAULTS.items() if name not in defined_names})
        return container

    def get_custom(self, settings: SerializationSettings) -> dict[str, Any] | None:
        if self.task_type != "pytorch":
            return super().get_custom(settings)
        return spec.build_job_spec(self._config, self._variant, settings)

    def get_default_command(self, settings: SerializationSettings) -> list[str]:
        """Insert the plugin's resolver before the task's own, which the ranks then use."""
        command = super().get_default_command(settings)
        resolver_index = command.index("--resolver") + 1
        task_resolver, _, *arguments = command[resolver_index:]
        decks = "on" if self.enable_deck else "off"
        return [
            *command[:resolver_index],
            RESOLVER,
            "--",
            "name",
            self.name,
            "decks",
            decks,
            "resolver",
            task_resolver,
            *arguments,
        ]

    def set_command_fn(self, get_command_fn: Any = None) -> None:
        """A map task calls this with its own method during serialization, which is the only sign of being mapped."""
        owner: Any = getattr(get_command_fn, "__self__", None)
        if hasattr(owner, "prepare_target"):
            self._mapped_variant = self._resolve_map_variant(owner.name)
        super().set_command_fn(get_command_fn)

    def reset_command_fn(self) -> None:
        self._mapped_variant = None
        super().reset_command_fn()

    def _resolve_map_variant(self, name: str) -> Variant:
        """A map task is named before its overrides are known, so one template must serve all of its nodes."""
        default_variant = self._resolve_pods(PodOptions()).variant
        resolved = [
            nodes.resolve_overrides_once(node, self._resolve_pods)
            for node in nodes.find_map_nodes(name)
            if node.run_entity == self
        ]
        variants = [resolved_pods.variant for resolved_pods in resolved] or [default_variant]
        if any(variant.role_resources != default_variant.role_resources for variant in variants):
            raise ValueError(
                f"A map's override cannot change the resources of {self.name}, whose roles have their own. "
                "Give them to `Master` and `Worker`, and map `with_config(task, config)`."
            )
        leader_gpus, follower_gpus = zip(*(variant.gpus for variant in variants), strict=True)
        shortest_grace_variant = min(variants, key=lambda variant: variant.settings.shutdown_grace)
        return replace(shortest_grace_variant, gpus=(min(leader_gpus), min(follower_gpus)))

    def _get_runtime_settings(self, context: FlyteContext) -> Settings:
        from .context import is_in_pod

        return (is_in_pod(context) and Settings.from_env(os.environ)) or self._variant.settings

    def dispatch_execute(self, ctx: FlyteContext, input_literal_map: LiteralMap) -> LiteralMap | None:
        """Pass the literals to the ranks, in each of which flytekit's own `dispatch_execute` converts them."""
        from .entrypoint import FlyteEntrypoint
        from .execute import execute_task, translate_dispatch_errors

        entrypoint = FlyteEntrypoint(self.name, self._original, input_literal_map, ctx)
        with FlyteContextManager.with_context(ctx.new_builder()), translate_dispatch_errors(entrypoint):
            return execute_task(
                entrypoint, self._get_runtime_settings(ctx), self.enable_deck, self.environment
            ).literals

    def execute(self, **kwargs: Any) -> Any:
        from .execute import execute_with_values

        settings = self._get_runtime_settings(FlyteContextManager.current_context())
        return execute_with_values(self._original, settings, kwargs)


class _ImageCarrier(PyTorchTask):
    """Makes flytekit build a role's image for a @dynamic workflow, which builds only each entity's `container_image`.

    It equals the task that it was copied from, so it is never registered itself.
    """

    def get_image(self, settings: SerializationSettings) -> str:
        name = super().get_image(settings)
        # That call may have changed the spec's ID. flytekit has recorded the old one, and a pod looks up the new one.
        image = Image.look_up_image_info(replace(cast(ImageSpec, self.container_image)).id, name)
        if image not in settings.image_config.images:
            settings.image_config.images.append(image)
        return name


def _copy_with_suffix(function: Any, suffix: str) -> Callable[..., Any]:
    if isinstance(function, types.FunctionType):
        renamed: Any = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        renamed.__kwdefaults__ = function.__kwdefaults__
    else:
        renamed = copy.copy(function)
    functools.update_wrapper(renamed, function)
    renamed.__name__ += suffix
    return renamed


def with_config[T](task: T, config: Config) -> T:
    """Return the task with another config, to call or to map. The original task is not changed.

    Args:
        task: A task that was defined with a `PyTorch` or `Elastic` config.
        config: The config to use instead of the task's own.

    Example:
        @workflow
        def pretrain() -> float:
            return with_config(train, PyTorch(num_workers=7, nproc_per_node=8))(epochs=90)
    """
    if not isinstance(task, PyTorchTask):
        raise make_value_error("task", task, "a task defined with a `PyTorch` or `Elastic` config")
    if not isinstance(config, PyTorch | Elastic):
        raise make_value_error("config", config, "a `PyTorch` or `Elastic` of flytekitplugins.pytorch")
    resized = task._copy()
    resized._config = replace(config)
    resized._resolve_overrides(PodOptions())
    return cast(T, resized)


TaskPlugins.register_pythontask_plugin(PyTorch, PyTorchTask)
TaskPlugins.register_pythontask_plugin(Elastic, PyTorchTask)
