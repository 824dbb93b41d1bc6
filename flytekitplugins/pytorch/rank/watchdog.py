"""A thread in each rank that reports whether the main thread makes progress, and which exception it is handling."""

import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import TracebackType
from typing import Any

from ..api.pending_collectives import count_collectives
from ..api.process_group import is_group_open
from ..diagnostics.classification import find_root_cause_exception, is_exception_handled
from ..diagnostics.process_result import FailureRole, make_exception_result
from ..diagnostics.stacks import TASK_CALLER, Frame, extract_frames, find_stack_location
from ..diagnostics.stalls import StallDetector
from ..log import log
from ..rank_context import get_rank_context
from . import exceptions, library_patches
from .files import RankFiles

_POLL_INTERVAL_SECONDS = 0.5
_THREAD_NAME = "flyte-pytorch-watchdog"


class _ProgressDetector:
    def __init__(self) -> None:
        self.stack: list[Frame] = []
        self.collectives: dict[str, int] = {}

    def has_progressed(self) -> bool:
        """Return whether the main thread is at another line, or has started a collective, since the previous call."""
        previous_sample = self.stack, self.collectives
        self.stack = extract_frames(traceback.walk_stack(_get_for_main_thread(sys._current_frames)))
        self.collectives = {
            f"{name} from rank {lowest_rank}": count for (name, lowest_rank), count in count_collectives().items()
        }
        return (self.stack, self.collectives) != previous_sample or get_rank_context().is_stall_detection_paused


def start_watchdog(files: RankFiles) -> None:
    threading.Thread(target=_run_watchdog, args=(files,), name=_THREAD_NAME, daemon=True).start()


def _run_watchdog(files: RankFiles) -> None:
    detector, previous_identity, published_identity = _ProgressDetector(), None, None
    written_counts = detector.collectives
    while True:
        # The directory is deleted when the job ends, and formatting the user's exception may raise anything.
        with suppress(Exception):
            if detector.has_progressed():
                files.mark_progress()
            if detector.collectives != written_counts:
                with suppress(OSError):
                    files.write_collectives(written_counts := detector.collectives)
            # The rank is waiting for a subprocess, such as torchrun, which may have formed its own group.
            if (
                any(file == subprocess.__file__ for file, _, _ in detector.stack)
                and not get_rank_context().importing_module
            ):
                get_rank_context().has_rendezvoused = True

            # An exception that is delayed by slow cleanup is still the cause of the errors that peers get in the
            # meantime.
            error = _get_for_main_thread(sys._current_exceptions)
            identity = error and (id(error), type(error))
            if published_identity and identity != published_identity:
                published_identity = None
                files.delete_handled_exception()
            if error and identity == previous_identity and not published_identity and _may_cause_peer_errors(error):
                published_identity = identity
                _publish_handled_exception(error, files)
            if not error and (background_error := get_rank_context().background_error):
                get_rank_context().background_error = None
                result = make_exception_result(
                    background_error, FailureRole.ROOT_CAUSE, get_rank_context().classify_error
                )
                files.write_result(result, background_error)
            previous_identity, error = identity, None
        time.sleep(_POLL_INTERVAL_SECONDS)


def _may_cause_peer_errors(error: BaseException) -> bool:
    """Return True if `error` is still propagating, or if its handler has destroyed the default process group."""
    return not is_exception_handled(error) or (library_patches.has_ever_initialized_group() and not is_group_open())


def _publish_handled_exception(error: BaseException, files: RankFiles) -> None:
    error, failure_role = find_root_cause_exception(error)
    # The traceback has only the frames that the exception has left so far. The copy also gets their callers, up to the
    # task function.
    traceback_entry = error.__traceback__
    while (
        traceback_entry
        and (caller := traceback_entry.tb_frame.f_back)
        and (caller.f_code.co_filename, caller.f_code.co_name) != TASK_CALLER
    ):
        traceback_entry = TracebackType(traceback_entry, caller, caller.f_lasti, caller.f_lineno)
    error = exceptions.copy_exception(error).with_traceback(traceback_entry)
    result = make_exception_result(
        error, max(failure_role, FailureRole.POSSIBLE_CAUSE), get_rank_context().classify_error
    )
    summary = f"{result.summary}\nIt was still handling that when it was stopped."
    files.write_result(replace(result, summary=summary), error, is_handling=True)


@contextmanager
def log_stalls() -> Iterator[None]:
    """Log the main thread's stack when it has stalled. This is for a rank that has no supervisor."""
    finished = threading.Event()

    def log_until_finished() -> None:
        detector, stall_detector, progress_time = _ProgressDetector(), StallDetector(None), time.monotonic()
        while not finished.wait(_POLL_INTERVAL_SECONDS):
            if detector.has_progressed():
                progress_time = time.monotonic()
            elif (warning := stall_detector.check_warning(progress_time, time.monotonic())) and (
                location := find_stack_location(detector.stack)
            ):
                log.warning("%s\nRank 0 is in %s:\n%s", warning, location.label, location.stack)

    thread = threading.Thread(target=log_until_finished, name=_THREAD_NAME, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _get_for_main_thread(snapshot: Callable[[], dict[int, Any]]) -> Any:
    return snapshot().get(threading.main_thread().ident or 0)
