"""Runs a flytekit task through `run_job`, and returns or raises what flytekit expects."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flytekit import FlyteContextManager, PythonFunctionTask
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.core.type_engine import TypeEngine
from flytekit.core.utils import str2bool
from flytekit.exceptions.user import FlyteUserRuntimeException
from flytekit.extend import IgnoreOutputs

from .. import signals
from ..cluster.local import LocalEnvironment
from ..cluster.pytorch_job import PyTorchJobEnvironment
from ..diagnostics.process_result import ResultKind
from ..diagnostics.root_cause import format_failure_message
from ..errors import AccessDeniedError, StorageError
from ..launcher.job_result import JobResult
from ..launcher.launch import ProcessSetup
from ..launcher.run import run_job
from ..settings import Settings
from .context import is_in_pod, with_separate_checkpoint
from .entrypoint import FlyteEntrypoint, TaskOutputs
from .errors import JobFailedError, RetryableJobError
from .job_context import FlyteJobContext


def execute_task(
    entrypoint: FlyteEntrypoint,
    settings: Settings,
    has_deck: bool,
    task_env: Mapping[str, str],
    process: ProcessSetup | None = None,
) -> TaskOutputs:
    """Return the outputs of a job that succeeds. For one that fails, raise the root cause, or exit in a pod."""
    in_pod = is_in_pod(entrypoint.context)
    cluster = PyTorchJobEnvironment() if in_pod else LocalEnvironment(task_env)
    # flytekit's handler turns Ctrl-C into exit(1). A handler that the user has installed is kept.
    has_flytekit_handler = getattr(signal.getsignal(signal.SIGINT), "__module__", "") == FlyteContextManager.__module__
    with signals.override_handlers({signal.SIGINT: signal.default_int_handler} if has_flytekit_handler else {}):
        result = run_job(settings, cluster, FlyteJobContext(entrypoint.context, has_deck), entrypoint, process)
    if not result.succeeded and in_pod:
        # Flyte reads `error.pb` only from a pod that exits with status 0.
        raise SystemExit(int(str2bool(os.environ.get("FLYTE_FAIL_ON_ERROR"))))
    if not result.succeeded:
        raise _make_exception(result)
    if result.value.literals is None:
        raise IgnoreOutputs("Rank 0 raised IgnoreOutputs.")
    return result.value


def _make_exception(result: JobResult) -> BaseException:
    cause = result.rounds[-1].cause
    assert cause is not None
    # A storage error becomes a flytekit exception below, so that callers can see whether it is retryable.
    if (
        result.error is not None
        and cause.kind is ResultKind.RAISED
        and not isinstance(result.error, StorageError | AccessDeniedError)
    ):
        return result.error
    error = (RetryableJobError if cause.retryable else JobFailedError)(format_failure_message(result.rounds))
    error.error_code = cause.error_code or error.error_code
    return error


@contextmanager
def translate_dispatch_errors(entrypoint: FlyteEntrypoint) -> Iterator[None]:
    """Wrap or reword an exception in the way that flytekit's `dispatch_execute` does."""
    try:
        yield
    except Exception as error:
        if not is_in_pod(entrypoint.context):
            error.args = (f"Error encountered while executing '{entrypoint.name}':\n  {error}",)
        elif isinstance(error, IgnoreOutputs):
            raise FlyteUserRuntimeException(error) from error
        raise


def execute_with_values(task: PythonFunctionTask, settings: Settings, values: Mapping[str, Any]) -> Any:
    """Run `task` on Python values. `map_task` converts an item's inputs itself, and then calls only `execute`."""
    context, interface = FlyteContextManager.current_context(), task.python_interface
    # Only ranks on this machine read the input literals, so their files stay on the local disk.
    directory = context.file_access.get_random_local_directory()
    local_access = FileAccessProvider(directory, directory, context.file_access.data_config)
    with FlyteContextManager.with_context(context.with_file_access(local_access)) as local_context:
        all_values = interface.default_inputs_as_kwargs | dict(values)
        inputs = TypeEngine.dict_to_literal_map(local_context, all_values, interface.inputs)
    item_context = context if is_in_pod(context) else with_separate_checkpoint(context)
    with FlyteContextManager.with_context(item_context.new_builder()) as call_context:
        entrypoint = FlyteEntrypoint(task.name, task, inputs, call_context)
        literals = execute_task(entrypoint, settings, task.enable_deck, task.environment).literals
    if is_in_pod(context):
        return literals  # flytekit stores a `LiteralMap` unchanged.
    outputs = TypeEngine.literal_map_to_kwargs(context, literals, interface.outputs)
    if len(outputs) > 1 or interface.output_tuple_name:
        return tuple(outputs[name] for name in interface.outputs)
    return next(iter(outputs.values()), None)
