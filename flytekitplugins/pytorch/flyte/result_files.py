"""Flyte 1's result files. flytekit writes `outputs.pb`."""

from dataclasses import replace

from flyteidl.core.errors_pb2 import ErrorDocument

from ..diagnostics.process_result import ProcessResult, ResultKind
from ..launcher.result_files import StoredResultFiles


class FlyteResultFiles(StoredResultFiles):
    document_class = ErrorDocument

    def _build_document(self, message: str, cause: ProcessResult, timestamp: float) -> ErrorDocument:
        plugin_code = cause.error_code if cause.kind in (ResultKind.TERMINATED, ResultKind.LOST) else ""
        code = (plugin_code or "SYSTEM") if cause.is_system_error else (cause.error_code or "USER:RuntimeError")
        document = super()._build_document(message, replace(cause, error_code=code), timestamp)
        document.error.worker = cause.pod
        document.error.timestamp.FromNanoseconds(int(timestamp * 1e9))
        return document
