"""The files from which Flyte reads an attempt's result: `outputs.pb` and `error.pb`.

A pod writes `error.pb` itself. An SDK would prepend its own frames, repeat the message, and choose the error's kind by
its own rules.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from typing import Any, ClassVar

from google.protobuf.message import DecodeError

from ..diagnostics.process_result import (
    INTERRUPTED_ERROR_CODE,
    MAX_DETAIL_BYTES,
    MAX_SUMMARY_BYTES,
    FailureRole,
    ProcessResult,
    ResultKind,
    truncate_text,
)
from ..job_context import JobContext
from ..log import log
from ..storage import call_with_retries, call_with_timeout, list_names

WRITE_TIMEOUT_SECONDS = 600.0
OUTPUTS_FILE = "outputs.pb"
_ERROR_FILE_PATTERN = "error*.pb"
_USER_ORIGIN, SYSTEM_ORIGIN = 1, 2  # `ExecutionError.ErrorKind` of both Flyte versions.


class StoredResultFiles:
    """Implements `ResultFiles` for the output prefix `prefix`. Each front end has a subclass."""

    document_class: ClassVar[Any]  # The protobuf message `ErrorDocument`.

    def __init__(self, job_context: JobContext, prefix: str) -> None:
        self._prefix, self._filesystem = prefix, job_context.get_filesystem(prefix)

    def has_result(self, include_interruption: bool = False, is_poll: bool = False) -> bool:
        has_outputs, errors = self._read_results(include_interruption, is_poll)
        return has_outputs or bool(errors)

    def read_failure(self, is_poll: bool = False) -> ProcessResult | None:
        _, errors = self._read_results(include_interruption=False, is_poll=is_poll)
        if not errors:
            return None
        error = next(iter(errors.values()))
        traceback, _, message = error.message.rpartition("\nMessage:\n")  # flytekit's format.
        first_line, _, other_lines = message.strip().partition("\n")
        pod = getattr(error, "worker", "")  # Flyte 2's message has no such field.
        predicate = "failed" if pod else "has a pod that failed"
        return ProcessResult(
            ResultKind.NOT_STARTED,
            FailureRole.ROOT_CAUSE,
            f"{predicate} before it could join: {truncate_text(first_line, MAX_SUMMARY_BYTES)}",
            truncate_text(traceback or other_lines.strip(), MAX_DETAIL_BYTES),
            retryable=error.kind == error.RECOVERABLE,
            is_system_error=error.origin == SYSTEM_ORIGIN,
            error_code=error.code,
            pod=pod,
        )

    def write_error(self, message: str, cause: ProcessResult, timestamp: float | None = None) -> None:
        document, path = self._build_document(message, cause, timestamp or time.time()), f"{self._prefix}/error.pb"

        def write() -> None:
            if not self._is_superseded(cause, path):
                self._filesystem.pipe_file(path, document.SerializeToString())

        # After any other cause the job has run, and a denial may be an outage.
        has_failed_at_start = cause.rank is None and cause.kind is ResultKind.RAISED and not cause.retryable
        self._write_with_retries(write, path, is_denial_final=has_failed_at_start)

    def delete_errors(self) -> None:
        """Flyte prefers any error file to the outputs, and an earlier pod of this attempt may have written one."""

        def delete() -> None:
            for name in list_names(self._filesystem, self._prefix):
                if fnmatch(name, _ERROR_FILE_PATTERN):
                    with suppress(FileNotFoundError):
                        self._filesystem.rm(f"{self._prefix}/{name}")

        call_with_retries(delete, f"delete an earlier error file from {self._prefix}")

    def _build_document(self, message: str, cause: ProcessResult, timestamp: float) -> Any:
        """A subclass first applies its backend's rules to the code and the kind of `cause`."""
        document = self.document_class()
        error = document.error
        error.code, error.message = cause.error_code, message
        error.kind = error.RECOVERABLE if cause.retryable else error.NON_RECOVERABLE
        error.origin = SYSTEM_ORIGIN if cause.is_system_error else _USER_ORIGIN
        return document

    def _is_interruption(self, error: Any) -> bool:
        """Return whether the stored `error` is void if the attempt's pods start again."""
        return error.code == INTERRUPTED_ERROR_CODE

    def _is_superseded(self, cause: ProcessResult, path: str) -> bool:
        """Return whether the end of the job, or another pod's failure, is stored and may have led to `cause`."""
        if (
            not (cause.is_system_error and cause.retryable and cause.rank is None)
            or cause.kind is ResultKind.NOT_STARTED
        ):
            return False
        has_outputs, errors = self._list_results(include_interruption=False)
        return has_outputs or path in errors or bool(errors and cause.error_code == INTERRUPTED_ERROR_CODE)

    def _write_with_retries(self, write: Callable[[], None], path: str, is_denial_final: bool = False) -> None:
        """Without the file, Flyte would report a generic failure."""
        deadline = time.monotonic() + WRITE_TIMEOUT_SECONDS
        call_with_retries(
            write,
            f"write {path}",
            is_denial_final=is_denial_final,
            should_continue=lambda _: time.monotonic() < deadline,
        )

    def _read_results(self, include_interruption: bool, is_poll: bool) -> tuple[bool, dict[str, Any]]:
        list_results = partial(self._list_results, include_interruption)
        if not is_poll:
            return call_with_retries(list_results, f"read the result files in {self._prefix}")
        try:
            return call_with_timeout(list_results)
        except Exception as error:
            log.warning("Could not read %s: %s", self._prefix, error)
            return False, {}

    def _list_results(self, include_interruption: bool) -> tuple[bool, dict[str, Any]]:
        """Return whether the outputs exist, and the stored errors by path."""
        names = list_names(self._filesystem, self._prefix)
        errors = {}
        for path in (f"{self._prefix}/{name}" for name in names if fnmatch(name, _ERROR_FILE_PATTERN)):
            with suppress(FileNotFoundError, DecodeError):  # Its writer has deleted it, or was killed.
                errors[path] = self.document_class.FromString(self._filesystem.cat_file(path)).error
        return OUTPUTS_FILE in names, {
            path: error
            for path, error in errors.items()
            if error.message and (include_interruption or not self._is_interruption(error))
        }
