"""`ProcessResult`: how a rank or a pod ended, and its role in the job's failure."""

import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from types import TracebackType
from typing import Self

from ..errors import ErrorKind, classify_error
from ..serialization import JsonModel, json_field
from .stacks import PLUGIN_DIRECTORY, StackLocation, extract_frames, find_stack_location, format_crash_stack

MAX_SUMMARY_BYTES = 4_000
MAX_DETAIL_BYTES = 16_000
_MAX_CODE_BYTES = 200
RUSAGE_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024  # The unit of `ru_maxrss`.

# The error code after SIGTERM. The error is void if the attempt's pods restart, as after a suspension.
INTERRUPTED_ERROR_CODE = "SYSTEM:Interrupted"
MEMORY_ADVICE = "This usually means that it ran out of memory: raise the memory limit in the task's `Resources`."


class ConversionError(Exception):
    """Wraps, as its `__cause__`, an error in converting or transferring a task's inputs or outputs."""

    def __init__(self, retryable: bool) -> None:
        self.retryable = retryable


class ResultKind(Enum):
    RUNNING = "running"
    RETURNED = "returned"
    RAISED = "raised"
    DIED = "died"
    STOPPED = "stopped"
    TERMINATED = "terminated"
    LOST = "lost"
    STALLED = "stalled"
    NOT_STARTED = "not started"


class FailureRole(IntEnum):
    """What a result says about why the job failed. The lowest value has the highest priority."""

    ROOT_CAUSE = 0
    POSSIBLE_CAUSE = 1  # An exception that the rank was still handling, and might have recovered from.
    SECONDARY = 2  # The error that a rank gets when a peer has exited or is late.
    NONE = 3


@dataclass(frozen=True)
class ProcessResult(JsonModel):
    kind: ResultKind = json_field("kind")
    failure_role: FailureRole = json_field("blame", default=FailureRole.NONE)
    # Completes a sentence that begins with `subject`.
    summary: str = json_field("summary", default="")
    detail: str = json_field("detail", default="")
    retryable: bool = json_field("retryable", default=False)
    # A system error does not count against the task's `retries`.
    is_system_error: bool = json_field("is_system_error", default=False)
    error_code: str = json_field("error_code", default="")
    forbids_restart: bool = json_field("forbids_restart", default=False)
    rank: int | None = json_field("rank", default=None)
    node: int | None = json_field("node", default=None)
    pod: str = json_field("pod", default="")
    stack_location: StackLocation | None = json_field("position", default=None)
    # Times are seconds since this pod started the round. The clocks of two pods are never compared.
    start_time: float | None = json_field("started", default=None)
    end_time: float = json_field("ended", default=0)
    device: str = json_field("device", default="")
    peak_memory: int = json_field("peak_memory", default=0)
    last_lines: str = json_field("last_lines", default="")
    has_rendezvoused: bool = json_field("has_met_peers", default=False)
    # Whether the node's output directory is not empty.
    has_output: bool = json_field("has_output", default=False)
    # The number of collectives that the rank has started, by group.
    collectives: dict[str, int] = json_field("collectives", default_factory=dict)
    notes: str = json_field("notes", default="")  # Context that the plugin adds to the error message.

    def with_note(self, note: str) -> Self:
        return replace(self, notes=f"{self.notes}\n{note}".strip())

    @property
    def subject(self) -> str:
        if self.rank is None:
            return f"Pod {self.pod}" if self.pod else "The job"
        locations = [f"node {self.node}", self.pod and f"pod {self.pod}", self.device != "cpu" and self.device]
        return f"Rank {self.rank} ({', '.join(location for location in locations if location)})"


def truncate_text(text: str, max_bytes: int) -> str:
    """Return valid UTF-8 of about `max_bytes` at most, omitting the middle of `text`."""
    data = text.encode(errors="backslashreplace")
    if len(data) > max_bytes:
        data = (
            data[: max_bytes // 2] + f" [... {len(data) - max_bytes} bytes cut ...] ".encode() + data[-max_bytes // 2 :]
        )
    return data.decode(errors="ignore")


def format_exception_line(error: BaseException) -> str:
    name = type(error).__qualname__
    try:
        text = str(error)
    except Exception:
        text = repr(error.args)
    return truncate_text(f"{name}: {text}" if text else name, MAX_SUMMARY_BYTES)


def make_exception_result(
    error: BaseException, failure_role: FailureRole, classify: Callable[[BaseException], ErrorKind] = classify_error
) -> ProcessResult:
    if isinstance(error, SystemExit):
        kind = ResultKind.DIED
        summary = truncate_text(f"called exit({error.code!r}) without returning from the task.", MAX_SUMMARY_BYTES)
    else:
        kind, summary = ResultKind.RAISED, f"raised {format_exception_line(error)}"
    # Each part is truncated separately, so that a huge message does not displace the frames.
    traceback_parts = [
        truncate_text(part, MAX_SUMMARY_BYTES)
        for part in traceback.format_exception(type(error), error, _strip_plugin_frames(error))
    ]
    error_kind = classify(error)
    return ProcessResult(
        kind,
        failure_role,
        summary,
        truncate_text("".join(traceback_parts), MAX_DETAIL_BYTES),
        retryable=error_kind.retryable,
        is_system_error=error_kind.is_system_error,
        error_code=truncate_text(error_kind.code, _MAX_CODE_BYTES),
        forbids_restart=error_kind.forbids_restart,
        stack_location=find_stack_location(extract_frames(traceback.walk_tb(error.__traceback__))[::-1]),
    )


def _strip_plugin_frames(error: BaseException) -> TracebackType | None:
    """Return the traceback without the plugin's outer frames, unless it has no other frames."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(PLUGIN_DIRECTORY):
        entry = entry.tb_next
    return entry or error.__traceback__


def make_exit_result(exit_code: int, crash_dump: str, has_returned: bool = False) -> ProcessResult:
    """Describe a rank whose process has failed. A signal is retryable, as it is for a plain task's pod."""
    if exit_code >= 0:
        moment = "after returning" if has_returned else "without returning"
        return ProcessResult(
            ResultKind.DIED, FailureRole.ROOT_CAUSE, f"exited with status {exit_code} {moment} from the task."
        )
    name = next((member.name for member in signal.Signals if member == -exit_code), f"signal {-exit_code}")
    advice = {
        "SIGKILL": f" {MEMORY_ADVICE}",
        "SIGBUS": " This usually means that /dev/shm is full: raise the memory limit or use fewer DataLoader workers.",
    }.get(name, "")
    detail = truncate_text(format_crash_stack(crash_dump), MAX_DETAIL_BYTES)
    moment = " after the task had returned, while its threads or exit handlers ran" * has_returned
    return ProcessResult(
        ResultKind.DIED, FailureRole.ROOT_CAUSE, f"was killed by {name}{moment}.{advice}", detail, retryable=True
    )


def make_sigterm_result() -> ProcessResult:
    summary = "got SIGTERM before the task had finished: a preemption, an eviction or an abort."
    return ProcessResult(
        ResultKind.TERMINATED,
        FailureRole.ROOT_CAUSE,
        summary,
        retryable=True,
        is_system_error=True,
        error_code=INTERRUPTED_ERROR_CODE,
    )


def make_pod_lost_result(reason: str) -> ProcessResult:
    """Describe a pod that was lost, as far as is known through no fault of the job."""
    summary = f"was lost: it {reason}. Its machine was reclaimed or has failed, or the network has."
    return ProcessResult(ResultKind.LOST, FailureRole.ROOT_CAUSE, summary, retryable=True, is_system_error=True)


def make_container_crash_result() -> ProcessResult:
    """Describe a pod whose container was restarted."""
    return ProcessResult(
        ResultKind.LOST, FailureRole.ROOT_CAUSE, f"was lost: its container was killed. {MEMORY_ADVICE}", retryable=True
    )
