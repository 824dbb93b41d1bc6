"""`JobResult`: how a job ended."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..diagnostics.process_result import FailureRole
from ..diagnostics.root_cause import Round, format_failure_message


@dataclass(frozen=True)
class JobResult:
    rounds: list[Round]
    value: Any = None  # What the entrypoint returned in rank 0, if the job succeeded.
    error: BaseException | None = None  # The root cause's exception, if this process has it.
    upload_partial_outputs: Callable[[], None] = lambda: None  # `run_job` calls this after a failure.

    @property
    def succeeded(self) -> bool:
        return self.rounds[-1].succeeded


def annotate_exception(error: BaseException, rounds: list[Round]) -> None:
    """Add the failing rank and the stack locations of the other ranks to the root cause's exception."""
    note, original_args = format_failure_message(rounds, brief=True), error.args
    is_secondary = rounds[-1].cause is not None and rounds[-1].cause.failure_role is FailureRole.SECONDARY
    # `str(error)` omits notes, so `add_note` is only for an exception whose `__str__` ignores `args`.
    error.args = (note if is_secondary else f"{error}\n{note}",)
    if note not in str(error):
        error.args = original_args
        error.add_note(note)
