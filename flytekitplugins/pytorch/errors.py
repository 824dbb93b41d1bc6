"""The errors that the plugin raises, and the attributes of an error that decide whether it is retried."""

from dataclasses import dataclass


class JobFailedError(Exception):
    """A job failed without an exception from the user's code: a rank crashed, a pod was lost, or the job stalled.

    Example:
        try:
            train()
        except JobFailedError as error:
            print(error)  # Rank 3 (node 1) was killed by SIGKILL. ...
    """


class StorageError(JobFailedError):
    """An object store operation failed on every retry."""


class AccessDeniedError(JobFailedError):
    """An object store has denied access to a path that this process has never written. A retry would not help."""


class TrainingConflictError(ValueError):
    """A checkpoint belongs to another training or job. No restart follows, because it could skip the other training."""


@dataclass(frozen=True)
class ErrorKind:
    retryable: bool = False
    is_system_error: bool = False  # Flyte does not count a system error against the task's `retries`.
    code: str = ""
    forbids_restart: bool = False  # Whether it ends the job although `max_restarts` is not used up.


def classify_error(error: BaseException) -> ErrorKind:
    """Classify the plugin's own errors. A front end extends this with the exception types of its SDK."""
    if isinstance(error, TrainingConflictError):
        return ErrorKind(code="USER:TrainingConflict", forbids_restart=True)
    return ErrorKind(retryable=True, is_system_error=True) if isinstance(error, StorageError) else ErrorKind()
