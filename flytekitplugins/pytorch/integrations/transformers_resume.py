"""Makes a transformers Trainer resumable. It saves when an update's batches are fetched, after any evaluation."""

import copy
import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from ..api.log_metrics import log_numeric_metrics
from ..checkpoint.optimizers import unwrap_optimizer
from ..loaders.cursor import DataCursor
from ..report.recorder import get_recorder
from . import transformers_hooks
from .framework_state import TrainerParts
from .overrides import override_attributes, wrap_methods
from .resumable_run import ResumableRun, ResumeOptions, copy_if_missing
from .transformers_weights import load_completely

_TRAINER_STATE_FILE = "trainer_state.json"
# In the order in which the Trainer calls them.
_HOOK_NAMES = (
    "_inner_training_loop",
    "_init_training_state",
    "_prepare_for_training",
    "_load_optimizer_and_scheduler",
    "get_batch_samples",
    "_finalize_training",
)
# The Trainer resets these at a resume, which would change the losses that it logs and returns.
_LOSS_ATTRIBUTES = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


class FlyteReport(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        get_recorder().begin_loop(state.global_step, state.max_steps)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        get_recorder().record_step(state.global_step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        get_recorder().end_loop()

    def on_log(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            log_numeric_metrics(
                {name: value for name, value in kwargs["logs"].items() if name != "epoch"}, state.global_step
            )


def make_resumable(trainer: Any, options: ResumeOptions) -> None:
    train = getattr(trainer.train, "_unwrapped", trainer.train)
    trainer.args.restore_callback_states_from_checkpoint = True  # Otherwise early stopping loses its counter.
    if get_recorder().is_open:
        trainer.remove_callback(FlyteReport)
        trainer.add_callback(FlyteReport)

    @functools.wraps(train)
    def resumable_train(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        session = _TrainSession(trainer, options)
        hooks = {name: getattr(session, name.removeprefix("_")) for name in _HOOK_NAMES}
        events = {
            "on_train_begin": session.begin_training,
            "on_epoch_begin": session.begin_epoch,
            "on_epoch_end": session.end_epoch,
        }
        with (
            session.run.close_on_exit(),
            override_attributes(trainer, **hooks),
            wrap_methods(trainer.callback_handler, **events),
            wrap_methods(trainer, _load_best_model=session.load_best_model, _load_from_checkpoint=session.load_model),
            session.overrides,
        ):
            return train(session.select_checkpoint(resume_from_checkpoint), *args, **kwargs)

    resumable_train._unwrapped = train  # type: ignore[attr-defined]
    trainer.train = resumable_train


class _TrainSession:
    """The plugin's own writer saves the model and the optimizer, unless the Trainer has sharded them."""

    def __init__(self, trainer: Any, options: ResumeOptions) -> None:
        self.run, self.overrides = ResumableRun(options, self._write_checkpoint), ExitStack()
        self._trainer = trainer
        self._original: dict[str, Any] = {name: getattr(trainer, name, None) for name in _HOOK_NAMES}
        sharding_flags = (
            "is_deepspeed_enabled",
            "is_fsdp_enabled",
            "is_fsdp_xla_enabled",
            "is_distributed_loading_by_transformers",
        )
        self._can_take_over = not any(getattr(trainer, name, False) for name in sharding_flags)
        self._start_overrides = self.overrides.enter_context(ExitStack())  # They end before the first step.
        self._batches: Iterator[Any] = iter(())
        self._batch_count = self._last_batch_count = 0  # In the Trainer's current epoch, and in the one before.
        self._resumed_checkpoint: str | None = None
        self._has_ended = self._is_rescaled = self._is_load_deferred = self._has_started = False

    def select_checkpoint(self, user_checkpoint: Any) -> Any:
        """Return what the Trainer itself loads. A checkpoint with our tensors is loaded once the optimizer exists."""
        trainer, notes = self._trainer, self.run.read_latest_notes()
        if notes is None:
            return self._load() or user_checkpoint
        if not self._can_take_over:
            raise ValueError("The checkpoint was saved without DeepSpeed or FSDP. Resume it so, or use a new `name`.")
        if trainer.args.auto_find_batch_size:
            trainer._train_batch_size = notes["batch_size"]
        self._is_load_deferred = True
        return None

    def _load(self) -> str | None:
        """Adapt the latest checkpoint to this round's output directory and epoch length, and return its path."""
        run, trainer, args = self.run, self._trainer, self._trainer.args
        run.load()
        run.output_files.restore()
        if run.loaded_directory is None:
            return None
        self._start_overrides.enter_context(override_attributes(args, eval_on_start=False, ignore_data_skip=False))
        [checkpoint] = run.loaded_directory.glob("checkpoint-*")
        state = json.loads((checkpoint / _TRAINER_STATE_FILE).read_text())
        if run.metadata["best"]:
            state["best_model_checkpoint"] = os.path.join(args.output_dir, run.metadata["best"])
        if args.auto_find_batch_size:
            trainer._train_batch_size = state["train_batch_size"]
        cursor = run.restore_cursor(DataCursor(trainer.get_train_dataloader(), run.options.accepted_changes))
        if args.max_steps <= 0 and cursor.position.loader_length != run.metadata["length"]:
            counts = cursor.position.loader_length or 0, cursor.count_remaining_batches() or 0
            updates_per_epoch, remaining_updates = (
                math.ceil(count / args.gradient_accumulation_steps) for count in counts
            )
            state["global_step"] = (cursor.position.epoch + 1) * updates_per_epoch - remaining_updates
            self._is_rescaled = True
        run.group.barrier()  # All ranks must read the state file before it is rewritten.
        if run.owns_local_directory:
            (checkpoint / _TRAINER_STATE_FILE).write_text(json.dumps(state))
            for file in checkpoint.glob("rng_state*"):  # The Trainer would restore it one fetch too late.
                file.unlink()
            if run.metadata["best"]:
                copy_if_missing(run.loaded_directory / "best", state["best_model_checkpoint"])
        run.group.barrier()
        return str(checkpoint)

    def load_model(self, load: Callable[..., None], directory: str, *args: Any, **kwargs: Any) -> None:
        load_completely(self._trainer, functools.partial(load, directory, *args, **kwargs), directory)

    def load_best_model(self, load: Callable[[], None]) -> None:
        load_completely(self._trainer, load, self._trainer.state.best_model_checkpoint)

    def inner_training_loop(self, batch_size: int, **kwargs: Any) -> Any:
        """With `auto_find_batch_size`, the Trainer calls this again after running out of memory."""
        if self._has_started:
            self.run.reset()
            self._is_load_deferred = self._is_rescaled = False
            kwargs["resume_from_checkpoint"] = None
        self._has_started, self._has_seen_optimizer = True, False
        self.run.manifest_notes["batch_size"] = batch_size
        return self._original["_inner_training_loop"](batch_size, **kwargs)

    def init_training_state(
        self, max_steps: int, updates_per_epoch: int, epoch_count: int, checkpoint: Any, trial: Any
    ) -> Any:
        trainer, run = self._trainer, self.run
        if self._is_load_deferred:  # The optimizer is created early, so that one load can read the whole checkpoint.
            self._prepare(max_steps, None, None)
            checkpoint = self._load()
            trainer._load_scaler(checkpoint)
        arguments = max_steps, updates_per_epoch, epoch_count, checkpoint, trial
        position = self._original["_init_training_state"](*arguments)
        # Another epoch, even without steps, would evaluate again.
        has_ended = run.metadata.get("stopped_early") or (
            run.metadata.get("ended") and trainer.state.global_step >= max_steps
        )
        # Without a length, the Trainer would count all steps as those of the first epoch.
        epoch, self._batch_count = run.metadata.get("stream position") or position
        self._resumed_checkpoint = checkpoint
        return (epoch_count, 0) if has_ended else (epoch, self._batch_count)

    def prepare_for_training(self, max_steps: int, loader: Any, checkpoint: Any) -> Any:
        if not self._is_load_deferred:
            return self._prepare(max_steps, loader, checkpoint)
        self._trainer.callback_handler.train_dataloader = loader
        run_epoch = self._trainer._run_epoch

        def run_resumed_epoch(**kwargs: Any) -> Any:
            """The Trainer continues within an epoch only if it is told of a checkpoint."""
            return run_epoch(**kwargs | {"resume_from_checkpoint": self._resumed_checkpoint})

        self.overrides.enter_context(override_attributes(self._trainer, _run_epoch=run_resumed_epoch))
        return self._trainer.model_wrapped, loader

    def _prepare(self, max_steps: int, loader: Any, checkpoint: Any) -> Any:
        result = self._original["_prepare_for_training"](max_steps, loader, checkpoint)
        self._record_optimizer()
        return result

    def load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._record_optimizer()
        self._original["_load_optimizer_and_scheduler"](checkpoint)

    def _record_optimizer(self) -> None:
        if self._has_seen_optimizer:
            return
        trainer, self._has_seen_optimizer = self._trainer, True
        state_options = {"saves_schedulers": True, "omits_frozen_weights": hasattr(trainer.model, "peft_config")}
        self.run.set_up(self._get_parts, state_options if self._can_take_over else None)

    def _get_parts(self) -> TrainerParts:
        trainer = self._trainer
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)  # accelerate may have wrapped it.
        return TrainerParts(trainer.model_wrapped, [unwrap_optimizer(trainer.optimizer)], [scheduler])

    def begin_training(self, call_hooks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.run.track_hooks(functools.partial(transformers_hooks.list_owners, self._trainer))
        control = call_hooks(*args, **kwargs)
        self.run.hooks.attributes.accept_setup()
        return control

    def begin_epoch(self, call_hooks: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """The Trainer also calls this for a resumed epoch, as if the epoch began at the checkpoint's step."""
        run, epoch = self.run, self.run.hooks.count_started_epochs()
        if not run.is_restored:
            is_in_epoch = bool(run.hooks.stored) and not run.metadata["ended"]
            self._restore(is_in_epoch)
            if is_in_epoch:
                return control
            epoch -= bool(run.metadata.get("stream position"))  # A finished training continues in its last epoch.
        with run.hooks.record_start(epoch, {"epoch": state.epoch, "global_step": state.global_step}):
            return call_hooks(args, state, control)

    def end_epoch(self, call_hooks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.run.hooks.record_epoch_end()
        self._last_batch_count, self._batch_count = self._batch_count, 0
        return call_hooks(*args, **kwargs)

    def _restore(self, is_in_epoch: bool) -> None:
        trainer = self._trainer

        def replay(_: int, context: dict[str, Any]) -> None:
            with override_attributes(trainer.state, **context):
                trainer.callback_handler.call_event(
                    "on_epoch_begin", trainer.args, trainer.state, copy.copy(trainer.control)
                )

        self.run.restore(self.run.hooks.list_replayed_epochs(is_in_epoch), replay)

    def get_batch_samples(self, _: Any, __: int, *args: Any, **kwargs: Any) -> Any:
        trainer, run = self._trainer, self.run
        state, count = trainer.state, trainer.args.gradient_accumulation_steps
        if run.scheduler is None:
            self._begin_training()
        assert run.scheduler is not None
        if state.global_step >= state.max_steps:
            trainer.control.should_training_stop = True
            return self._original["get_batch_samples"](iter(()), count, *args, **kwargs)
        if run.should_save(state.global_step):
            run.position = self._cursor.get_state()
            run.scheduler.save_and_maybe_stop(state.global_step, may_save=True)
        batches = list(itertools.islice(self._batches, count))
        # For a loader without a length, the Trainer detects the end of an epoch by an empty result.
        if not batches and (self._cursor.position.loader_length is not None or not self._batch_count):
            self._batches = self._cursor.iterate_epoch(self._cursor.position.epoch + 1)
            batches = list(itertools.islice(self._batches, count))
        self._batch_count += len(batches)
        return self._original["get_batch_samples"](iter(batches), count, *args, **kwargs)

    def _begin_training(self) -> None:
        trainer, run, step = self._trainer, self.run, self._trainer.state.global_step
        self._start_overrides.close()
        if len(steps := set(run.group.run_on_all_ranks(lambda: step))) > 1:
            raise RuntimeError(
                f"The ranks would resume at different steps: {sorted(steps)}. Do not pass `resume_from_checkpoint`."
            )
        if run.is_same_world_size and not self._is_rescaled:
            for name, value in run.metadata.get("losses", {}).items():
                setattr(trainer, name, value.to(trainer.args.device) if torch.is_tensor(value) else value)
        self._cursor = run.restore_cursor(
            DataCursor(trainer.callback_handler.train_dataloader, run.options.accepted_changes)
        )
        if step and run.loaded_directory is None:  # The user has passed `resume_from_checkpoint`.
            self._cursor.resume_at_step(step, trainer.args.gradient_accumulation_steps)
        [schedule] = self._get_parts().schedulers
        if self._is_rescaled and isinstance(schedule, LambdaLR):
            schedule.last_epoch = step
            for group, base_lr, factor in zip(
                schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=False
            ):
                group["lr"] = base_lr * factor(step)
        # Persistent workers draw their seed only once. `begin` then resets the generator.
        for key in run.metadata.get("evaluation loaders", ()):
            iter(trainer.get_eval_dataloader(key if isinstance(trainer.eval_dataset, dict) else None).base_dataloader)
        run.begin(trainer.model_wrapped, trainer.model, step)
        self._batches = self._cursor.iterate_epoch(self._cursor.position.epoch)

    def finalize_training(self, *args: Any) -> Any:
        """The last checkpoint precedes this method, which may replace the weights with the best ones."""
        trainer, run = self._trainer, self.run
        if not run.is_restored:
            self._restore(is_in_epoch=False)
        if run.scheduler is None:
            self._begin_training()
        self._has_ended, run.position = True, self._cursor.get_state()
        run.finish(trainer.state.global_step)
        result = self._original["_finalize_training"](*args)
        has_ddp = any(isinstance(module, DistributedDataParallel) for module in trainer.model_wrapped.modules())
        if trainer.args.load_best_model_at_end and has_ddp:
            # Only rank 0's disk has the best checkpoint.
            for tensor in itertools.chain(trainer.model.parameters(), trainer.model.buffers()):
                if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter):
                    dist.broadcast(tensor.detach(), 0)
        return result

    def _write_checkpoint(self, directory: Path) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        best_checkpoint, batch_count = (
            state.best_model_checkpoint,
            self._last_batch_count if self._has_ended else self._batch_count,
        )
        skipped_methods = ("save_model", "_save_optimizer_and_scheduler", "_save_rng_state") if self.run.state else ()
        (directory / f"checkpoint-{state.global_step}").mkdir(exist_ok=True)
        with (
            override_attributes(trainer.args, output_dir=str(directory), save_only_model=False, push_to_hub=False),
            override_attributes(trainer, **dict.fromkeys(skipped_methods, lambda *_, **__: None)),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
        state.best_model_checkpoint = best_checkpoint
        if best_checkpoint:
            self.run.carry_along(best_checkpoint, directory / "best")
        return {
            "best": self.run.group.run_on_rank_zero(lambda: best_checkpoint and os.path.basename(best_checkpoint)),
            "length": (length := self._cursor.position.loader_length),
            "stream position": None if length else (self.run.hooks.count_started_epochs() - 1, batch_count),
            "losses": {name: getattr(trainer, name) for name in _LOSS_ATTRIBUTES},
            "ended": self._has_ended,
            "evaluation loaders": list(getattr(trainer, "_eval_dataloaders", ()))
            if trainer.eval_dataset is not None
            else [],
            "stopped_early": self._has_ended and state.global_step < state.max_steps,
        }
