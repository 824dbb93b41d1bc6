"""Keeps the ranks' saves in step although they may leave a loop after different numbers of batches.

All ranks make the same sequence of calls to the `SaveScheduler`: for each epoch a blocking one, then one for each
batch of the rank with the most, and at the end one blocking call in which no rank continues. A rank that has left
makes its calls in a thread, because after a `break` its main thread runs the user's code.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from ..api.pending_collectives import count_collectives
from ..log import log
from ..rank_context import get_rank_context
from .save_scheduler import SaveScheduler

_POLL_SECONDS = 0.5
_WHOLE_LOOP = -1  # In place of an epoch's number.


class LoopSynchronizer:
    def __init__(
        self, scheduler: SaveScheduler, own_groups: list[Any], token: str, get_step: Callable[[], int]
    ) -> None:
        """Collectives on `own_groups` are the plugin's. `token` is unique to this loop and equal in all ranks."""
        self._scheduler, self._has_peers = scheduler, scheduler.group.size > 1
        self._tick = 0  # The step of the rank with the most batches.
        self._epoch_number, self._is_in_epoch = 0, False
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._allows_saves = self._is_closed = False
        self._monitor = _DepartureMonitor(own_groups, token, get_step) if self._has_peers else None
        self._get_step = get_step
        self.final_flags = 0  # After `leave_loop` and `join`: the bitwise OR of what all ranks passed.

    def begin_epoch(self, may_save: bool, is_continuing: bool = True) -> bool:
        """Return whether any rank continues."""
        scheduler = self._scheduler
        self._tick = scheduler.reducer.reduce_now(self._get_step(), "MAX")
        # A rank that has resumed as finished has not been given the interval.
        step_interval = scheduler.reducer.reduce_now(
            scheduler.interval if type(scheduler.interval) is int else 0, "MAX"
        )
        scheduler.interval = step_interval or scheduler.interval
        is_due = scheduler.should_save(self._tick, is_continuing, is_blocking=True)
        if not scheduler.has_active_rank:
            return False
        if self._epoch_number:
            scheduler.mark_changed()  # By the code between the epochs.
        if is_due:
            scheduler.save_and_maybe_stop(self._tick, may_save, is_continuing)
        self._epoch_number += 1
        if is_continuing:
            self._is_in_epoch = True
        if self._monitor and is_continuing:
            self._monitor.enter(self._epoch_number)
        return True

    def end_step(self, may_save: bool) -> None:
        self._tick += 1
        if self._scheduler.should_save(self._tick):
            self._scheduler.save_and_maybe_stop(self._tick, may_save)

    def leave_epoch(self, allows_saves: bool = False) -> None:
        """This does not block. Only `leave_loop` may precede the next `join`, and nothing with `allows_saves`."""
        self._allows_saves = allows_saves
        if self._is_in_epoch and self._monitor:
            self._monitor.leave(self._epoch_number)
            self._run_in_background(self._follow_epoch)
        self._is_in_epoch = False

    def leave_loop(self, flags: int, allows_saves: bool = False) -> None:
        """This does not block either."""

        def follow_loop() -> None:
            while not self._is_closed and self.begin_epoch(may_save=False, is_continuing=False):
                self._follow_epoch()
            self.final_flags = self._scheduler.reducer.reduce_now(flags)
            self.close()

        self.leave_epoch(allows_saves)
        if self._monitor:
            self._monitor.leave(_WHOLE_LOOP)
            self._run_in_background(follow_loop)
        else:
            self.final_flags = flags

    def _follow_epoch(self) -> None:
        while not self._is_closed:
            self._tick += 1
            is_due = self._scheduler.should_save(self._tick, is_active=False)
            if not self._scheduler.has_active_rank:
                return
            if is_due:
                self._scheduler.save_and_maybe_stop(self._tick, self._allows_saves, is_active=False)

    def _run_in_background(self, function: Callable[[], None]) -> None:
        def run(previous_thread: threading.Thread | None) -> None:
            try:
                if previous_thread:
                    previous_thread.join()
                if not (self._error or self._is_closed):
                    function()
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=run, args=(self._thread,), name="flyte-pytorch-loop", daemon=True)
        self._thread.start()

    def join(self, allows_saves: bool) -> None:
        """Wait until all ranks have left. With `allows_saves`, this rank's state is part of their checkpoints."""
        if not (self._thread and self._monitor):
            return
        self._allows_saves, self._monitor.is_main_thread_waiting = allows_saves, True
        try:
            while self._thread.is_alive() and not self._monitor.conflict:
                self._thread.join(_POLL_SECONDS / 5)
        finally:
            self._allows_saves = self._monitor.is_main_thread_waiting = False
        if error := self._monitor.conflict or self._error:
            raise error

    @contextmanager
    def delay_departure(self) -> Iterator[None]:
        """The rank may have left with an exception, which must be reported before any conflict that it causes."""
        if self._monitor:
            self._monitor.is_departure_delayed = True
        try:
            yield
        finally:
            if self._monitor:
                self._monitor.is_departure_delayed = False

    def close(self) -> None:
        self._is_closed = True
        if self._monitor:
            self._monitor.close()


class _DepartureMonitor:
    """Fails the job if a rank starts a collective in the loop that a rank which has left can never join.

    Both main threads may be blocked then, so threads find this out through the default group's store.
    """

    def __init__(self, own_groups: list[Any], token: str, get_step: Callable[[], int]) -> None:
        self._store: Any = dist.PrefixStore(f"flyte/loop/{token}", dist.distributed_c10d._get_default_store())
        self._own_names, self._rank, self._get_step = (
            {group.group_name for group in own_groups},
            dist.get_rank(),
            get_step,
        )
        self._scopes = {_WHOLE_LOOP}  # What this rank is still in.
        self._departure: dict[str, Any] | None = None
        self._context, self._is_closed = get_rank_context(), threading.Event()
        self.conflict: Exception | None = None
        self.is_main_thread_waiting = self.is_departure_delayed = False
        threading.Thread(target=self._run, name="flyte-pytorch-departures", daemon=True).start()

    def enter(self, epoch_number: int) -> None:
        self._scopes, self._departure = {_WHOLE_LOOP, epoch_number}, None

    def leave(self, scope: int) -> None:
        self._scopes = set() if scope == _WHOLE_LOOP else {_WHOLE_LOOP}
        self._departure = {
            "scope": scope,
            "rank": self._rank,
            "step": self._get_step(),
            "counts": self._count_collectives(),
        }

    def close(self) -> None:
        self._is_closed.set()
        if self._context.background_error is self.conflict:
            self._context.background_error = None

    def _count_collectives(self) -> dict[str, int]:
        return {
            f"{name} {rank}": count
            for (name, rank), count in count_collectives().items()
            if name not in self._own_names
        }

    def _run(self) -> None:
        seen_departure = published_departure = None
        with suppress(RuntimeError, ReferenceError):  # The store or the loop is gone.
            while not self._is_closed.wait(_POLL_SECONDS):
                departure = None if self.is_departure_delayed else self._departure
                # Ranks with even data leave at almost the same time, and publish nothing.
                if departure is seen_departure and departure is not published_departure and departure:
                    self._store.append("departures", json.dumps(published_departure := departure) + "\n")
                seen_departure = departure
                if self._store.check(["departures"]):
                    self._compare_with_departures()
                    if departure and self._store.check(["conflict"]):
                        return self._report_conflict(self._store.get("conflict").decode())

    def _compare_with_departures(self) -> None:
        departures = list(map(json.loads, self._store.get("departures").splitlines()))
        counts, step = self._count_collectives(), self._get_step()
        for departure in departures:  # `_scopes` is read after the counts, because this rank may be leaving too.
            has_extra_collective = any(counts.get(group, 0) > count for group, count in departure["counts"].items())
            if has_extra_collective and departure["scope"] in self._scopes:
                self._store.set(
                    "conflict",
                    f"The ranks take different numbers of steps. Rank {departure['rank']} has left the loop after "
                    f"{departure['step']}, but rank {self._rank} has started a collective in step {step}, and would "
                    "wait for it forever. Give all ranks equally many batches, pass `max_steps`, or `break` in all "
                    "ranks at the same step.",
                )
                return

    def _report_conflict(self, message: str) -> None:
        self.conflict = ValueError(message)
        if not (self.is_main_thread_waiting or self._is_closed.is_set()):
            log.error("%s", message)
            self._context.background_error = self.conflict
