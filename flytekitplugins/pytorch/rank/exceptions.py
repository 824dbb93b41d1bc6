"""Sends a rank's exception to its own supervisor, so that a local caller can catch it by type."""

import copyreg
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import cloudpickle
from tblib import pickling_support


def copy_exception(error: BaseException) -> BaseException:
    """Return a shallow copy without calling `__init__`, whose parameters may differ from `args`."""
    copy = type(error).__new__(type(error), *error.args)
    copy.args, copy.__cause__, copy.__context__ = error.args, error.__cause__, error.__context__
    copy.__suppress_context__ = error.__suppress_context__
    vars(copy).update(vars(error))
    return copy


def _copy_message_only(error: BaseException) -> BaseException:
    """Return a copy without attributes, for an exception that holds an unpicklable object."""
    copy = type(error).__new__(type(error))
    copy.args = (str(error),)
    return copy.with_traceback(error.__traceback__)


@contextmanager
def temporary_reducers() -> Iterator[None]:
    """Remove the reducers that the block registers with `copyreg`, which are global to the process."""
    registered_types = set(copyreg.dispatch_table)
    try:
        yield
    finally:
        for added_type in set(copyreg.dispatch_table) - registered_types:
            del copyreg.dispatch_table[added_type]


def pickle_exception(error: BaseException) -> bytes:
    """Pickle several versions, most faithful first.

    Only cloudpickle can send a notebook's class, but it would send a copy of a script's class, so it comes second.
    """
    versions = []
    with temporary_reducers():
        for transform in (lambda unchanged: unchanged, _copy_message_only):
            for pickler in (pickle, cloudpickle):
                with suppress(Exception):
                    version = transform(error)
                    pickling_support.install(version)
                    versions.append(pickler.dumps(version))
    return pickle.dumps(versions)


def unpickle_exception(data: bytes) -> BaseException | None:
    for version in pickle.loads(data) if data else []:
        with suppress(Exception):
            error = pickle.loads(version)
            str(error)
            return error
    return None
