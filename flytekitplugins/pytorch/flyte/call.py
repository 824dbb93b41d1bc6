"""Calls a task through flytekit's own `dispatch_execute`, from input literals to output literals."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from flytekit import FlyteContextManager, PythonFunctionTask
from flytekit.extend import IgnoreOutputs
from flytekit.models.literals import LiteralMap

from ..diagnostics.process_result import ConversionError
from ..launcher.entrypoint import call_task_function, wait_for_background_work
from ..launcher.returned_values import pickle_portable_tensors
from ..rank_context import get_rank_context
from ..report.recorder import get_recorder
from . import outputs


class _UserCodeFailed(BaseException):
    """Unwinds through flytekit, which would wrap or reword the user's exception."""


def dispatch_task(
    task: PythonFunctionTask,
    inputs: LiteralMap,
    is_rank_zero: bool,
    input_conversion: Callable[[], AbstractContextManager[Any]] = nullcontext,
    output_conversion: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
) -> LiteralMap | None:
    """Convert `inputs`, call the task function and, in rank 0, convert its value. Return None for `IgnoreOutputs`.

    `input_conversion()` and `output_conversion(value)` are entered while flytekit converts the inputs and outputs.
    """
    errors_raised: list[BaseException] = []
    conversion_stack, is_lazy = ExitStack(), False

    def execute(**arguments: Any) -> Any:
        nonlocal is_lazy
        conversion_stack.close()
        get_recorder().record_call_start()
        try:
            value = call_task_function(task.task_function, arguments, is_rank_zero, errors_raised)
            wait_for_background_work()  # A save may be writing the returned files.
            if not is_rank_zero:
                return LiteralMap({})  # flytekit converts nothing if it gets a `LiteralMap`.
            conversion_stack.enter_context(output_conversion(value))
        except BaseException as error:
            errors_raised.append(error)
            raise _UserCodeFailed from None
        is_lazy = outputs.is_lazy(value)
        conversion_stack.enter_context(nullcontext() if is_lazy else get_rank_context().pause_stall_detection())
        conversion_stack.enter_context(pickle_portable_tensors())
        return outputs.unwrap_ddp(value)

    task_copy = copy.copy(task)
    task_copy.execute = execute
    try:
        with conversion_stack:
            conversion_stack.enter_context(get_rank_context().pause_stall_detection())
            conversion_stack.enter_context(input_conversion())
            literals = PythonFunctionTask.dispatch_execute(task_copy, FlyteContextManager.current_context(), inputs)
    except (_UserCodeFailed, Exception) as error:
        if not errors_raised:
            raise ConversionError(outputs.is_transfer_error(error)) from outputs.unwrap_system_error(error)
    # Raised outside the `except` clause, so that the user's exception keeps its own `__context__`.
    if errors_raised and not isinstance(errors_raised[0], IgnoreOutputs):
        raise errors_raised.pop()
    if errors_raised or is_lazy:  # `IgnoreOutputs` skipped the wait above, or a generator has run since.
        wait_for_background_work()
    if errors_raised:
        return None if task.interface.outputs else LiteralMap({})
    return literals
