"""Makes a Lightning Trainer resumable. It saves when a batch is fetched, after all hooks of the previous batch."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ..checkpoint import loader_checks
from ..checkpoint.reader import CheckpointReader, EntryIndex
from ..loaders import generators
from ..loaders.cursor import DataCursor
from ..repository.layout import MismatchError
from . import lightning_checkpoint, lightning_files, lightning_hooks
from .framework_state import TrainerParts
from .hook_state import TRAINING_START
from .lightning import disable_sigterm_handler
from .lightning_checkpoint import LightningEntry
from .lightning_metrics import capture_epoch_metrics, restore_epoch_metrics, restore_latest_metrics
from .overrides import override_attributes, wrap_methods
from .resumable_run import ResumableRun, ResumeOptions

_CHECKPOINT_FILE = "lightning.ckpt"


def make_resumable(trainer: Any, options: ResumeOptions) -> None:
    fit = getattr(trainer.fit, "_unwrapped", trainer.fit)

    @functools.wraps(fit)
    def resumable_fit(*args: Any, **kwargs: Any) -> Any:
        if finder := next((callback for callback in trainer.callbacks if hasattr(callback, "_early_exit")), None):
            if finder._early_exit:  # A `Tuner` calls `fit` for its search, and then resets the model.
                return fit(*args, **kwargs)
            raise ValueError(
                f"{type(finder).__name__} would replace the state that a resume has loaded. Run the search with "
                "`Tuner(trainer)` before `fit` instead."
            )
        bound_arguments = inspect.signature(fit).bind(*args, **kwargs)
        model = bound_arguments.arguments["model"]
        if "dataloader_iter" in inspect.signature(model.training_step).parameters:
            raise ValueError("`resumable` cannot see the batches of a `training_step` that takes `dataloader_iter`.")
        trainer.strategy.connect(model)
        # The process group must exist before the ranks can agree on a checkpoint.
        trainer.strategy.setup_environment()
        session = _FitSession(trainer, options, bound_arguments.arguments.get("weights_only") is not False)
        if session.run.loaded_directory:
            bound_arguments.arguments["ckpt_path"] = str(session.run.loaded_directory / _CHECKPOINT_FILE)
        hooks = {
            name: getattr(session, name)
            for name in ("on_load_checkpoint", "on_fit_start", "on_train_start", "on_fit_end")
        }
        callback = type(
            "Resumable", (lightning_hooks.get_lightning_module(trainer).Callback,), hooks | {"__module__": __name__}
        )()
        trainer.callbacks.append(callback)
        try:
            with session.run.close_on_exit(), session.override_methods():
                return fit(*bound_arguments.args, **bound_arguments.kwargs)
        finally:
            trainer.callbacks.remove(callback)

    resumable_fit._unwrapped = fit  # type: ignore[attr-defined]
    trainer.fit = resumable_fit


class _FitSession:
    def __init__(self, trainer: Any, options: ResumeOptions, loads_weights_only: bool) -> None:
        self._trainer, self._loads_weights_only = trainer, loads_weights_only
        self._can_take_over = not trainer.strategy.restore_checkpoint_after_setup  # Those strategies shard the model.
        self._loaded_entry: LightningEntry | None = None
        self._optimizer_checkpoint: dict[str, Any] = {}
        self._were_workers_started = self._has_ended = False
        self._cursor: DataCursor | None = None
        self.run = ResumableRun(options, self._write_checkpoint)
        self.run.load(self._read_entry)

    def _read_entry(self, reader: CheckpointReader) -> EntryIndex:
        if not (self._can_take_over and LightningEntry.key in reader.keys):
            raise MismatchError(
                "was not saved by Lightning with an unsharded model. Resume it as it was saved, or use a new `name`."
            )
        self._loaded_entry = LightningEntry(self._loads_weights_only)
        return self._loaded_entry.read(reader)

    @contextmanager
    def override_methods(self) -> Iterator[None]:
        trainer, loop = self._trainer, self._trainer.fit_loop
        loaders = {"_restore_modules_and_callbacks": self._restore_modules} if self.run.has_loaded_entries else {}
        with (
            wrap_methods(trainer.strategy, setup=self._set_up_strategy, process_dataloader=self._process_dataloader),
            wrap_methods(trainer._checkpoint_connector, restore_training_state=self._restore_training_state, **loaders),
            wrap_methods(loop, run=self._run_fit_loop, setup_data=self._set_up_data, on_run_start=self._start_training),
            wrap_methods(loop, on_advance_start=self._start_epoch, on_advance_end=self._end_epoch),
            wrap_methods(loop.epoch_loop.val_loop, reset=self._reset_validation),
            override_attributes(trainer, **{"num_sanity_val_steps": 0} if self.run.loaded_directory else {}),
        ):
            yield

    def _restore_modules(self, restore: Callable[..., None], *args: Any) -> None:
        assert self._loaded_entry is not None
        model, checkpoint = self._trainer.lightning_module, self._loaded_entry.pop_checkpoint()
        with override_attributes(
            self._trainer.strategy,
            load_checkpoint=lambda *_, **__: checkpoint,
            load_model_state_dict=lambda loaded, **_: lightning_checkpoint.load_fitting_weights(
                model, loaded["state_dict"]
            ),
        ):
            restore(*args)

    def _set_up_strategy(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        self.run.track_hooks(functools.partial(lightning_hooks.list_owners, trainer))
        set_up(trainer)

    def _restore_training_state(self, restore: Callable[[], None]) -> None:
        """The optimizers are loaded only after the hooks that may replace them have run again."""
        connector = self._trainer._checkpoint_connector
        self.run.hooks.attributes.accept_setup()
        if not self.run.has_loaded_entries:
            return restore()
        self._optimizer_checkpoint = {
            key: connector._loaded_checkpoint[key] for key in ("optimizer_states", "lr_schedulers")
        }
        with override_attributes(connector, restore_optimizers_and_schedulers=lambda: None):
            restore()

    def _start_training(self, start: Callable[[], None]) -> None:
        with self.run.hooks.record_start(TRAINING_START, lightning_hooks.capture_context(self._trainer)):
            start()

    def _start_epoch(self, start: Callable[[], None]) -> None:
        """Lightning calls no hook for a resumed epoch."""
        trainer, is_in_epoch = self._trainer, self._trainer.fit_loop.restarted_mid_epoch
        if not self.run.is_restored:
            self._restore(
                [epoch for epoch in self.run.hooks.list_replayed_epochs(is_in_epoch) if epoch != TRAINING_START]
            )
        if is_in_epoch:
            return start()
        trainer.fit_loop.setup_data()  # A new loader is not an effect of the hooks.
        with self.run.hooks.record_start(trainer.current_epoch, lightning_hooks.capture_context(trainer)):
            start()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        self.run.hooks.record_epoch_end()
        end()

    def _restore(self, epochs: list[int]) -> None:
        trainer, metadata = self._trainer, self.run.metadata

        def load_optimizers() -> None:
            schedulers = self._list_scheduler_names()
            if (stored := metadata.get("schedulers", schedulers)) != schedulers and not metadata["ended"]:
                self.run.reject_lost_state(f"the schedulers are {schedulers}, and were {stored}", "scheduler")
            if checkpoint := self._optimizer_checkpoint:
                self._optimizer_checkpoint = {}
                lightning_checkpoint.load_fitting_optimizers(trainer, checkpoint)

        lightning_checkpoint.add_pruning_masks(trainer.lightning_module, metadata.get("pruned", []))
        self.run.restore(epochs, functools.partial(lightning_hooks.call_start_hooks, trainer), load_optimizers)
        if metrics := metadata.get("metrics"):
            restore_latest_metrics(trainer, metrics)

    def _process_dataloader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        loader = process(loader)
        return _LoaderProxy(loader, self) if self._trainer.training else loader

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        """Lightning would request a resumed epoch's loader as if for a reload, and count the next reload from there."""
        loop, hooks, reload_epoch = self._trainer.fit_loop, self.run.hooks, self.run.metadata.get("reload_epoch")
        if (
            reload_epoch is None
            or loop._combined_loader is not None
            or not self._trainer.reload_dataloaders_every_n_epochs
        ):
            return set_up()
        with (
            override_attributes(loop.epoch_progress.current, processed=reload_epoch, completed=reload_epoch),
            hooks.attributes.apply_scalars(hooks.stored["attributes"]) if hooks.stored else nullcontext(),
        ):
            set_up()

    def _reset_validation(self, reset: Callable[[], None]) -> None:
        """Persistent workers draw their seed only once. If that was before the checkpoint, it must not happen again."""
        loaders = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader.flattened
        if self.run.metadata.get("has_validated") and not self._were_workers_started:
            with generators.preserve_global_state():
                for loader in loaders:
                    if getattr(loader, "persistent_workers", False):
                        iter(loader)
        self._were_workers_started = True
        reset()

    def on_load_checkpoint(self, _: Any, __: Any, checkpoint: dict[str, Any]) -> None:
        """A ModelCheckpoint forgets its files if its `dirpath` has changed, as `output_folder()` may have."""

        def relocate(value: Any) -> Any:
            if type(value) is dict:
                return {relocate(key): relocate(item) for key, item in value.items()}
            return self.run.relocate(value) if isinstance(value, str) else value

        # SpikeDetection's `load_state_dict` fails on its own state. Its attributes are restored instead.
        states = checkpoint.get("callbacks", {}).items()
        checkpoint["callbacks"] = relocate({key: state for key, state in states if "bad_batches_path" not in state})

    def on_fit_start(self, *_: object) -> None:
        disable_sigterm_handler(self._trainer)
        state_options = {"saves_schedulers": False, "omits_frozen_weights": True}
        self.run.set_up(self._get_parts, state_options if self._can_take_over else None)
        self._trainer.should_stop = self.run.metadata.get("stopped_early", False)

    def _get_parts(self) -> TrainerParts:
        trainer = self._trainer
        return TrainerParts(
            trainer.strategy.model, trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs]
        )

    def on_fit_end(self, *_: object) -> None:
        # `on_train_start` is not called if the training had finished.
        lightning_files.restore_best_checkpoints(self._trainer, self.run)

    def on_train_start(self, *_: object) -> None:
        trainer = self._trainer
        if not isinstance(loader := trainer.train_dataloader, _LoaderProxy):
            raise ValueError("`resumable` takes one training loader. Combine several in a dataset of your own.")
        lightning_files.restore_best_checkpoints(trainer, self.run)
        cursor = self.get_cursor(loader)
        # At a different world size, the epoch has a different length.
        if self.run.loaded_directory and cursor.position.loader_length is not None:
            progress = trainer.fit_loop.epoch_loop.batch_progress.current
            if cursor.position.epoch == trainer.current_epoch:
                completed_count = cursor.position.loader_length - (cursor.count_remaining_batches() or 0)
                progress.ready = progress.started = progress.processed = progress.completed = completed_count

    def _run_fit_loop(self, run: Callable[[], None]) -> None:
        """By now each logger has chosen its version, which it does by listing the output directory."""
        self.run.output_files.restore()
        run()
        if not self.run.is_restored:  # The training had finished, so Lightning has called no hook.
            epochs = self.run.hooks.list_replayed_epochs(is_in_epoch=False)
            self._restore(epochs)
        if self._cursor:
            self._has_ended, self.run.position = True, self._cursor.get_state()
        self.run.finish(self._trainer.global_step)
        lightning_files.continue_csv_logs(self._trainer)

    def get_cursor(self, loader: "_LoaderProxy") -> DataCursor:
        """Return the cursor of `loader`. Lightning may create a new loader in any epoch."""
        if loader.cursor is None:
            vars(loader)["cursor"] = self._cursor = self.run.restore_cursor(
                DataCursor(loader.inner, self.run.options.accepted_changes)
            )
        assert loader.cursor is not None
        return loader.cursor

    def iterate_batches(self, loader: "_LoaderProxy") -> Iterator[Any]:
        trainer, run, cursor = self._trainer, self.run, self.get_cursor(loader)
        epoch = cursor.position.epoch if cursor.is_resuming and not run.metadata["ended"] else trainer.current_epoch
        needs_sample_check = (
            run.scheduler is None
            and run.loaded_directory is None
            and _is_data_parallel(trainer)
            and not run.options.same_samples
        )
        check_group = (
            run.group if needs_sample_check and not loader_checks.validate_sampler(cursor.loader, run.group) else None
        )
        # Lightning then fetches one batch ahead to detect the end.
        is_prefetching = cursor.position.loader_length is None
        if not is_prefetching:
            self._begin_training()
        batches = loader_checks.validate_first_batch(cursor.iterate_epoch(epoch), check_group)
        if is_prefetching:
            yield from itertools.islice(batches, 1)
            self._begin_training()
        assert run.scheduler is not None
        previous_position = None
        while True:
            may_save, is_due = self._is_between_updates(), run.should_save(trainer.global_step)
            current_position = cursor.get_state() if is_due else None
            run.position = previous_position if is_prefetching else current_position
            previous_position = current_position
            if is_due:
                run.scheduler.save_and_maybe_stop(trainer.global_step, may_save and run.position is not None)
            try:
                yield next(batches)
            except StopIteration:
                return

    def _begin_training(self) -> None:
        trainer = self._trainer
        if self.run.scheduler is None:
            optimizers = () if trainer.lightning_module.automatic_optimization else trainer.optimizers
            self.run.begin(trainer.strategy.model, trainer.lightning_module, trainer.global_step, optimizers)
            self._restore_loop_state()
            # While its `restarting` flag is set, Lightning skips the epoch's plateau scheduler.
            trainer.fit_loop.on_iteration_done()

    def _restore_loop_state(self) -> None:
        """Restore what Lightning's checkpoint omits."""
        trainer, metadata = self._trainer, self.run.metadata
        lightning_files.continue_csv_logs(trainer)
        if (logger_step := metadata.get("logger_step")) is not None:
            # Lightning may have added 1, because it assumes that the save was made within a batch.
            trainer.fit_loop.epoch_loop._batches_that_stepped = logger_step
        if self.run.is_same_world_size and (metrics := metadata.get("metrics")):
            restore_epoch_metrics(trainer, metrics)

    def _list_scheduler_names(self) -> list[str]:
        return [type(config.scheduler).__name__ for config in self._trainer.lr_scheduler_configs]

    def _is_between_updates(self) -> bool:
        trainer = self._trainer
        completed_count = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        if trainer.lightning_module.automatic_optimization:
            return completed_count % trainer.accumulate_grad_batches == 0
        return self.run.accumulation.end_batch()

    def _write_checkpoint(self, directory: Path) -> dict[str, Any]:
        trainer = self._trainer
        for logger in trainer.loggers:
            logger.save()  # It may hold rows in memory.
        if self.run.state:
            self.run.framework_entry = entry = LightningEntry(self._loads_weights_only)
            entry.capture(trainer)
            self.run.state.framework_tensors = entry.tensors
        else:
            lightning_checkpoint.save_file(trainer, directory / _CHECKPOINT_FILE, self._loads_weights_only)
        return {
            "best": lightning_files.save_best_checkpoints(trainer, self.run, directory),
            "ended": self._has_ended,
            "schedulers": self._list_scheduler_names(),
            "metrics": capture_epoch_metrics(trainer),
            "pruned": lightning_checkpoint.list_pruned_parameters(trainer.lightning_module),
            "reload_epoch": trainer.fit_loop._last_train_dl_reload_epoch,
            "has_validated": self._were_workers_started or self.run.metadata.get("has_validated", False),
            "logger_step": trainer.fit_loop.epoch_loop._batches_that_stepped,
            "stopped_early": self._has_ended and trainer.should_stop,
        }


def _is_data_parallel(trainer: Any) -> bool:
    return getattr(trainer.strategy, "distributed_sampler_kwargs", {}).get("num_replicas", 1) > 1


class _LoaderProxy:
    """Wraps the training loader. The loader's state differs by rank, so Lightning gets an empty one to save."""

    inner: Any
    cursor: DataCursor | None

    def __init__(self, inner: Any, session: _FitSession) -> None:
        vars(self).update(inner=inner, cursor=None, _session=session)

    def __iter__(self) -> Iterator[Any]:
        return self._session.iterate_batches(self)

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, _: Any) -> None:
        pass
