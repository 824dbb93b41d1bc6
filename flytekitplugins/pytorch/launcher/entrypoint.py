"""`Entrypoint`: how the core calls a task function, without knowing the SDK that defines it."""

import asyncio
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .. import env_vars, errors
from ..api.pending_collectives import wait_for_pending_collectives
from ..job_context import ReportTabs
from ..rank.preload import PreloadPlan
from ..rank_context import get_rank_context
from ..world import World
from .output_directories import NodeDirectories, Upload


class ChildEntrypoint(ABC):
    """The part of an entrypoint that is pickled and runs in each child rank."""

    def enter_rank(self, world: World, directories: NodeDirectories) -> AbstractContextManager[None]:
        """Set up the SDK after the fork. The other methods are called inside the returned context manager."""
        return nullcontext()

    @abstractmethod
    def call(self, world: World) -> tuple[Any, Sequence[Upload]]:
        """Call the task function. Return its picklable value, and the files to upload once all ranks have exited."""

    def get_report_tabs(self) -> ReportTabs:
        """Return the tabs that the task has added to its report. Another thread may call this during `call`."""
        return []


class Entrypoint(ABC):
    """One call of a task function. Only the front end interprets its value."""

    name = "the task"
    classify_error = staticmethod(errors.classify_error)

    @abstractmethod
    def prepare_children(self) -> tuple[ChildEntrypoint, PreloadPlan]:
        """Return what each child rank runs, and the modules that the fork server may import for it."""

    @abstractmethod
    def call_in_process(self, world: World, wait_for_peers: Callable[[], None]) -> Any:
        """Call the task function in this process. Rank 0 calls `wait_for_peers` before it reads any returned file."""

    def encode_value(self, value: Any) -> bytes:
        """Serialize rank 0's value for the other processes of an external launcher. Never use pickle for this."""
        raise NotImplementedError(f"{type(self).__name__} cannot run under torchrun or SLURM.")

    def decode_value(self, data: bytes, world: World) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot run under torchrun or SLURM.")

    def add_report_tabs(self, tabs: ReportTabs) -> None:  # noqa: B027
        """Receive the result of `ChildEntrypoint.get_report_tabs` in rank 0, after the last round."""


def call_task_function(
    function: Callable[..., Any], arguments: Mapping[str, Any], is_rank_zero: bool, errors_raised: list[BaseException]
) -> Any:
    """Call `function`. If it returns a generator, an error from iterating it is appended to `errors_raised`.

    `diagnostics/stacks.py` recognizes this function's frame by its file and name.
    """
    parameters = inspect.signature(function).parameters.values()
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
    }
    get_rank_context().task_inputs = defaults | dict(arguments)  # A local call omits the defaults.
    if inspect.iscoroutine(value := function(**arguments)):
        value = asyncio.run(value)
    if os.environ.get(env_vars.TRACE):
        from ..resume_trace import record_return  # Imported here, because it imports NumPy.

        record_return(value, is_rank_zero)
    if not inspect.isgenerator(value):
        return value
    if not is_rank_zero:  # A generator's body runs only when it is iterated, and it must run in every rank.
        for _ in value:
            pass
    return _record_errors(value, errors_raised)


def _record_errors(generator: Iterator[Any], errors_raised: list[BaseException]) -> Iterator[Any]:
    try:
        yield from generator
    except GeneratorExit:
        raise
    except BaseException as error:
        errors_raised.append(error)
        raise RuntimeError("The task's generator failed.") from None  # The SDK may iterate it in another thread.


def wait_for_background_work() -> None:
    """Wait for this rank's background saves and queued collectives."""
    get_rank_context().wait_for_background_work()
    wait_for_pending_collectives()
