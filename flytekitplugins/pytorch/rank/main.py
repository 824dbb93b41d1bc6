"""The main function of a child rank, from the fork to its result."""

import faulthandler
import importlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ..api.process_group import close_default_group
from ..diagnostics.classification import find_root_cause_exception
from ..diagnostics.process_result import (
    ConversionError,
    FailureRole,
    ProcessResult,
    ResultKind,
    make_exception_result,
    make_sigterm_result,
)
from ..rank_context import get_rank_context
from ..world import World
from . import debugger, environment, library_patches, preload, shutdown, watchdog
from .files import RankFiles

# Asks a rank for its stack. It is ignored by default and rarely used. Lightning and SLURM use SIGUSR1 and SIGUSR2.
STACK_SIGNAL = signal.SIGURG
_MIN_FREE_BYTES = 1 << 20

type RankFunction = Callable[[World, RankFiles], None]


def run_and_capture_result(
    call: Callable[[], object], unwind_on_sigterm: bool = False
) -> tuple[ProcessResult, BaseException | None]:
    """Run `call`, and return its result and its exception. After SIGTERM the result is never a success."""
    context = get_rank_context()
    error: BaseException | None = None
    try:
        with context.sigterm.watch(unwind_on_sigterm), context.cleanups:
            if not context.sigterm.received:
                call()
        result = ProcessResult(
            ResultKind.RETURNED,
            has_rendezvoused=context.has_rendezvoused or library_patches.has_ever_initialized_group(),
        )
    except ConversionError as wrapper:
        error = wrapper.__cause__ or wrapper
        result = replace(
            make_exception_result(error, FailureRole.ROOT_CAUSE, context.classify_error),
            retryable=wrapper.retryable,
            is_system_error=True,
        )
    except BaseException as caught:
        error, failure_role = find_root_cause_exception(caught)
        result = make_exception_result(error, failure_role, context.classify_error)
    if context.sigterm.received:
        detail = result.detail if isinstance(error, Exception) and result.failure_role is FailureRole.ROOT_CAUSE else ""
        return replace(make_sigterm_result(), stack_location=result.stack_location, detail=detail), None
    # On a full disk, torch's writer reports only "unexpected pos".
    if error is not None and (directory := _find_full_temporary_directory()):
        note = (
            f"The temporary directory {directory} is full. In a pod, raise `ephemeral_storage`, or `disk` on Flyte 2."
        )
        result = result.with_note(note)
    return result, error


def _find_full_temporary_directory() -> str:
    with suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free < _MIN_FREE_BYTES:
            return tempfile.gettempdir()
    return ""


def main(directory: str, descriptors: Mapping[str, int], reexec: Callable[[], None]) -> NoReturn:
    """The fork server calls this in a new process."""
    shutdown.prepare_fast_exit()
    shutdown.exit_rank(_run_rank(RankFiles(Path(directory)), descriptors, reexec))


def _run_rank(files: RankFiles, descriptors: Mapping[str, int], reexec: Callable[[], None]) -> int:
    spec = files.read_spec()
    os.environ.update(spec.env)
    environment.raise_descriptor_limit()
    os.chdir(spec.working_directory)
    sys.path[:], sys.argv[:] = spec.sys_path, spec.argv
    importlib.invalidate_caches()
    library_patches.reinitialize_after_fork(spec.world)
    preload.hide_speculative_imports(reexec)
    rank_function: RankFunction = pickle.loads(spec.pickled_function)
    # After unpickling, because importing an SDK may replace it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # faulthandler needs no GIL. It dumps one thread only, because walking running threads could crash the rank.
    faulthandler.register(STACK_SIGNAL, files.open_stack_dumps(), all_threads=False)
    faulthandler.enable(files.open_crash_dump())
    debugger.install_breakpoint_hook(
        spec.world.rank, descriptors.get("tty_input_fd"), descriptors.get("tty_output_fd"), files.debugger_lock_path
    )

    pid = os.getpid()
    watchdog.start_watchdog(files)
    result, error = run_and_capture_result(lambda: rank_function(spec.world, files))
    if os.getpid() != pid:  # A process that the user forked has unwound to here.
        return error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else int(error is not None)
    files.write_result(replace(result, end_time=time.monotonic() - spec.round_start_time), error)
    if result.kind is not ResultKind.RETURNED:
        return 1
    with suppress(Exception):
        close_default_group()
    return 0
