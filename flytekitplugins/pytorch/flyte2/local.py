"""Runs all nodes of a task on this machine: in a local run, or for a bare call."""

import asyncio
import contextvars
import inspect
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import flyte
from flyte._initialize import _get_init_config
from flyte.extend import AsyncFunctionTaskTemplate
from flyte.models import ActionID, CheckpointPaths, RawDataPath, TaskContext
from flyte.report import Report

from ..cluster.local import LocalEnvironment
from ..cluster.topology import ExternalLaunch, Topology
from ..diagnostics.process_result import ResultKind
from ..diagnostics.root_cause import format_failure_message
from ..launcher.entrypoint import ChildEntrypoint
from ..launcher.launch import ProcessSetup
from ..launcher.run import run_job
from ..launcher.task_source import find_task_source
from ..node_paths import NodePaths
from ..rank.preload import PreloadPlan
from ..settings import Settings
from ..storage import start_in_daemon_thread
from ..world import World
from . import errors
from .entrypoint import (
    SDK_MODULES,
    Flyte2ChildEntrypoint,
    Flyte2Entrypoint,
    TaskCall,
    call_function,
    enter_task_context,
)
from .job_context import Flyte2JobContext

_INIT_FIELDS = ("org", "project", "domain", "root_dir", "storage")


@dataclass
class _PickledCall(TaskCall):
    """In a run, the SDK has converted the values to literals and back, as it does for any local task."""

    arguments: bytes
    init_arguments: dict[str, Any]

    def initialize_sdk(self) -> None:
        flyte.init(**self.init_arguments)

    def decode_inputs(self, task: AsyncFunctionTaskTemplate, paths: NodePaths) -> dict[str, Any]:
        return pickle.loads(self.arguments)

    def encode_outputs(self, task: AsyncFunctionTaskTemplate, value: Any) -> bytes:
        return cloudpickle.dumps(value)


@dataclass
class _LocalEntrypoint(Flyte2Entrypoint):
    task: AsyncFunctionTaskTemplate
    arguments: dict[str, Any]
    job_context: Flyte2JobContext

    def __post_init__(self) -> None:
        self.name = self.task.name

    def prepare_children(self) -> tuple[ChildEntrypoint, PreloadPlan]:
        source, plan = find_task_source(
            self.task, AsyncFunctionTaskTemplate, lambda task: task.func, self.task.env_vars or ()
        )
        config = _get_init_config()
        init_arguments = {name: getattr(config, name) for name in _INIT_FIELDS} if config else {}
        call = _PickledCall(cloudpickle.dumps(self.arguments), init_arguments)
        return Flyte2ChildEntrypoint(source, call, self.job_context), replace(plan, sdk_modules=SDK_MODULES)

    def call_in_process(self, world: World, wait_for_peers: Callable[[], None]) -> list[Any]:
        """Return the value in a list, which tells it from the pickle of a child rank."""
        with enter_task_context(self.job_context, world):
            return [call_function(self.task, self.arguments, world)]


class _OwnRanksEnvironment(LocalEnvironment):
    def resolve_topology(self, settings: Settings, env: dict[str, str]) -> Topology:
        if isinstance(topology := super().resolve_topology(settings, env), ExternalLaunch):
            raise ValueError(
                "A Flyte 2 task starts its own ranks, but this process is a rank already, of torchrun, srun or another "
                "task. Start the program with plain `python`, or call `task.func(...)`."
            )
        return topology


def run_locally(
    task: AsyncFunctionTaskTemplate,
    settings: Settings,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    process: ProcessSetup | None = None,
) -> Any:
    """Return rank 0's value, or raise the root cause."""
    task_context = flyte.ctx() or _create_task_context()
    if task.report and not isinstance(task_context.report.get_final_report(), str):
        # In a notebook, the SDK fails to store a report that has any content.
        task_context = replace(task_context, report=Report(task_context.report.name))
    job_context = Flyte2JobContext(task_context, task.report, is_job=True)
    if job_context.in_pod:
        raise ValueError(f"{task.name} needs its own pods. Call the task itself, instead of `forward` or `execute`.")
    entrypoint = _LocalEntrypoint(task, inspect.signature(task.func).bind(*args, **kwargs).arguments, job_context)
    result = run_job(settings, _OwnRanksEnvironment(task.env_vars), job_context, entrypoint, process)
    if result.succeeded:
        return result.value[0] if isinstance(result.value, list) else pickle.loads(result.value)
    error, cause = result.error, result.rounds[-1].cause
    assert cause is not None
    # The SDK would retry a final error of the plugin's own.
    is_known_to_sdk = cause.retryable or isinstance(error, flyte.errors.NonRecoverableError)
    if isinstance(error, Exception) and cause.kind is ResultKind.RAISED and is_known_to_sdk:
        raise error
    raise errors.make_exception(cause, format_failure_message(result.rounds)) from error


async def run_in_thread(
    task: AsyncFunctionTaskTemplate, settings: Settings, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The ranks are child processes, because they need a main thread, and other tasks may run at the same time."""
    process = ProcessSetup(allows_in_process=False)
    run = partial(contextvars.copy_context().run, run_locally, task, settings, args, kwargs, process)
    job = asyncio.wrap_future(start_in_daemon_thread(run, "flyte-pytorch-job"))
    try:
        return await asyncio.shield(job)
    except asyncio.CancelledError:
        process.sigterm.record()
        await asyncio.gather(job, return_exceptions=True)
        raise


def _create_task_context() -> TaskContext:
    directory, action = tempfile.mkdtemp(prefix="flyte-call-"), ActionID.create_random()
    return TaskContext(
        action=action,
        version="",
        raw_data_path=RawDataPath(path=directory),
        output_path=directory,
        run_base_dir=directory,
        report=Report(action.name),
        checkpoint_paths=CheckpointPaths(None, os.path.join(directory, "checkpoint")),
        mode="local",
    )
