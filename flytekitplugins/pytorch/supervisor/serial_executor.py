"""`SerialExecutor`: keeps the object store's operations out of the supervisor's loop."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from ..storage import start_in_daemon_thread


class SerialExecutor:
    """Runs calls one after another. Unlike a thread pool, it does not keep the process from exiting."""

    def __init__(self) -> None:
        self._latest: Future[Any] | None = None

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        previous = self._latest

        def run() -> Any:
            wait([previous] if previous else [])
            return function(*args)

        self._latest = future = start_in_daemon_thread(run, "flyte-pytorch-storage")
        return future
