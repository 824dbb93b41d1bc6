"""Copies flytekit's context into a child rank. `tests/unit/test_private_names.py` lists the private names used here."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flytekit import ExecutionParameters, FlyteContext, FlyteContextManager
from flytekit.configuration import StatsConfig
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.context_manager import ExecutionState, OutputMetadataTracker
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.core.mock_stats import MockStats
from flytekit.interfaces.stats.taggable import get_stats
from flytekit.loggers import logger, user_space_logger

from ..storage import list_names
from ..world import World


def is_in_pod(context: FlyteContext) -> bool:
    return context.execution_state.mode is ExecutionState.Mode.TASK_EXECUTION


def get_checkpoint_prefixes(context: FlyteContext) -> tuple[str | None, str | None]:
    """Return the checkpoint prefixes of this attempt and of the previous one."""
    checkpoint = context.user_space_params._checkpoint
    return (None, None) if checkpoint is None else (checkpoint._checkpoint_dest, checkpoint._checkpoint_src)


def with_separate_checkpoint(context: FlyteContext) -> FlyteContext:
    """Return a context for one item of a local map task. flytekit gives all items the same checkpoint."""
    params = context.user_space_params.builder()
    params.checkpoint = SyncCheckpoint(os.path.join(context.file_access.get_random_local_directory(), "checkpoint"))
    return context.with_execution_state(context.execution_state.with_params(user_space_params=params.build())).build()


class ContextSnapshot:
    """The supervisor's context, without what is tied to its process: sockets, file systems and temporary files."""

    def __init__(self, context: FlyteContext) -> None:
        state, params, file_access = context.execution_state, context.user_space_params, context.file_access
        self._state = (state.working_dir, state.mode, state.engine_dir)
        self._file_access_arguments = (
            file_access.raw_output_prefix,
            file_access.data_config,
            file_access._execution_metadata,
        )
        self._in_pod = is_in_pod(context)
        self._params = {
            "execution_date": params.execution_date,
            "execution_id": params.execution_id,
            "task_id": params.task_id,
            "raw_output_prefix": params.raw_output_prefix,
            "output_metadata_prefix": params.output_metadata_prefix,
            "enable_deck": params.enable_deck,
            **params._attrs,
        }
        self._working_directory = params.working_directory
        self._checkpoint = get_checkpoint_prefixes(context)
        self._stats = None if isinstance(params.stats, MockStats) else (params.stats.full_prefix, params.stats._tags)
        self._serialization = context.serialization_settings
        self._log_levels = (logger.level, user_space_logger.level)
        console_handlers = [
            handler for handler in logging.root.handlers if vars(handler).get("stream") in (sys.stdout, sys.stderr)
        ]
        self._root_log = (logging.root.level, bool(console_handlers))

    def get_file_access_arguments(self, scratch_directory: Path) -> tuple[Any, ...]:
        """Return the arguments of a `FileAccessProvider` whose sandbox belongs to this rank and outlives it."""
        return str(scratch_directory / f"rank-{os.getpid()}"), *self._file_access_arguments

    def set_root_log_level(self) -> None:
        """Apply the caller's log level, unless the task's module has configured logging on import."""
        level, has_console = self._root_log
        if not logging.root.handlers and logging.root.level == logging.WARNING:
            logging.root.setLevel(level)
            if has_console:
                logging.basicConfig()

    @contextmanager
    def enter(self, world: World, file_access: FileAccessProvider) -> Iterator[None]:
        logger.setLevel(self._log_levels[0])
        user_space_logger.setLevel(self._log_levels[1])
        directory = self._working_directory
        if not self._in_pod and world.node_rank > 0:  # Local nodes share no disk, because pods do not.
            directory = f"{directory}-node{world.node_rank}"
            os.makedirs(directory, exist_ok=True)
        builder_with_files = FlyteContextManager.current_context().with_file_access(file_access)
        with FlyteContextManager.with_context(builder_with_files) as context:
            params = ExecutionParameters(
                tmp_dir=directory,
                stats=get_stats(StatsConfig.auto(), *self._stats) if self._stats else MockStats(),
                logging=user_space_logger,
                checkpoint=self._create_checkpoint(world),
                **self._params,
            )
            builder = context.with_execution_state(ExecutionState(*self._state, user_space_params=params))
            builder.with_serialization_settings(self._serialization)
            with FlyteContextManager.with_context(builder.with_output_metadata_tracker(OutputMetadataTracker())):
                yield

    def _create_checkpoint(self, world: World) -> SyncCheckpoint | None:
        destination, source = self._checkpoint
        if destination is None:
            return None
        filesystem = FlyteContextManager.current_context().file_access.get_filesystem_for_path(destination)
        written_by_earlier_round = world.restart_count > 0 and list_names(filesystem, destination)
        return SyncCheckpoint(destination, destination if written_by_earlier_round else source)
