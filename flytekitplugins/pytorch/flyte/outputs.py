"""Prepares rank 0's return value for flytekit's conversion, so that it is usable outside the job."""

from collections.abc import Iterator
from typing import Any

from flytekit import FlyteContextManager
from flytekit.exceptions.system import (
    FlyteDownloadDataException,
    FlyteNonRecoverableSystemException,
    FlyteUploadDataException,
)

from ..launcher import returned_values


def _list_outputs(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def is_lazy(value: Any) -> bool:
    """Return whether the user's code keeps running while flytekit converts `value`."""
    return any(isinstance(output, Iterator) for output in _list_outputs(value))


def is_transfer_error(error: BaseException) -> bool:
    return isinstance(error, FlyteUploadDataException | FlyteDownloadDataException)


def unwrap_system_error(error: BaseException) -> BaseException:
    return error.value if isinstance(error, FlyteNonRecoverableSystemException) else error


def unwrap_ddp(value: Any) -> Any:
    """flytekit keys an artifact's card and partitions by the identity of the output, so they are carried over."""
    tracker = FlyteContextManager.current_context().output_metadata_tracker
    metadata = [tracker and tracker.get(output) for output in _list_outputs(value)]
    value = returned_values.unwrap_ddp(value)
    for output, output_metadata in zip(_list_outputs(value), metadata, strict=True):
        if output_metadata:
            tracker.add(output, output_metadata)
    return value
