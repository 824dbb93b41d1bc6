"""Maps between the core's errors and Flyte 2's rules, under which all but a `NonRecoverableError` is retried."""

from dataclasses import replace

import flyte.errors

from .. import errors
from ..diagnostics.process_result import MEMORY_ADVICE, ProcessResult, ResultKind


class JobFailedError(errors.JobFailedError, flyte.errors.RuntimeUserError):
    """The public `JobFailedError`, as an exception of the SDK."""


class FinalJobError(JobFailedError, flyte.errors.NonRecoverableError):
    """A job failure that Flyte does not retry."""


def classify_error(error: BaseException) -> errors.ErrorKind:
    kind = errors.classify_error(error)
    is_final = isinstance(
        error, flyte.errors.NonRecoverableError | errors.AccessDeniedError | errors.TrainingConflictError
    )
    code = error.code if isinstance(error, flyte.errors.BaseRuntimeError) else kind.code or type(error).__name__
    return errors.ErrorKind(
        retryable=not is_final,
        is_system_error=kind.is_system_error or isinstance(error, flyte.errors.RuntimeSystemError),
        code=str(code),
        forbids_restart=is_final,
    )


def apply_retry_rules(cause: ProcessResult) -> ProcessResult:
    """From the codes, the SDK makes the `OOMError` and `TaskInterruptedError` that a driver task can catch."""
    if MEMORY_ADVICE in cause.summary:
        return replace(cause, error_code="OOMKilled")
    if cause.kind is ResultKind.TERMINATED:
        return replace(cause, error_code="Interrupted")
    return replace(
        cause,
        error_code=cause.error_code or "JobFailedError",
        retryable=cause.retryable or cause.kind is ResultKind.DIED,
    )


def make_exception(cause: ProcessResult, message: str) -> JobFailedError:
    cause = apply_retry_rules(cause)
    return JobFailedError(cause.error_code, message) if cause.retryable else FinalJobError(message, cause.error_code)
