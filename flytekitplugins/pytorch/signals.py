"""Signal handlers, and the record of whether this process has received SIGTERM.

A process learns of SIGTERM in one of three ways:

- A supervisor runs no user code, so its own handler always sees the signal.
- A pod's only rank has a parent that writes to a pipe, which also works if C code has replaced the handler.
- Any other rank, including a local caller, wraps each Python handler that the user installs. See `watch`.
"""

import _signal
import atexit
import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any, NoReturn


class Terminated(BaseException):
    """Unwinds the task function after SIGTERM. `except Exception` does not catch it."""


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def override_handlers(handlers: Mapping[signal.Signals, Any]) -> Iterator[None]:
    """Install `handlers` for the block. Only the main thread can, so in other threads this does nothing."""
    with ExitStack() as stack:
        for signal_number, handler in handlers.items():
            # `getsignal` returns None for a handler that C code installed, which could not be restored.
            if _is_main_thread() and signal.getsignal(signal_number) is not None:
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield


class SigtermMonitor:
    """Records SIGTERM, even if the user's own handler receives it."""

    def __init__(self, sigterm_pipe: int | None = None) -> None:
        """`sigterm_pipe` is a descriptor that a parent process writes to before it forwards SIGTERM."""
        self.receive_time: float | None = None  # On the monotonic clock.
        self._is_deferred, self._is_recorded = False, threading.Event()
        self._sigterm_pipe = sigterm_pipe
        self.observe_user_handler: Callable[[], AbstractContextManager[None]] = nullcontext  # Entered while it runs.

    @property
    def received(self) -> bool:
        if self._sigterm_pipe is not None and select.select([self._sigterm_pipe], [], [], 0)[0]:
            self.record()
        return self.receive_time is not None

    def record(self) -> None:
        """A caller may also use this to stop a job as SIGTERM would."""
        if self.receive_time is None:  # So that a second signal cannot wait for the event's lock within the first.
            self.receive_time = time.monotonic()
            self._is_recorded.set()

    def wait(self, timeout: float | None) -> bool:
        """Return `received`, as soon as a handler has recorded the signal."""
        return self._is_recorded.wait(timeout) or self.received

    def record_permanently(self) -> None:
        """Record SIGTERM and otherwise ignore it, for the rest of this process's life."""
        signal.signal(signal.SIGTERM, _RecordingHandler(self, None))
        # Python resets its handlers before it unloads libraries. If SIGTERM killed the pod then, Flyte would not read
        # its result files.
        atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)

    @contextmanager
    def record_temporarily(self) -> Iterator[None]:
        """Record SIGTERM and otherwise ignore it during the block."""
        with override_handlers({signal.SIGTERM: _RecordingHandler(self, None)}):
            yield

    @contextmanager
    def watch(self, unwind: bool) -> Iterator[None]:
        """Record SIGTERM during the block, whichever Python handler the user installs.

        With `unwind`, a SIGTERM that would kill the process raises `Terminated` instead, at most once.
        """
        if not _is_main_thread() or (previous_handler := signal.getsignal(signal.SIGTERM)) is None:
            yield
            return
        _reset_handler_in_forks()
        # Python has no hook for "a handler has run", and asyncio takes the wakeup descriptor for itself.
        set_handler, get_handler, pid = _signal.signal, _signal.getsignal, os.getpid()
        unwinder = _UnwindingHandler()

        def set_handler_with_proxy(signal_number: int, handler: Any) -> Any:
            if signal_number == signal.SIGTERM and os.getpid() == pid:
                # asyncio restores the default action when its loop closes. That would end the pod with no result file.
                handler = unwinder if unwind and handler == signal.SIG_DFL else handler
                handler = _UserHandlerProxy(self, handler) if callable(handler) else handler
            return _unwrap_handler(set_handler(signal_number, handler))

        _signal.signal = set_handler_with_proxy
        _signal.getsignal = lambda signal_number: _unwrap_handler(get_handler(signal_number))
        try:
            signal.signal(signal.SIGTERM, unwinder if unwind else previous_handler)
            yield
        finally:
            unwinder.is_armed = False
            _signal.signal, _signal.getsignal = set_handler, get_handler
            signal.signal(signal.SIGTERM, previous_handler)

    @contextmanager
    def defer_temporarily(self) -> Iterator[None]:
        """Call `defer`, and undo it after the block unless SIGTERM was already deferred."""
        was_deferred = self._is_deferred
        self.defer()
        try:
            yield
        finally:
            handler = signal.getsignal(signal.SIGTERM)
            if not was_deferred and _is_main_thread():
                self._is_deferred = False
                if isinstance(handler, _RecordingHandler) and handler._next_handler is not None:
                    signal.signal(signal.SIGTERM, handler._next_handler)

    def raise_terminated(self) -> NoReturn:
        """Unwind the task function, also in a rank that has learned of the signal only from its peers."""
        self.record()
        raise Terminated

    def defer(self) -> bool:
        """Stop SIGTERM from ending this process. Return whether it was received, without a system call."""
        handler = signal.getsignal(signal.SIGTERM)  # The user may have reset it since the last call.
        is_handled = callable(handler) and not isinstance(handler, _UnwindingHandler)
        if not (self._is_deferred and is_handled) and _is_main_thread():
            _reset_handler_in_forks()
            signal.signal(signal.SIGTERM, _RecordingHandler(self, handler))
            self._is_deferred = True
        return self.receive_time is not None


class _RecordingHandler:
    """Records the signal, and then calls `next_handler` if that is callable."""

    def __init__(self, sigterm: SigtermMonitor, next_handler: Any) -> None:
        self._sigterm, self._next_handler = sigterm, next_handler

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self._sigterm.record()
        if callable(self._next_handler):
            self._next_handler(signal_number, frame)


class _UserHandlerProxy(_RecordingHandler):
    """Wraps a handler that the user installed. `signal.getsignal` returns the wrapped handler."""

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self._sigterm.record()
        with self._sigterm.observe_user_handler():
            self._next_handler(signal_number, frame)


def _unwrap_handler(handler: Any) -> Any:
    return handler._next_handler if isinstance(handler, _UserHandlerProxy) else handler


class _UnwindingHandler:
    """A handler that raises `Terminated` once, so that a second SIGTERM cannot interrupt the cleanup."""

    is_armed = True

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        # Lightning's handler calls the previous handler, and must be able to stop at the end of its step.
        is_installed = signal.getsignal(signal.SIGTERM) is self
        if self.is_armed and is_installed:
            self.is_armed = False
            raise Terminated


@functools.cache
def _reset_handler_in_forks() -> None:
    """Restore the default action in forks, because a process pool stops its workers with SIGTERM."""

    def reset() -> None:
        handler = signal.getsignal(signal.SIGTERM)
        if isinstance(handler, _UnwindingHandler | _RecordingHandler):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=reset)
