"""`TrainingLoop`: what `Checkpoints.steps` and `Checkpoints.epochs` do around the user's code."""

import itertools
import weakref
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel

from ..digests import hash_value
from ..loaders import generators
from ..loaders.cursor import DataCursor
from ..loaders.description import Difference, describe_loader
from ..loaders.inspection import hash_dataset
from ..rank_context import get_rank_context
from ..report.recorder import get_recorder
from ..serialization import JsonModel, json_field
from . import loader_checks
from .accumulation import AccumulationTracker, GradientsEntry
from .group import CheckpointGroup
from .identity import Access, is_in_job
from .loop_sync import LoopSynchronizer
from .restoration import RANK_POSITION_KEY, SHARED_POSITION_KEY, LoadOptions, Restoration, load_checkpoint
from .save_scheduler import SaveScheduler
from .snapshot import Snapshot
from .state_entries import StateEntry, ValueEntry, is_data_parallel
from .training_state import TrainingState

_END = object()


@dataclass(frozen=True)
class StepOptions:
    save_interval: int | float | None
    same_samples: bool
    max_steps: int | None


@dataclass
class _Progress(JsonModel):
    """It is stored with the position that all ranks share."""

    epoch: int | None = json_field("epoch", default=None)  # None unless `epochs` has yielded one.
    is_epoch_done: bool = json_field("done", default=False)  # Whether the code at the epoch's end has run.
    is_stopped: bool = json_field("stopped", default=False)  # Whether the loop has ended before its last batch.


class _Outcome(IntFlag):
    CHANGED = auto()  # The loop has taken a step or run an epoch.
    BROKE = auto()
    INTERRUPTED = auto()  # The `break` may be a reaction to SIGTERM.


class TrainingLoop:
    """Checkpoints are taken between batches. With `epochs`, they are also taken just before an epoch's first batch.

    None is taken between an epoch's last batch and that point. The code at the epoch's end is therefore either in a
    checkpoint or runs after the resume, and the code at its start is in the checkpoint and is undone when it repeats.
    """

    def __init__(self, state: TrainingState, restores_random_state: bool, has_with_block: bool) -> None:
        self._state, self._manager = state, state.manager
        self._restores_random_state, self._has_with_block = restores_random_state, has_with_block
        self._resources, self._generators = ExitStack(), list[weakref.ref[Generator[Any]]]()
        self._step, self._progress = 0, _Progress()
        self._epoch_count: int | None = None
        self._max_steps: int | None = None
        self._cursor: DataCursor | None = None
        self._restoration: Restoration | None = None  # It is kept until a cursor has taken over its position.
        self._is_restoration_partial = self._repeats_epoch_start = False
        self._epoch_start: dict[str, Any] = {}  # What the code at the epoch's start began with.
        self._has_loader_varied = False
        self._first_step, self._has_ended_epoch = 0, False  # Of this call.
        self._outcome = _Outcome(0)
        self._batch_digests: dict[str, str] = {}  # Only for a trace.
        self._deferred_error: Exception | None = None  # It occurred where Python would have ignored it.
        self._final_snapshot: Snapshot | None = None  # The state at a `break`.
        self.has_started = self._is_open = self._is_in_batch = self._is_batch_unused = False
        self._awaits_exit = False  # Whether the last checkpoint is left to the end of the `with` block.
        self._was_stop_expected = self._has_saved_after_break = False
        self._current_epoch, self._could_save_in_epoch = 0, False
        self._first_batch_group: CheckpointGroup | None = None  # If set, the ranks compare their first batches.
        self.is_in_epoch = self.has_epoch_steps = False  # Within the body of `epochs`, and after its `steps` call.

    @property
    def step(self) -> int:
        return self._step

    def track[T](self, generator: Generator[T]) -> Generator[T]:
        """A `break` closes a generator only if nothing else, such as a progress bar, refers to it."""
        self._generators = [*self._generators[:1], weakref.ref(generator)]
        return generator

    def iterate_all_steps(
        self, loader: Any, epoch_count: int | None, options: StepOptions
    ) -> Generator[tuple[int, Any]]:
        self._epoch_count, self._max_steps = epoch_count, options.max_steps
        cursor = self._create_cursor(loader)
        with self._run():
            restoration = self._load(
                lambda stored: cursor.list_differences(stored.rank_position, stored.world_size_ratio)
            )
            if restoration:
                restoration.restore()
            self._manager.output_files.restore()
            self._progress, self._epoch_start = _Progress(is_stopped=self._progress.is_stopped), {}  # Of `epochs`.
            self._open_resources()
            # A training that has ended needs no position, which may not be valid at this world size.
            if not (restoration and not restoration.is_same_world_size and self._has_ended):
                self._use_cursor(cursor, options)
            self._sync.begin_epoch(may_save=False)
            for epoch in itertools.islice(itertools.count(), cursor.position.epoch, epoch_count):
                if self._has_ended:
                    break
                first_step, is_resumed = self._step, cursor.is_resuming
                yield from self._iterate_batches(cursor.iterate_epoch(epoch))
                if epoch_count is None and self._step == first_step and not is_resumed:  # The loader is empty.
                    break

    def iterate_epochs(self, epoch_count: int, max_steps: int | None) -> Generator[int]:
        self._epoch_count, self._max_steps = epoch_count, max_steps
        with self._run():
            first_epoch = self._resume_epochs(self._load(lambda _: []))
            self._manager.output_files.restore()
            is_repeated = self._is_restoration_partial and first_epoch < epoch_count and not self._has_ended
            self._repeats_epoch_start = all(self._manager.group.run_on_all_ranks(lambda: is_repeated))
            self._open_resources()
            for epoch in range(first_epoch, epoch_count):
                if self._has_ended:
                    break
                if not self._is_restoration_partial:
                    group_counts = [len(optimizer.param_groups) for optimizer in self._state.optimizers]
                    self._epoch_start = {"random": generators.get_global_state(), "groups": group_counts}
                self._current_epoch, self.is_in_epoch, self.has_epoch_steps = epoch, True, False
                yield epoch
                self._end_epoch(epoch)

    def iterate_epoch_steps(self, loader: Any, options: StepOptions) -> Generator[tuple[int, Any]]:
        try:
            self._max_steps = self._max_steps if options.max_steps is None else options.max_steps
            self._state.begin_steps()
            self._complete_restoration()
            self._end_epoch_start()
            is_first = self._cursor is None
            self._use_cursor(self._select_cursor(loader), options)
            self._progress, self._is_batch_unused = _Progress(self._current_epoch), False
            batches = self._get_cursor().iterate_epoch(self._current_epoch)
            # A stream may continue one iterator over all epochs, which a checkpoint before its first batch would hide.
            is_postponed = is_first or (self._get_cursor().is_replayed and self._could_save_in_epoch)
            self._sync.begin_epoch(may_save=self._accumulation.end_batch(is_real_batch=False) and not is_postponed)
            self._could_save_in_epoch = False
            yield from self._iterate_batches(batches)
            self._sync.leave_epoch(allows_saves=True)
            self._sync.join(allows_saves=True)
        except GeneratorExit:
            if self._is_open:
                self._leave_batch()
                self._was_stop_expected = _is_job_stopping()
                self._sync.leave_epoch()
            raise
        except BaseException:
            self._close_resources()
            raise

    @contextmanager
    def _run(self) -> Iterator[None]:
        try:
            yield
            self._finish()
        except GeneratorExit:  # After a `break`, a `return` or an exception. Only the `with` block can tell which.
            try:
                if self._is_open:
                    self._stop_early()
            except Exception as error:
                self._deferred_error = error
                self._close_resources()
            raise
        except BaseException:
            self._close_resources()
            raise

    def _load(self, list_data_differences: Any) -> Restoration | None:
        self._manager.claim(Access.START)
        self._manager.acquire_lease()
        options = LoadOptions(self._restores_random_state, has_loop=True, list_data_differences=list_data_differences)
        if restoration := load_checkpoint(self._state, options):
            rank_state = restoration.rank_position.get("loop", {})
            self._step = (
                rank_state.get("step", restoration.step) if restoration.is_same_world_size else restoration.step
            )
            self._epoch_start, self._has_loader_varied = rank_state.get("start", {}), rank_state.get("varied", False)
            self._progress = _Progress.from_dict(restoration.shared_position.get("loop", {}))
            self._progress.is_stopped &= restoration.is_same_execution
        self._restoration, self._first_step = restoration, self._step
        return restoration

    def _resume_epochs(self, restoration: Restoration | None) -> int:
        """Restore the state, and return the first epoch to yield."""
        if restoration is None:
            return 0
        progress, position = self._progress, restoration.shared_position
        if progress.epoch is None and self._step and "epoch" not in position:
            raise ValueError(
                f"The checkpoint {self._manager.loaded_path} has a step but no epoch, because `save` wrote it. "
                "Continue it with `steps(loader, epochs=...)`, or use a new `name`."
            )
        if progress.epoch is None:  # `steps` alone has written it, or it is from before the first epoch.
            is_complete = position.get("exhausted") or position.get("batches", 0) == position.get("length")
            progress.epoch, progress.is_epoch_done = position.get("epoch", 0), bool(is_complete)
        if progress.is_epoch_done or not self._epoch_start:
            restoration.restore()
        else:
            restoration.restore_for_epoch_start(self._epoch_start["random"], self._epoch_start["groups"])
            self._is_restoration_partial = True
        return progress.epoch + progress.is_epoch_done

    def _complete_restoration(self) -> None:
        if self._is_restoration_partial and self._restoration:
            self._is_restoration_partial = False
            self._restoration.complete()

    def _end_epoch_start(self) -> None:
        """If the code at the epoch's start has run a second time, undo what it has written to the output files."""
        is_repeated, self._repeats_epoch_start = self._repeats_epoch_start, False
        if is_repeated:
            self._manager.wait()
            self._manager.output_files.restore()
        else:
            self._manager.output_files.record_start()

    def _open_resources(self) -> None:
        state, manager, resources = self._state, self._manager, self._resources
        loop = weakref.proxy(self)  # A reference cycle would keep the model and the loader's workers alive.
        self._scheduler = resources.enter_context(
            SaveScheduler(manager, None, self._step, lambda _, wait: loop._save(wait))
        )
        self._accumulation = resources.enter_context(
            AccumulationTracker(state.list_all_optimizers().values(), state.model)
        )
        own_groups = [manager.group.process_group, self._scheduler.reducer.group]
        self._sync = LoopSynchronizer(self._scheduler, own_groups, manager.writer_id, lambda: loop._step)
        self._is_open = self.has_started = True
        if is_in_job():
            get_rank_context().cleanups.callback(self._sync.close)

    def _close_resources(self) -> None:
        if self._is_open:
            self._sync.close()
        self._is_open = self._awaits_exit = self.is_in_epoch = False
        self._final_snapshot = None
        self._resources.close()
        get_recorder().end_loop()

    def _create_cursor(self, loader: Any) -> DataCursor:
        is_in_extras = any(value is loader for value in self._state.extras.values())
        return DataCursor(loader, self._manager.accepted_changes, is_saved_elsewhere=is_in_extras)

    def _get_cursor(self) -> DataCursor:
        assert self._cursor is not None
        return self._cursor

    def _select_cursor(self, loader: Any) -> DataCursor:
        """Each epoch may have its own loader, so one is compared with the checkpoint's only within an epoch."""
        previous, restoration = self._cursor, self._restoration
        previous_description = previous and previous.description
        if previous and previous.source is loader:
            cursor, previous.description = previous, describe_loader(previous.loader)
        else:
            cursor = self._create_cursor(loader)
        if previous_description:
            self._has_loader_varied |= bool(cursor.description.list_differences(previous_description, 1))
        if restoration and not (
            self._progress.is_epoch_done and (self._has_loader_varied or restoration.is_same_execution)
        ):
            restoration.reject_differences(
                cursor.list_differences(restoration.rank_position, restoration.world_size_ratio)
            )
        return cursor

    def _use_cursor(self, cursor: DataCursor, options: StepOptions) -> None:
        restoration, is_first = self._restoration, self._cursor is None
        if restoration and "epoch" in restoration.shared_position:
            cursor.resume(restoration.shared_position, restoration.rank_position, restoration.is_same_world_size)
        elif restoration and self._step:
            cursor.resume_at_step(self._step)
        self._cursor, self._scheduler.interval = cursor, options.save_interval
        if not self._is_at_limit:
            self._restoration = None
        self._first_batch_group = None
        if is_first and not (self._step or restoration) and self._manager.group.size > 1:
            self._manager.wait_for_group()
            trains_together = bool(self._state.optimizers) and is_data_parallel(self._state.model)
            if trains_together and self._max_steps is None:
                loader_checks.validate_lengths(cursor.position.loader_length, self._manager.group)
            if not (options.same_samples or loader_checks.validate_sampler(cursor.loader, self._manager.group)):
                self._first_batch_group = self._manager.group

    @property
    def _is_at_limit(self) -> bool:
        return self._max_steps is not None and self._step >= self._max_steps

    @property
    def _has_ended(self) -> bool:
        return self._progress.is_stopped or self._is_at_limit

    def _iterate_batches(self, batches: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        cursor, recorder, trace = self._get_cursor(), get_recorder(), self._manager.trace
        batches, self._first_batch_group = loader_checks.validate_first_batch(batches, self._first_batch_group), None
        last_steps = [
            self._max_steps,
            cursor.get_last_step(self._step, self._epoch_count) if self._epoch_count else None,
        ]
        recorder.begin_loop(
            self._step, last_step := min((step for step in last_steps if step is not None), default=None)
        )
        if self.is_in_epoch and (remaining_count := cursor.count_remaining_batches()) is not None:
            last_step = min(self._step + remaining_count, self._max_steps or self._step + remaining_count)
        while not self._is_at_limit and (batch := next(batches, _END)) is not _END:
            self._step, self._is_in_batch = self._step + 1, True
            self._batch_digests = {"the batch": f"#{hash_value(batch)}"} if trace else {}
            yield self._step, batch
            self._is_in_batch, batch = False, None
            recorder.record_step(self._step)
            if trace:
                self._state.record_trace(self._step, self._batch_digests)
            # After the last step comes another checkpoint anyway.
            may_save = self._accumulation.end_batch() and self._step != last_step
            self._could_save_in_epoch |= may_save
            self._sync.end_step(may_save)
        recorder.end_loop()

    def _leave_batch(self) -> None:
        """A batch that the loop has left before training on it does not count."""
        if self._is_in_batch and self._accumulation.is_batch_unused:
            self._step, self._is_batch_unused = self._step - 1, True
        elif self._is_in_batch:
            self._state.record_trace(self._step, self._batch_digests)
        self._is_in_batch = False
        get_recorder().end_loop()

    def _close_generators(self, first_index: int) -> None:
        for reference in reversed(self._generators[first_index:]):
            if (generator := reference()) is not None:
                generator.close()

    def _end_epoch(self, epoch: int) -> None:
        self._close_generators(1)
        if not self._is_open:
            raise RuntimeError("`steps` has raised an exception, so `epochs` cannot continue.")
        if self._was_stop_expected:  # The `break` may have been a reaction, and the epoch's rest must not be skipped.
            get_rank_context().sigterm.raise_terminated()
        self.is_in_epoch, has_steps = False, self._progress.epoch == epoch and self.has_epoch_steps
        self._sync.join(allows_saves=False)
        self._state.end_epoch()
        if has_steps and self._is_at_limit and self._restoration:
            # The checkpoint already had the effects of this epoch's code.
            self._is_restoration_partial = True
            return
        self._complete_restoration()
        self._has_ended_epoch = True
        cursor = self._cursor if has_steps else None
        if cursor and self._is_at_limit and cursor.count_remaining_batches() != 0:
            self._progress.is_stopped = True
            return
        self._progress, self._is_batch_unused = _Progress(epoch, is_epoch_done=True), False
        if cursor:
            cursor.position.is_exhausted = True
        else:
            self._scheduler.mark_changed()
            self._sync.begin_epoch(may_save=self._accumulation.end_batch(is_real_batch=False))
            self._sync.leave_epoch()
            self._sync.join(allows_saves=False)

    def _finish(self) -> None:
        """Save after the last step. If another rank has used `break`, it can join that save only at its `with` exit."""
        self._complete_restoration()
        self._leave_loop(allows_saves := self._progress.epoch is None)
        self._sync.join(allows_saves)
        outcome = _Outcome(self._sync.final_flags)
        if _Outcome.BROKE in outcome:
            return self._defer_final_save()
        self._reject_foreign_result(outcome)
        self._scheduler.finish(self._step, is_changed=_Outcome.CHANGED in outcome)
        if _Outcome.CHANGED not in outcome:  # The code around an epoch without steps may have run again.
            self._manager.output_files.restore()
        self._close_resources()

    def _leave_loop(self, allows_saves: bool) -> None:
        self._outcome |= _Outcome.CHANGED * (self._step != self._first_step or self._has_ended_epoch)
        self._sync.leave_loop(self._outcome, allows_saves)

    def _reject_foreign_result(self, outcome: _Outcome) -> None:
        if _Outcome.CHANGED not in outcome:
            self._manager.reject_reused_name()
            self._manager.reject_foreign_result(self._list_exceeded_limits())

    def _list_exceeded_limits(self) -> list[Difference]:
        position = self._cursor.position if self._cursor and self._progress.epoch is None else None
        started_count = (
            position.epoch + bool(position.batch_count or position.is_exhausted)
            if position
            else (self._progress.epoch or 0) + 1
        )
        limits = (("epochs", started_count, self._epoch_count), ("max_steps", self._step, self._max_steps))
        return [
            Difference(name, f"{name} is {limit}, and it has reached {value}")
            for name, value, limit in limits
            if limit is not None and value > limit
        ]

    def _stop_early(self) -> None:
        self._close_generators(1)
        self._leave_batch()
        self._complete_restoration()
        progress, cursor = self._progress, self._cursor
        if self.is_in_epoch and self.has_epoch_steps and cursor and cursor.position.is_exhausted:
            progress.is_epoch_done = True
        # The `break` may be a reaction to SIGTERM, so the next round must decide again. It can do so from this state
        # only after `should_stop()`, and only if no code between epochs has run.
        self._was_stop_expected = _is_job_stopping()
        is_resumable = get_rank_context().is_stop_agreed and not self.is_in_epoch
        progress.is_stopped, self.is_in_epoch = not self._was_stop_expected, False
        self._outcome |= _Outcome.BROKE | _Outcome.INTERRUPTED * (self._was_stop_expected and not is_resumable)
        self._leave_loop(allows_saves=False)
        self._defer_final_save()

    def _defer_final_save(self) -> None:
        """Copy the state now, because the code after the loop runs again after a restart."""
        self._awaits_exit, manager = True, self._manager
        if not self._has_with_block:
            self._resources.close()
            get_rank_context().background_waits.add(self._wait_for_other_ranks)
            return
        # An error is raised again if the `with` block ends without another.
        with self._sync.delay_departure(), suppress(Exception):
            manager.saves.wait_without_raising(includes_upload=not manager.stager.retains_snapshots)
            manager.output_files.capture_at_loop_exit(manager.writer_id, manager.sequence_number)
            # FSDP1's `state_dict` is a collective, and this rank may be alone in raising an exception.
            if not any(isinstance(module, FullyShardedDataParallel) for module in self._state.model.modules()):
                manager.stager.make_room_for_private_copies()
                (snapshot := self._state.take_snapshot(self._list_entries())).copy_tensors()
                self._final_snapshot = snapshot

    def _wait_for_other_ranks(self) -> None:
        get_rank_context().background_waits.discard(self._wait_for_other_ranks)
        with suppress(RuntimeError):  # The user may have destroyed the process group.
            self._sync.join(allows_saves=False)
        self._close_resources()

    def close(self, is_clean_exit: bool) -> None:
        """The `with` block has ended."""
        output_files = self._manager.output_files
        try:
            if is_clean_exit:
                self._close_generators(0)
            if is_clean_exit and self._deferred_error:
                raise self._deferred_error
            if is_clean_exit and self._awaits_exit:
                is_resumable = _Outcome.INTERRUPTED not in self._outcome and not self._has_saved_after_break
                is_resumable &= not output_files.end_code_after_loop()
                self._sync.join(allows_saves=is_resumable and self._progress.epoch is None)
                self._reject_foreign_result(outcome := _Outcome(self._sync.final_flags))
                is_saved = _Outcome.INTERRUPTED not in outcome and not self._has_saved_after_break
                self._scheduler.finish(self._step, is_changed=is_saved, may_stop=not self._was_stop_expected)
            elif is_clean_exit and output_files.is_restored_late and self._manager.has_loaded_own_checkpoint:
                self._manager.wait()
                output_files.restore()
        finally:
            self._close_resources()

    def save_on_request(self, step: int, wait: bool) -> None:
        """Handle the user's call of `save`."""
        if self.is_in_epoch and not self._is_in_batch:  # Only a part of the code between two epochs has run.
            return self._scheduler.request_save()
        self._final_snapshot, self._has_saved_after_break = None, self._awaits_exit
        self._manager.output_files.end_code_after_loop()
        self._state.save(step, self._list_entries(), wait)

    def _save(self, wait: bool) -> None:
        snapshot = self._final_snapshot
        self._state.save(self._step, [] if snapshot else self._list_entries(), wait, snapshot)

    def _list_entries(self) -> list[StateEntry]:
        is_batch_unused = self._is_in_batch and self._accumulation.is_batch_unused
        if self._cursor:
            shared_state, rank_state = self._cursor.get_state(
                excludes_latest_batch=is_batch_unused or self._is_batch_unused
            )
            if self._progress.epoch is not None and self._state.extras:
                # The dataset may be in `extras`, and a resumed `epochs` sees it only after restoring them.
                rank_state["data"]["dataset"].append(hash_dataset(self._cursor.loader))
        elif self._restoration:
            shared_state, rank_state = self._restoration.shared_position, self._restoration.rank_position
        else:
            shared_state, rank_state = {}, {}
        own_state = {
            "step": self._step - is_batch_unused,
            "start": self._epoch_start,
            "varied": self._has_loader_varied,
        }
        optimizers = self._state.list_all_optimizers().values()
        return [
            ValueEntry(SHARED_POSITION_KEY, shared_state | {"loop": self._progress.to_dict()}),
            ValueEntry(RANK_POSITION_KEY, rank_state | {"loop": own_state}),
            GradientsEntry(optimizers, self._state.model, self._accumulation.list_pending_parameters()),
        ]


def _is_job_stopping() -> bool:
    context = get_rank_context()
    return context.sigterm.received or context.is_stop_agreed
