"""The metadata files through which the attempts of one task execution find each other's checkpoints."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ..errors import JobFailedError
from ..job_context import JobContext
from ..log import log
from ..rank_context import get_rank_context
from ..settings import SECONDS_AFTER_GRACE
from ..signals import SigtermMonitor
from ..storage import call_with_retries, read_json, write_json

_ROOTS_FILE = ".roots.json"  # A training's name cannot start with a dot.
_SIGTERM_POLL_SECONDS = 0.1
_ANNOUNCEMENT_INTERVAL_SECONDS = 1.0
_ANNOUNCEMENT_POLL_SECONDS = 0.25
ANNOUNCEMENT_TIMEOUT_SECONDS = 5.0  # A pod that has not renewed its announcement for this long has been killed.


def find_checkpoint_roots(job_context: JobContext) -> list[str]:
    """Return the checkpoint roots of this attempt and of all earlier ones, newest first, and store the list.

    Flyte names only the previous attempt, which may have ended before its first save. In a recovered execution, that is
    the last attempt of another execution, so the list is also stored in the root itself.
    """
    roots, paths = job_context.get_checkpoint_roots(), job_context.get_metadata_paths("checkpoint-roots")
    if not (roots and paths):
        return roots
    root_paths = [f"{root}/{_ROOTS_FILE}" for root in roots]

    def read_roots(path: str) -> list[str]:
        read = partial(read_json, job_context.get_filesystem(path), path)
        return call_with_retries(read, f"read {path}", is_denial_final=True) or []

    earlier_roots: list[str] = next(filter(None, map(read_roots, [*paths[1:], *root_paths[1:]])), [])
    roots = list(dict.fromkeys([*roots, *earlier_roots]))
    for path in [paths[0], *root_paths[: len(roots) > 1]]:
        call_with_retries(
            partial(write_json, job_context.get_filesystem(path), path, roots), f"write {path}", is_denial_final=True
        )
    return roots


def pass_on_checkpoint_roots(job_context: JobContext) -> None:
    """Call this at an attempt's start, because it may fail before its ranks look for a checkpoint."""
    if len(job_context.get_checkpoint_roots()) > 1:
        with suppress(JobFailedError):  # A task that uses checkpoints gets the error then.
            find_checkpoint_roots(job_context)


@contextmanager
def announce_shutdown(
    job_context: JobContext, sigterm: SigtermMonitor, grace_seconds: float, pod_uid: str
) -> Iterator[None]:
    """After SIGTERM, renew `stopping.json` until the block ends. Other pods may start while this one still saves."""
    if not (paths := job_context.get_metadata_paths("stopping")):
        yield
        return
    filesystem, has_ended = job_context.get_filesystem(paths[0]), threading.Event()

    def announce() -> None:
        while not (has_ended.is_set() or sigterm.wait(_SIGTERM_POLL_SECONDS)):
            pass
        for count in itertools.count() if sigterm.received else ():
            announcement = {"pod": pod_uid, "grace": grace_seconds, "count": count, "ended": has_ended.is_set()}
            with suppress(Exception):  # Without the file, the next pods resume correctly from an older step.
                write_json(filesystem, paths[0], announcement)
            if announcement["ended"]:
                return
            has_ended.wait(_ANNOUNCEMENT_INTERVAL_SECONDS)

    (thread := threading.Thread(target=announce, name="flyte-pytorch-stop", daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join(ANNOUNCEMENT_TIMEOUT_SECONDS * sigterm.received)


def wait_for_shutdown(job_context: JobContext, attempt_index: int, own_pod_uid: str = "") -> str | None:
    """Wait for a leader that still saves after SIGTERM. Return the UID of the last one that got the signal.

    `attempt_index` is an index into `get_attempt_prefixes()`.
    """
    if len(paths := job_context.get_metadata_paths("stopping")) <= attempt_index:
        return None
    path = paths[attempt_index]
    read = partial(call_with_retries, partial(read_json, job_context.get_filesystem(path), path), f"read {path}")
    announcement, start_time = read(), time.monotonic()
    if not announcement or announcement["ended"] or announcement["pod"] == own_pod_uid:
        return announcement and announcement["pod"]
    log.warning("An earlier pod is still shutting down. Waiting up to %g s for its save.", announcement["grace"])
    renewal_time, deadline = start_time, start_time + announcement["grace"] + SECONDS_AFTER_GRACE
    while not announcement["ended"] and time.monotonic() < min(deadline, renewal_time + ANNOUNCEMENT_TIMEOUT_SECONDS):
        time.sleep(_ANNOUNCEMENT_POLL_SECONDS)
        if (latest := read()) not in (None, announcement):
            announcement, renewal_time = latest, time.monotonic()
    return announcement["pod"]


def wait_for_previous_attempt(job_context: JobContext) -> None:
    if not (context := get_rank_context()).has_waited_for_previous_attempt:
        context.has_waited_for_previous_attempt = True
        with context.pause_stall_detection():
            wait_for_shutdown(job_context, 1)
