"""`get_persistent_directory`: a local directory that survives restarts, for code that resumes from its own files."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

from ..errors import StorageError
from ..node_paths import get_rank_node_paths
from ..rank_context import get_rank_context
from ..report.metrics import Phase
from ..report.recorder import get_recorder
from ..repository.mirror_handshake import MirrorHandshake
from ..repository.write_watcher import WriteWatcher
from ..validation import parse_seconds
from .output_folder import require_node_paths

DEFAULT_QUIET_SECONDS = 10.0
_ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 60.0
_RESTORE_TIMEOUT_SECONDS = 3600.0
_POLL_SECONDS = 0.01


def get_persistent_directory(quiet_period: float | timedelta | None = None) -> Path:
    """Return a local directory that holds what all nodes wrote to it in earlier rounds and retries of this execution.

    It is mirrored to Flyte's storage whenever no node has written for `quiet_period`, and after the ranks have exited
    by themselves on SIGTERM. An append to a log does not count as a write.

    Args:
        quiet_period: Seconds, 10 by default. It must exceed any pause within a save, and be less than that between
            two saves. The first call in a round sets it.

    Example:
        run_script("train.py", "--checkpoint-dir", get_persistent_directory(), "--resume")
    """
    quiet_seconds = DEFAULT_QUIET_SECONDS if quiet_period is None else parse_seconds("quiet_period", quiet_period)
    paths, context = require_node_paths("get_persistent_directory"), get_rank_context()
    if get_rank_node_paths() is None:  # A direct call of the task function has no restarts.
        paths.persistent.mkdir(parents=True, exist_ok=True)
        return paths.persistent
    handshake = MirrorHandshake(paths)
    if handshake.read_request() is None:
        handshake.write_request(quiet_seconds)
    if is_first_call := bool(context.job_context and not context.uses_persistent_directory):
        context.uses_persistent_directory = True
        handshake.record_rank_start()
        context.cleanups.push(lambda _, error, __: handshake.record_clean_exit() if _is_clean(error) else None)
        context.sigterm.observe_user_handler = partial(_observe_handler, handshake)
    with context.pause_stall_detection(), get_recorder().record_duration(Phase.LOADING):
        if is_first_call:
            context.start_mirror()
        _wait_for_reply(handshake)
    return paths.persistent


def _is_clean(error: BaseException | None) -> bool:
    """A script that has saved on SIGTERM may exit with any status, also before its own rank gets the signal."""
    if error is None:
        return True
    request = error if isinstance(error, SystemExit) else error.__cause__
    return isinstance(request, SystemExit) and (
        get_rank_context().sigterm.received or request.code in (None, 0, 128 + signal.SIGTERM)
    )


@contextmanager
def _observe_handler(handshake: MirrorHandshake) -> Iterator[None]:
    watcher = WriteWatcher(handshake.paths.persistent)
    try:
        yield
    except BaseException:
        watcher.poll()
        handshake.record_exit_from_handler(watcher.has_written_file)
        raise


def _wait_for_reply(handshake: MirrorHandshake) -> None:
    start_time = time.monotonic()
    while (reply := handshake.read_reply()) is None:
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > _ACKNOWLEDGEMENT_TIMEOUT_SECONDS and not handshake.is_acknowledged():
            raise RuntimeError("Call `get_persistent_directory()` in the task function, and pass its result on.")
        if elapsed_seconds > _RESTORE_TIMEOUT_SECONDS:
            raise StorageError(f"Could not restore the persistent directory in {_RESTORE_TIMEOUT_SECONDS:g} s.")
        time.sleep(_POLL_SECONDS)
    error, is_retryable = reply
    if error:
        raise (StorageError if is_retryable else RuntimeError)(error)
