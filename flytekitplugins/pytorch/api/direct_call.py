"""Temporary directories for a task function that is called directly, as `task.task_function()` in a unit test."""

import inspect
import tempfile
import traceback
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

_DIRECTORY_KEY = "__flyte_pytorch_directory__"
_task_functions: weakref.WeakSet[CodeType] = weakref.WeakSet()


def register_task_function(function: Callable[..., Any]) -> None:
    """Remember the function's code object, so that its frames can be recognized."""
    if inspect.isfunction(unwrapped := inspect.unwrap(function)):
        _task_functions.add(unwrapped.__code__)


def get_call_directory() -> str | None:
    """Return a directory that is unique to the current call of a task function, or None outside one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code in _task_functions:
            # `f_locals` keeps a key that is not a variable of the function until the frame ends.
            if _DIRECTORY_KEY not in frame.f_locals:
                frame.f_locals[_DIRECTORY_KEY] = tempfile.mkdtemp(prefix="flyte-call-")
            return frame.f_locals[_DIRECTORY_KEY]
    return None
