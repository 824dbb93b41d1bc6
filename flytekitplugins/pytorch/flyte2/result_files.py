"""Flyte 2's result files.

The backend starts an attempt again in the same prefix after a system failure, and reads `error.pb` before `outputs.pb`.
"""

from dataclasses import replace
from typing import Any

from flyteidl2.core.execution_pb2 import ErrorDocument

from ..diagnostics.process_result import ProcessResult, ResultKind
from ..job_context import JobContext
from ..launcher.result_files import OUTPUTS_FILE, SYSTEM_ORIGIN, StoredResultFiles
from .errors import apply_retry_rules


class Flyte2ResultFiles(StoredResultFiles):
    document_class = ErrorDocument

    def __init__(self, job_context: JobContext, prefix: str, sigterm_spends_retry: bool) -> None:
        super().__init__(job_context, prefix)
        self._sigterm_spends_retry = sigterm_spends_retry

    def write_outputs(self, data: bytes) -> None:
        """The pods of a suspended JobSet may still write an error, until they see the outputs."""
        path = f"{self._prefix}/{OUTPUTS_FILE}"
        self.delete_errors()
        self._write_with_retries(lambda: self._filesystem.pipe_file(path, data), path)
        self.delete_errors()

    def _build_document(self, message: str, cause: ProcessResult, timestamp: float) -> Any:
        if cause.kind is ResultKind.TERMINATED and self._sigterm_spends_retry:
            cause = replace(cause, is_system_error=False)
        return super()._build_document(message, apply_retry_rules(cause), timestamp)

    def _is_interruption(self, error: Any) -> bool:
        return error.origin == SYSTEM_ORIGIN and error.kind == error.RECOVERABLE

    def _is_superseded(self, cause: ProcessResult, path: str) -> bool:
        return super()._is_superseded(cause, path) or self._list_results(include_interruption=False)[0]
