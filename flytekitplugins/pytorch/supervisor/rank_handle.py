"""The supervisor's view of one child rank: its process, and the files that it writes."""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..diagnostics.process_result import FailureRole, ProcessResult, ResultKind, make_exit_result
from ..diagnostics.stacks import StackLocation, find_main_thread_dump, find_stack_location, is_in_task, parse_dump
from ..rank.files import RankFiles
from ..rank.main import STACK_SIGNAL
from ..world import World
from .forkserver import ChildProcess
from .logs import LogRelay
from .timing import IntervalTimer

_STACK_TIMEOUT_SECONDS = 1.0
_STACK_SIGNAL_INTERVAL_SECONDS = 0.1


@dataclass
class RankHandle:
    world: World
    files: RankFiles
    child: ChildProcess
    start_time: float
    relay: LogRelay
    result: ProcessResult | None = None
    stack_location: StackLocation | None = None
    is_stopped: bool = False
    collectives: dict[str, int] = field(default_factory=dict)
    _is_killed: bool = False
    _handled_exception_result: ProcessResult | None = None

    @property
    def stack_dump(self) -> str:
        return find_main_thread_dump(self.files.read_stack_dumps())

    def mark_stopped(self) -> None:
        """Record that the supervisor is stopping this rank, so that its later errors are not reported as causes."""
        self.is_stopped, self._handled_exception_result = True, self.files.read_result(is_handling=True)

    def collect_result(self, now: float) -> bool:
        """Read the rank's result if it has finished. Return whether the result is new."""
        if self.result is not None:
            return self._check_exit(now)
        exit_code = self.child.exit_code  # Read first: the rank writes its result before it exits.
        result = self.files.read_result()
        if result is None:
            if exit_code is None:
                return False
            crash_dump = self.files.read_crash_dump()
            result = replace(
                make_exit_result(exit_code, crash_dump),
                stack_location=find_stack_location(parse_dump(crash_dump)),
                end_time=now,
            )
        if result.failure_role is not FailureRole.NONE:
            was_aborted = result.kind is ResultKind.DIED and exit_code == -signal.SIGABRT
            result = self.relay.get_diagnostics(self.world.rank).annotate_result(result, was_aborted)
        if self.is_stopped:
            result = replace(
                self._handled_exception_result or self._make_stopped_result(result), end_time=result.end_time
            )
        else:  # The count is up to 0.5 s old, so a rank that has returned would appear to lag.
            self.collectives = {} if result.kind is ResultKind.RETURNED else self.files.read_collectives()
        self.result = result
        self._check_exit(now)
        return True

    def _check_exit(self, now: float) -> bool:
        """A rank that has returned fails if its process does, because a thread may still have been writing."""
        if self._is_killed or not (self.child.exit_code and self.result and self.result.kind is ResultKind.RETURNED):
            return False
        result = make_exit_result(self.child.exit_code, self.files.read_crash_dump(), has_returned=True)
        result = self.relay.get_diagnostics(self.world.rank).annotate_result(
            result, self.child.exit_code == -signal.SIGABRT
        )
        self.result = replace(result, end_time=now)
        return True

    def record_kill(self, exit_timeout: float | None, keeps_result: bool) -> None:
        """Call this before the supervisor kills the rank. `exit_timeout` is None if the round is being stopped."""
        self._is_killed = True
        if keeps_result or not self.result:
            return
        summary = (
            f"returned, but its threads or exit handlers still ran {exit_timeout or 0:g} s later, and were killed. "
            "Wait for them in the task, or make the threads daemons."
        )
        failure = ProcessResult(ResultKind.DIED, FailureRole.ROOT_CAUSE, summary)
        result = ProcessResult(ResultKind.STOPPED) if exit_timeout is None else failure
        self.result = replace(result, end_time=self.result.end_time)

    def _make_stopped_result(self, result: ProcessResult) -> ProcessResult:
        """An error during shutdown, such as a failed save, is listed in the message but is not the root cause."""
        has_raised = (
            result.kind is not ResultKind.DIED and result.detail and result.failure_role is not FailureRole.SECONDARY
        )
        summary = f"raised, while it was being stopped, {result.detail.strip().splitlines()[-1]}" if has_raised else ""
        return ProcessResult(
            ResultKind.STOPPED, summary=summary, stack_location=self.stack_location or result.stack_location
        )


def collect_stack_locations(ranks: Sequence[RankHandle]) -> None:
    """Ask the live ranks for their stacks, and set their `stack_location` and `collectives`."""
    live_ranks = pending = [rank for rank in ranks if rank.result is None and rank.child.exit_code is None]
    for rank in live_ranks:
        rank.files.clear_stack_dumps()
    start_time = time.monotonic()
    signal_timer = IntervalTimer(start_time, _STACK_SIGNAL_INTERVAL_SECONDS)
    while pending and (now := time.monotonic()) < start_time + _STACK_TIMEOUT_SECONDS:
        # The signal is repeated, because another thread receives it while the main thread blocks signals, as it does to
        # start a thread or a process.
        if signal_timer.is_due(now):
            for rank in pending:
                if not rank.stack_dump:
                    rank.child.signal(STACK_SIGNAL)
        time.sleep(0.01)
        # A rank that has just left the task function is about to write a result, which says more than its stack.
        pending = [rank for rank in pending if not is_in_task(rank.stack_dump) and not rank.files.read_result()]
    for rank in live_ranks:
        rank.stack_location = find_stack_location(parse_dump(rank.stack_dump))
        rank.collectives = rank.files.read_collectives()
