"""The state that the plugin's modules share while this process runs one call of a task function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import errors
from .job_context import JobContext, get_ambient_job_context
from .signals import SigtermMonitor

if TYPE_CHECKING:
    from .api.should_stop import FlagReducer
    from .checkpoint.identity import TrainingRegistry
    from .report.recorder import MetricsRecorder
    from .report.step_hooks import StepTimer


@dataclass
class RankContext:
    sigterm: SigtermMonitor = field(default_factory=SigtermMonitor)
    job_context: JobContext | None = None  # None outside a job.
    classify_error: Callable[[BaseException], errors.ErrorKind] = errors.classify_error
    # Each waits for background work, such as a save. The rank has not succeeded until all have returned.
    background_waits: set[Callable[[], None]] = field(default_factory=set)
    cleanups: ExitStack = field(default_factory=ExitStack)  # It is closed when the call ends, in any way.
    task_inputs: Mapping[str, Any] = field(default_factory=dict)
    # An error that another thread has found while the main thread may be blocked. The watchdog reports it.
    background_error: Exception | None = None
    importing_module: str = ""  # The name of the user's module while the rank imports it.
    is_stall_detection_paused: bool = False  # True while the rank waits for a person or a transfer.
    # Set by a rendezvous that leaves no trace in torch's default group: RPC, or a subprocess such as torchrun.
    has_rendezvoused: bool = False
    rendezvous_counts: Counter[int] = field(default_factory=Counter)  # At the round's store, by world size.
    has_waited_for_previous_attempt: bool = False
    uses_persistent_directory: bool = False
    supervised_pid: int | None = None  # That of a rank which has a supervisor, as opposed to a fork of it.
    start_mirror: Callable[[], None] = lambda: None  # For a rank that has no supervisor to do that.
    is_stop_agreed: bool = False  # Whether `should_stop()` has returned True.
    allows_one_model_per_rank: bool = False
    has_run_distributed_lightning: bool = False

    # The module that defines each of these types creates the instance on first use.
    recorder: MetricsRecorder | None = None
    step_timer: StepTimer | None = None
    stop_flag_reducers: dict[Any, FlagReducer] = field(default_factory=dict)  # By default process group.
    trainings: TrainingRegistry | None = None

    def wait_for_background_work(self) -> None:
        for wait in list(self.background_waits):
            wait()

    @contextmanager
    def pause_stall_detection(self) -> Iterator[None]:
        was_paused, self.is_stall_detection_paused = self.is_stall_detection_paused, True
        try:
            yield
        finally:
            self.is_stall_detection_paused = was_paused


# Functions such as `should_stop()` take no argument and may be called in any thread, so the stack is per process.
_context_stack = [RankContext()]


def get_rank_context() -> RankContext:
    return _context_stack[-1]


def get_job_context() -> JobContext:
    return get_rank_context().job_context or get_ambient_job_context()


@contextmanager
def use_rank_context(context: RankContext) -> Iterator[None]:
    """Give an in-process call a new context, so that no state carries over to the next call."""
    _context_stack.append(context)
    try:
        yield
    finally:
        _context_stack.pop()
