"""`Checkpoints`: saves a training's state, and restores exactly what each rank saved."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, Self

import torch

from .. import validation
from ..rank_context import get_job_context
from ..repository.discovery import make_missing_step_error, parse_step_selector
from .accumulation import AccumulationTracker
from .best import parse_mode, parse_score
from .export import export_safetensors
from .identity import Access
from .loop import StepOptions, TrainingLoop
from .manager import CheckpointManager, validate_step
from .restoration import LoadOptions, load_checkpoint
from .save_scheduler import parse_save_interval
from .training_state import TrainingState

_LOOP_FORM = """
for epoch in checkpoints.epochs(10):
    for step, batch in checkpoints.steps(loader):
        ..."""


class Checkpoints:
    """Saves and resumes a model, its optimizers and the step. Every rank creates one and calls the same methods.

    Args:
        model: A plain, compiled, DDP or FSDP2 module. It may differ between ranks.
        optimizer: One optimizer, or several. Their LR schedulers are found and saved too.
        extras: Any other state, by name: objects with `state_dict` and `load_state_dict`, generators, and plain data.
            `load` updates them in place, and assigns numbers and strings to this dict.
        name: Distinguishes the trainings of one task, such as folds. Only one may have none.
        folder: A path or URL that all nodes can access, instead of the task's own. Later executions resume from it.
        keep: How many complete checkpoints are kept.
        random_state: Whether a load also restores the random generators of Python, NumPy and torch.
        accept_changes: What may differ from the checkpoint, such as `["lr"]`. The error for a difference has its name.

    Example:
        with Checkpoints(model, optimizer) as checkpoints:
            for epoch in checkpoints.epochs(3):
                for step, batch in checkpoints.steps(loader):
                    ...
                validate(model)
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Iterable[torch.optim.Optimizer] = (),
        *,
        extras: dict[str, Any] | None = None,
        name: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        keep: int = 2,
        random_state: bool = True,
        accept_changes: Iterable[str] = (),
    ) -> None:
        if extras is not None and not (isinstance(extras, dict) and all(isinstance(key, str) for key in extras)):
            raise validation.make_value_error(
                "extras", extras, 'a dict with string keys, such as {"schedule": schedule}'
            )
        optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        self._random_state = validation.parse_bool("random_state", random_state)
        self._manager = CheckpointManager(name, folder, keep, accept_changes, [model, *optimizers])
        self._state = TrainingState(model, optimizers, extras, self._manager)
        self._loop: TrainingLoop | None = None
        self._has_with_block = self._has_loaded_selected_step = False
        self._step_tracker: AccumulationTracker | None = None  # After a `load` that a loop of the user's follows.

    def __enter__(self) -> Self:
        self._has_with_block = True
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        tracker, self._step_tracker, self._has_with_block = self._step_tracker, None, False
        try:
            if self._loop:
                self._loop.close(is_clean_exit=exception_type is None)
            if exception_type is None:
                self.wait()
            if exception_type is None and tracker and not (tracker.has_stepped or self._loop):
                self._manager.reject_foreign_result()
        finally:
            if tracker:
                tracker.close()
            self._manager.close(is_clean_exit=sys.exception() is None)

    def epochs(self, count: int, max_steps: int | None = None) -> Iterator[int]:
        """Load the latest checkpoint, and yield each remaining epoch, from 0. Call `steps` once in each.

        The code before and after `steps` affects the saved state exactly once, wherever the job is interrupted.

        Args:
            count: The number of epochs.
            max_steps: The last step. The epoch in which it is reached is the last.
        """
        count, max_steps = validation.parse_int("count", count), _parse_max_steps(max_steps)
        loop = self._begin_loop()
        return loop.track(loop.iterate_epochs(count, max_steps))

    def steps[Batch](
        self,
        loader: Iterable[Batch],
        epochs: int | None = None,
        save_every: int | timedelta | None = None,
        same_samples: bool = False,
        max_steps: int | None = None,
    ) -> Iterator[tuple[int, Batch]]:
        """Load the latest checkpoint, and yield `(step, batch)` for each remaining batch. Steps count from 1.

        It saves in the background between two updates, and at the end. When the job is being stopped, all ranks save
        at the same step and exit the task function. Within `epochs`, it yields the batches of the current epoch.

        Args:
            loader: This rank's batches. Its sampler's epoch is set.
            epochs: The number of passes over `loader`. By default one, or as many as `max_steps` needs.
            save_every: A number of batches, or a duration. By default, saving takes about 1% of the time.
            same_samples: Allow a loader that gives every rank the same samples.
            max_steps: The last step, counted over all epochs.
        """
        epochs = validation.parse_optional_int("epochs", epochs)
        options = StepOptions(
            parse_save_interval(save_every),
            validation.parse_bool("same_samples", same_samples),
            _parse_max_steps(max_steps),
        )
        if self._loop and self._loop.is_in_epoch:
            if self._loop.has_epoch_steps or epochs not in (None, 1):
                raise ValueError(
                    "Within `epochs`, call `steps` once for each epoch, and without its own `epochs`. "
                    "Read any other loader, such as one for validation, with a plain `for` loop."
                )
            self._loop.has_epoch_steps = True
            return self._loop.track(self._loop.iterate_epoch_steps(loader, options))
        if isinstance(loader, Iterator) and (epochs or 0) > 1:
            raise validation.make_value_error(
                "loader", loader, "an iterable that can be read again in each epoch, not an iterator"
            )
        if epochs is None and (max_steps is None or isinstance(loader, Iterator)):
            epochs = 1
        loop = self._begin_loop()
        return loop.track(loop.iterate_all_steps(loader, epochs, options))

    def _begin_loop(self) -> TrainingLoop:
        if self._loop:
            raise ValueError(
                "This `Checkpoints` has already run its loop, and a second one would continue from the end of the "
                f"first. For code between epochs, write:{_LOOP_FORM}\nFor another stage of training, create a "
                "`Checkpoints` with its own `name`."
            )
        if self._has_loaded_selected_step:
            raise ValueError(
                "A loop resumes from the latest checkpoint, so it would undo `load(step=...)`. To start a new training "
                "from those weights, run the loop on another `Checkpoints` with its own `name`."
            )
        self._loop = TrainingLoop(self._state, self._random_state, self._has_with_block)
        return self._loop

    def load(self, required: bool = False, *, step: int | str | None = None) -> int:
        """Load the latest complete checkpoint, whatever world size wrote it. Return its step, or 0 if there is none.

        Args:
            required: Raise `FileNotFoundError` if there is none, so that nothing runs on untrained weights. Such a
                load may read what another `Checkpoints` of the task has saved.
            step: The step of a checkpoint that has been kept, or "best" for that of `save_best`. It must exist.
        """
        state, manager, selector = self._state, self._manager, parse_step_selector(step)
        required = validation.parse_bool("required", required) or selector is not None
        starts_training = bool(state.optimizers) and not required
        if not required:
            manager.claim(Access.START if starts_training else Access.LOAD)
        options = LoadOptions(self._random_state, is_read_only=not starts_training, is_required=required, step=selector)
        restoration = load_checkpoint(state, options)
        self._has_loaded_selected_step = selector is not None
        if restoration is None and required:
            raise make_missing_step_error(manager.repository, None)
        if restoration:
            restoration.restore()
        manager.output_files.restore_once()
        if restoration is None:
            return 0
        if starts_training and self._has_with_block and manager.has_same_input_names and not self._step_tracker:
            self._step_tracker = AccumulationTracker(state.optimizers, state.model)
        return restoration.step

    def save(self, step: int, wait: bool = True) -> None:
        """Save the state after `step` steps. Between two epochs of `epochs`, it is saved before the next batch.

        Args:
            step: The number of finished steps, which `load` returns.
            wait: With False, copy the state and write it in the background.
        """
        step = validate_step(step)
        if self._loop and self._loop.has_started:
            return self._loop.save_on_request(step, wait)
        self._state.record_trace(step, {})
        self._state.save(step, [], wait)

    def save_best(self, score: Any, mode: str = "min", step: int | None = None) -> bool:
        """Save the current state in the background if rank 0's `score` is the best so far. Return whether it is.

        That checkpoint is kept beside the latest ones, and `load(step="best")` loads it.

        Args:
            score: A number, such as the validation loss. One that is not finite is never the best.
            mode: "min" if a lower score is better, or "max".
            step: The number of finished steps. Within `steps` or `epochs` it is known.
        """
        manager, mode = self._manager, parse_mode(mode)
        if step is None and not self._loop:
            raise validation.make_value_error(
                "step", step, "the number of finished steps, outside `steps` and `epochs`"
            )
        step = validate_step(self._loop.step if step is None and self._loop else step)
        manager.wait_for_group()
        score = manager.group.run_on_rank_zero(lambda: parse_score(score))
        manager.look_up_best()
        if not manager.best.is_improved_by(score, mode):
            return False
        self._state.save(step, [], wait=False, score=score)
        return True

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it failed."""
        self._manager.wait()

    def export(self) -> Any:
        """Write the model's current full weights, without wrappers, to a safetensors file on rank 0's node.

        The result is a `FlyteFile`, a `flyte.io.File` on Flyte 2, or else a `Path`. Return it to pass the model on.
        No GPU holds more than one gathered tensor at a time.
        """
        self.wait()
        return get_job_context().make_file_output(export_safetensors(self._state.model, self._manager.group))


def _parse_max_steps(value: Any) -> int | None:
    return None if value is None else validation.parse_int("max_steps", value, maximum=2**63)
