"""Maps between the core's errors and flytekit's exception types."""

from dataclasses import replace

from flytekit.exceptions.user import FlyteRecoverableException, FlyteUserException

from .. import errors


class JobFailedError(errors.JobFailedError, FlyteUserException):
    """The public `JobFailedError`, as a flytekit exception."""

    _ERROR_CODE = "USER:RuntimeError"
    error_code = _ERROR_CODE

    def __str__(self) -> str:
        return "".join(self.args)


class RetryableJobError(JobFailedError, FlyteRecoverableException):
    """A job failure that Flyte may retry."""

    error_code = FlyteRecoverableException.error_code


def classify_error(error: BaseException) -> errors.ErrorKind:
    kind = errors.classify_error(error)
    code = getattr(error, "error_code", None) or getattr(type(error), "error_code", None)
    return replace(
        kind,
        retryable=kind.retryable or isinstance(error, FlyteRecoverableException),
        code=str(code) if isinstance(code, str | int) else kind.code,
    )
