"""Exits a forked rank as Python exits a program, but without finalizing the preloaded libraries.

Threads are joined, exit handlers run and open files are closed. A plain exit would also tear down torch and every other
preloaded module, which writes to the memory pages that all ranks share. That delays each restart and each call.
"""

import atexit
import ctypes
import functools
import gc
import io
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NoReturn

_MAX_OWNERSHIP_DEPTH = 6  # From a text stream down to the file under its archive.
# Generators, event loops, sockets and torch's objects have finalizers, but hold no unwritten data. Daemon threads, such
# as flytekit's event loop, may still be using them.
_PACKAGES_WITHOUT_WRITERS = ("builtins", "asyncio", "_asyncio", "socket", "_socket", "ssl", "torch")


_preloaded_modules: dict[str, ModuleType] = {}  # The modules that this rank inherits from the fork server.


def record_preloaded_modules() -> None:
    """Call this in the fork server after its imports. In a rank, it would copy the memory page of every module."""
    _preloaded_modules.update(sys.modules)
    for finalizer in [value for value in gc.get_objects() if type(value) is weakref.finalize]:
        # These finalizers only unregister torch's operators from its dispatcher.
        if (info := finalizer.peek()) and info[1].__module__ == "torch.library":
            finalizer.atexit = False


class _RankStartMarker:
    """A marker that is created when the rank starts."""


_markers: list[_RankStartMarker] = []


def _list_rank_objects() -> list[Any]:
    """Return the objects that this rank has created. `gc.get_objects` omits the fork server's, which are frozen."""
    candidates = gc.get_objects()
    if _RankStartMarker not in map(type, candidates):  # The user has called `gc.freeze()`.
        gc.unfreeze()
        return gc.get_objects()
    return candidates


def prepare_fast_exit() -> None:
    """Call this in a new rank, before it loads any library of its own."""
    _markers.append(_RankStartMarker())
    preloaded, libc = _preloaded_modules, ctypes.CDLL(None)
    if not preloaded and gc.get_freeze_count():  # Forked from a pod's first process, with only the SDK loaded.
        preloaded.update(sys.modules)
    if preloaded and hasattr(libc, "on_exit"):
        # C exit handlers run in reverse order: those of libraries that the rank loads, then `fflush`, then `_exit`,
        # which skips those of the preloaded libraries.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def exit_rank(status: int) -> NoReturn:
    """Exit without unwinding, because in a pod the outer frames belong to the process that was forked."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if preloaded := _preloaded_modules:
        _finalize_writers()
        # Python clears the live modules in `sys.modules` in reverse order. So list only the rank's own, and keep them
        # alive: flytekit holds references to the globals of a module that has been deallocated.
        rank_modules = {name: module for name, module in sys.modules.items() if preloaded.get(name) is not module}
        exit_module = ModuleType("last")
        vars(exit_module)["end"] = _ExitOnDeletion(status)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((preloaded, rank_modules, exit_module)))
        retained_modules = (
            {name: sys.modules[name] for name in ("sys", "builtins")} | {"<last>": exit_module} | rank_modules
        )
        sys.modules.clear()
        sys.modules.update(retained_modules)
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError("Py_Exit does not return.")


class _ExitOnDeletion:
    """Skips the rest of Python's finalization, which only frees memory and would copy shared pages to do so."""

    def __init__(self, status: int) -> None:
        self._status = status

    def __del__(self) -> None:
        gc.collect()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        ctypes.PyDLL(None).exit(self._status)


def _finalize_writers() -> None:
    """Close the files that this rank left open, even if a preloaded library holds them. Wrappers are closed first."""
    writers = {id(value): value for value in _list_rank_objects() if _may_hold_data(value)}
    owned_ids = {key: set(_iterate_reachable_ids(writer)) & set(writers) for key, writer in writers.items()}
    while writers:
        # All, in a cycle.
        unowned_ids = set(writers).difference(*(owned_ids[key] for key in writers)) or set(writers)
        for key in sorted(unowned_ids, key=lambda key: isinstance(writers[key], io.IOBase)):
            # Unlike calling `__del__`, this marks the object as finalized, so it is not finalized twice.
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(writers.pop(key)))


def _iterate_reachable_ids(start: object) -> Iterator[int]:
    visited_ids, layer = {id(start)}, [start]
    for _ in range(_MAX_OWNERSHIP_DEPTH):
        candidates = {id(value): value for value in gc.get_referents(*layer) if id(value) not in visited_ids}
        visited_ids.update(candidates)
        layer = [
            value for value in candidates.values() if not issubclass(type(value), type | ModuleType | FunctionType)
        ]
        yield from candidates


def _may_hold_data(value: Any) -> bool:
    value_type: Any = type(value)
    if not _has_finalizer(value_type):
        return False
    if not isinstance(value, io.IOBase):
        return True
    with suppress(Exception):  # It has no file descriptor.
        if value.fileno() <= 2:
            return False
    with suppress(Exception):  # It is already closed.
        return value.writable()
    return False


@functools.cache
def _has_finalizer(value_type: type) -> bool:
    holds_no_data = str(value_type.__module__).partition(".")[0] in _PACKAGES_WITHOUT_WRITERS
    return not holds_no_data and any("__del__" in vars(base) for base in value_type.__mro__)
