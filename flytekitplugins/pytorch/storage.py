"""File operations that several layers share, and retries for those on an object store."""

import contextvars
import json
import os
import posixpath
import re
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import tenacity

from .errors import AccessDeniedError, StorageError

MAX_ATTEMPTS = 6
FIRST_BACKOFF_SECONDS = 0.5  # It doubles after each attempt.
REQUEST_TIMEOUT_SECONDS = 60.0  # A request's bytes get additional time.
_MIN_BYTES_PER_SECOND = 128 << 10
_OBSTORE_DENIAL = re.compile(r"non-2xx status code: 40[13]\b")
_MAX_TIMEOUTS = 2  # After this long, no further attempt starts.


def list_names(filesystem: Any, directory: str) -> list[str]:
    """Return the sorted names in `directory`, bypassing the listing cache, because other processes write there."""
    filesystem.invalidate_cache()
    try:
        return sorted(posixpath.basename(path.rstrip("/")) for path in filesystem.ls(directory, detail=False))
    except FileNotFoundError:
        return []


def read_json(filesystem: Any, path: str) -> Any:
    """Return None if the file does not exist, or was truncated because its writer was killed."""
    try:
        return json.loads(filesystem.cat_file(path))
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
        return None


def write_json(filesystem: Any, path: str, value: Any) -> None:
    filesystem.pipe_file(path, json.dumps(value).encode())


def link_or_copy(source: str, destination: str) -> None:
    """Prefer a hard link, which copies no data and also shows later writes to `source`."""
    try:
        os.link(os.path.realpath(source), destination)
    except OSError:
        shutil.copy2(source, destination)


def start_in_daemon_thread[T](operation: Callable[[], T], thread_name: str) -> Future[T]:
    """Unlike a thread pool, this does not keep the process from exiting if `operation` stalls."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(operation())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=thread_name, daemon=True).start()
    return future


def call_with_timeout[T](operation: Callable[[], T], byte_count: int = 0) -> T:
    """Raise `TimeoutError` if `operation` stalls, and abandon it. The stores' clients have no common timeout."""
    context = contextvars.copy_context()
    future = start_in_daemon_thread(lambda: context.run(operation), "flyte-pytorch-request")
    if not wait([future], timeout := REQUEST_TIMEOUT_SECONDS + byte_count / _MIN_BYTES_PER_SECOND).done:
        raise TimeoutError(f"The store did not answer within {timeout:.0f} s.")
    return future.result()


def call_with_retries[T](
    operation: Callable[[], T],
    description: str,
    non_retryable: tuple[type[Exception], ...] = (),
    *,
    byte_count: int = 0,
    is_denial_final: bool = False,
    should_continue: Callable[[StorageError], bool] = lambda _: False,
) -> T:
    """Call `operation`, retrying with exponential backoff. `description` completes the sentence "Could not ...".

    Exceptions in `non_retryable` propagate. Any other is retried, because each file system raises its own library's
    types, and becomes a `StorageError` after `MAX_ATTEMPTS`, unless `should_continue` starts as many again.
    `byte_count` is for `call_with_timeout`.
    """

    def is_retryable(error: BaseException) -> bool:
        if is_denial_final and is_access_denied(error):
            raise AccessDeniedError(
                f"Could not {redact_url(description)}, because access is denied: {error!r}. "
                "Let the task's service account list, read, write and delete there."
            ) from error
        return isinstance(error, Exception) and not isinstance(error, non_retryable)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_retryable),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS)
        | tenacity.stop_after_delay(_MAX_TIMEOUTS * REQUEST_TIMEOUT_SECONDS),
        wait=tenacity.wait_exponential(multiplier=FIRST_BACKOFF_SECONDS),
    )
    while True:
        try:
            return retrying(partial(call_with_timeout, operation, byte_count))
        except tenacity.RetryError as exhausted:
            cause, count = exhausted.last_attempt.exception(), exhausted.last_attempt.attempt_number
            error = StorageError(f"Could not {redact_url(description)} in {count} attempts: {cause!r}")
            if not should_continue(error):
                raise error from cause


def is_access_denied(error: BaseException) -> bool:
    """s3fs raises `PermissionError`, gcsfs an `OSError` or an error with `code`, and adlfs one with `status_code`.

    obstore often has the status only in its message. flytekit wraps any of these errors.
    """
    has_status = any(getattr(error, name, None) in (401, 403) for name in ("status_code", "code"))
    return (
        has_status
        or isinstance(error, PermissionError)
        or (type(error) is OSError and str(error).startswith("Forbidden"))
        or bool(_OBSTORE_DENIAL.search(str(error)))
        or (error.__cause__ is not None and is_access_denied(error.__cause__))
    )


def has_protocol(filesystem: Any, name: str) -> bool:
    return name in ([filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol)


def normalize_location(text: str) -> str:
    """Return a URL or an absolute local path, without a trailing slash."""
    text = re.sub(r"^([a-z][a-z0-9+]+):/+", r"\1://", text.removeprefix("file:"))  # `Path` drops one of the slashes.
    return text.rstrip("/") if "://" in text else "/" + os.path.abspath(os.path.expanduser(text)).lstrip("/")


def redact_url(url: str) -> str:
    """Return `url` without a password or a query, which may hold a token."""
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url).partition("?")[0] if "://" in url else url
