"""The resolver in a registered command. It gives `pyflyte-execute` a proxy for the task.

A pod's first process therefore imports neither the user's module nor torch. Registered tasks name `PodResolver` by
its import path, so it must not move.
"""

import os
from dataclasses import dataclass, field

from flytekit import FlyteContext, FlyteContextManager
from flytekit.models.interface import TypedInterface
from flytekit.models.literals import LiteralMap

from ..launcher.launch import ProcessSetup, set_up_pod_process
from ..settings import Settings
from .entrypoint import FlyteEntrypoint
from .execute import execute_task, translate_dispatch_errors
from .task_source import ResolverSource


@dataclass
class _TaskProxy:
    """The attributes and methods of a task that flytekit's entry point uses."""

    name: str
    disable_deck: bool
    _source: ResolverSource
    _settings: Settings
    _process: ProcessSetup
    interface: TypedInterface | None = field(default=None, init=False)  # flytekit needs it to offload large outputs.

    def dispatch_execute(self, context: FlyteContext, inputs: LiteralMap) -> LiteralMap | None:
        entrypoint = FlyteEntrypoint(self.name, self._source, inputs, context)
        with translate_dispatch_errors(entrypoint):
            outputs = execute_task(entrypoint, self._settings, not self.disable_deck, {}, self._process)
        self.interface = outputs.interface
        return outputs.literals


class PodResolver:
    @staticmethod
    def load_task(loader_args: list[str]) -> _TaskProxy:
        """`PyTorchTask.get_default_command` builds `loader_args`."""
        settings = Settings.read_registered(os.environ)
        _, name, _, decks, _, resolver, *arguments = loader_args
        process = set_up_pod_process(settings, after_fork=_recreate_default_filesystem)
        return _TaskProxy(name, decks != "on", ResolverSource(resolver, tuple(arguments)), settings, process)


def _recreate_default_filesystem() -> None:
    """An asynchronous fsspec file system raises an error when it is used in a fork of the process that created it."""
    file_access = FlyteContextManager.current_context().file_access
    file_access._default_remote = file_access.get_filesystem_for_path(file_access.raw_output_prefix)
