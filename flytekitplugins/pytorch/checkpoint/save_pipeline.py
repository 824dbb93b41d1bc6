"""`SavePipeline`: a training's background work. One snapshot may be staged while an earlier one is uploaded."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..rank_context import get_rank_context
from ..report.metrics import Phase
from ..report.recorder import get_recorder
from ..storage import start_in_daemon_thread
from .outages import OutageTolerance

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class _Operation:
    future: Future[Any]
    tolerance: OutageTolerance


class SavePipeline:
    """Staging uses the manager's group, and an upload has its own."""

    def __init__(self) -> None:
        # Their threads exit when this object is collected.
        self._staging_executor = ThreadPoolExecutor(1, "flyte-pytorch-stage")
        self._upload_executor = ThreadPoolExecutor(1, "flyte-pytorch-save")
        self._staging: _Operation | None = None
        self._upload: _Operation | None = None

    def submit_staging[T](self, stage: Callable[[], T], tolerance: OutageTolerance) -> Future[T]:
        self._staging = _Operation(self._staging_executor.submit(stage), tolerance)
        get_rank_context().background_waits.add(self.wait)
        return self._staging.future

    def submit_upload(self, upload: Callable[[], None], tolerance: OutageTolerance, is_retained: bool) -> Future[None]:
        """It follows the latest staging. A rank that fails leaves the upload of a retained snapshot unfinished."""
        staging = self._staging

        def run() -> None:
            if staging:
                staging.future.result()
            upload()

        future = start_in_daemon_thread(run, "flyte-pytorch-save") if is_retained else self._upload_executor.submit(run)
        self._upload = _Operation(future, tolerance)
        get_rank_context().background_waits.add(self.wait)
        return future

    def _list_pending(self, includes_upload: bool) -> list[_Operation]:
        operations = (self._staging, self._upload if includes_upload else None)
        return [operation for operation in operations if operation and not operation.future.done()]

    def is_busy(self, includes_upload: bool = True) -> bool:
        return bool(self._list_pending(includes_upload))

    def is_in_outage(self, includes_upload: bool) -> bool:
        return any(operation.tolerance.has_failed for operation in self._list_pending(includes_upload))

    def poll(self, includes_upload: bool) -> None:
        self._wait_for(self._list_pending(includes_upload), _POLL_SECONDS)

    def wait_without_raising(self, includes_upload: bool, limits_outage: bool = True) -> None:
        """Errors are left for `wait`."""
        for operation in self._list_pending(includes_upload) if limits_outage else ():
            operation.tolerance.limit_wait()
        self._wait_for(self._list_pending(includes_upload), None)

    def wait(self, includes_upload: bool = True, limits_outage: bool = True) -> None:
        """Raise the error of any operation that has ended. Without `limits_outage`, a longer outage is waited out."""
        self.wait_without_raising(includes_upload, limits_outage)
        operations, self._staging = [self._staging], None
        if not self.is_busy():
            operations, self._upload = [*operations, self._upload], None
            self.detach()
        for operation in filter(None, operations):
            operation.future.result()

    def detach(self) -> None:
        """The rank may now end without waiting."""
        get_rank_context().background_waits.discard(self.wait)

    @staticmethod
    def _wait_for(operations: list[_Operation], timeout: float | None) -> None:
        if operations:
            with get_rank_context().pause_stall_detection(), get_recorder().record_duration(Phase.SAVING):
                concurrent.futures.wait([operation.future for operation in operations], timeout)
