"""Decides, identically in all ranks, after which step to save and when to stop."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta

from .. import validation
from ..rank_context import get_rank_context
from .group import CheckpointGroup
from .manager import CheckpointManager

type SaveEvery = int | str | timedelta | None

_STOP_FLAG, _SAVE_FLAG, _ACTIVE_FLAG, _VETO_FLAG, _WRITING_FLAG = 1, 2, 4, 8, 16


def parse_save_interval(save_every: SaveEvery) -> int | float | None:
    """Return an int for a number of steps, a float for seconds, or None for the default interval."""
    if isinstance(save_every, timedelta):
        return validation.parse_seconds("save_every", save_every)
    return (
        None
        if save_every is None
        else validation.parse_int("save_every", save_every, 1, alternatives=", or a timedelta")
    )


class SaveScheduler(ExitStack):
    """While this context manager is open, SIGTERM is deferred until the state has been saved.

    All ranks make the same calls with the same `step`. A rank that has run out of batches is not active.
    """

    def __init__(
        self, manager: CheckpointManager, interval: int | float | None, step: int, save: Callable[[int, bool], None]
    ) -> None:
        """`save` is called with the step and whether to wait for the upload."""
        super().__init__()
        self._manager, self.interval, self._save = manager, interval, save
        self.group = CheckpointGroup()  # A background save uses the manager's.
        self.reducer = self.group.acquire_flag_reducer()
        step = self.reducer.reduce_now(step, "MAX")  # Ranks with uneven data resume at different steps.
        self._requested_flags = self._stale_flags = self._own_flags = 0
        self.has_active_rank = True  # In the reduction that `should_save` has read last.
        self._saved_step: int | None = step  # None if the state has changed without a step, or is only in memory.
        self._last_save_step, self._last_save_time = step, time.monotonic()
        self._start_time, self._start_cpu_time = time.monotonic(), time.thread_time()
        self._sigterm = get_rank_context().sigterm
        self.enter_context(self._sigterm.defer_temporarily())

    def request_save(self) -> None:
        self._own_flags = _SAVE_FLAG

    def mark_changed(self) -> None:
        self._saved_step = None

    def should_save(self, step: int, is_active: bool = True, is_blocking: bool = False) -> bool:
        """Call this after every step. Once it returns True, it keeps doing so until a save has been made.

        Without `is_blocking`, it reads what the other ranks passed to the previous call.
        """
        is_timer_due = self.group.rank == 0 and self._has_interval_elapsed()
        local_flags = _STOP_FLAG * self._sigterm.defer() | _SAVE_FLAG * is_timer_due | _ACTIVE_FLAG * is_active
        reduced_flags = self.reducer.reduce_flags(local_flags | self._own_flags) & ~self._stale_flags
        if is_blocking:
            reduced_flags = reduced_flags & ~_ACTIVE_FLAG | self.reducer.wait_for_flags()
        self._requested_flags |= reduced_flags & (_STOP_FLAG | _SAVE_FLAG)
        self._stale_flags, self.has_active_rank = 0, bool(reduced_flags & _ACTIVE_FLAG)
        is_step_due = isinstance(self.interval, int) and step // self.interval > self._last_save_step // self.interval
        trace = self._manager.trace
        return bool(self._requested_flags or is_step_due or (trace and trace.is_kill_due(step)))

    def save_and_maybe_stop(self, step: int, may_save: bool, is_active: bool = True) -> None:
        """Save if `may_save` is true in every rank. If the job is being stopped, then unwind the task function."""
        is_stop, saves = bool(self._requested_flags & _STOP_FLAG), self._manager.saves
        flags = _VETO_FLAG * (not may_save) | _ACTIVE_FLAG * is_active
        needs_upload = is_stop or bool(self.reducer.reduce_now(self._needs_upload()))
        while True:  # Wait for the previous save, but keep training during an outage of the store.
            pending_flag = _VETO_FLAG if saves.is_in_outage(needs_upload) else _WRITING_FLAG
            reduced_flags = self.reducer.reduce_now(
                flags | pending_flag * (saves.is_busy(needs_upload) and not is_stop)
            )
            if reduced_flags != _ACTIVE_FLAG | _WRITING_FLAG:
                break
            saves.poll(needs_upload)
        if reduced_flags != _ACTIVE_FLAG:
            return
        with self._manager.allow_memory_only_save(not needs_upload):
            self._save_if_changed(step, step != self._saved_step, wait=is_stop)
        if is_stop:
            self._sigterm.raise_terminated()

    def _needs_upload(self) -> bool:
        """Only a save at the default interval may stay in memory."""
        manager = self._manager
        if self.interval is not None or self._own_flags or not manager.can_save_to_memory:
            return True
        return self.group.rank == 0 and self._is_upload_due()

    def _is_upload_due(self) -> bool:
        return not self._manager.saves.is_busy() and self._manager.costs.is_upload_due(self._measure_busy_fraction())

    def _measure_busy_fraction(self) -> float:
        """Return for which fraction of the time the training's thread has computed."""
        cpu_seconds, seconds = time.thread_time() - self._start_cpu_time, time.monotonic() - self._start_time
        return min(max(cpu_seconds / seconds, 0), 1)

    def finish(self, step: int, is_changed: bool | None = None, may_stop: bool = True) -> None:
        """Save after the last step. `is_changed` must be equal in all ranks, and by default follows from `step`.

        A SIGTERM that arrived too late for `should_save` still unwinds the task function.
        """
        self._save_if_changed(step, step != self._saved_step if is_changed is None else is_changed, wait=True)
        self.close()
        has_received_sigterm, self.reducer.is_released = self.reducer.reduce_now(self._sigterm.received), True
        if has_received_sigterm and may_stop:
            self._sigterm.raise_terminated()

    def _save_if_changed(self, step: int, is_changed: bool, wait: bool) -> None:
        if is_changed:
            start_time = time.monotonic()
            self._save(step, wait)
            self._saved_step = None if self._manager.is_only_in_memory else step
            self._last_save_step, self._last_save_time = step, time.monotonic()
            self._manager.costs.record_stall(self._last_save_time - start_time)
        elif wait:
            self._manager.wait()
        # The reduction in flight started before this save.
        self._requested_flags, self._own_flags, self._stale_flags = 0, 0, _SAVE_FLAG * (self.group.size > 1)

    def _has_interval_elapsed(self) -> bool:
        manager, is_retained = self._manager, self.interval is None and self._manager.can_save_to_memory
        if isinstance(self.interval, int) or self._requested_flags or manager.saves.is_busy(not is_retained):
            return False
        seconds = time.monotonic() - self._last_save_time
        if self.interval:
            return seconds >= self.interval
        interval = manager.costs.get_snapshot_interval(self._measure_busy_fraction(), is_retained)
        return seconds >= interval and (is_retained or self._is_upload_due())
