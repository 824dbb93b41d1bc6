"""Mirrors the persistent directory of a rank that has no supervisor."""

import threading
import time

from ..repository.generations import GenerationStore
from ..signals import SigtermMonitor
from ..supervisor.job import Job
from ..supervisor.mirror import NodeMirror
from ..supervisor.mirror_coordinator import MirrorCoordinator, is_upload_overdue
from ..supervisor.serial_executor import SerialExecutor

_POLL_SECONDS = 0.02


class InProcessMirror:
    def __init__(self, job: Job, sigterm: SigtermMonitor) -> None:
        self._job, self._sigterm = job, sigterm
        self._running: tuple[NodeMirror, threading.Thread] | None = None
        self._has_ended = False

    def start(self) -> None:
        storage = self._job.storage
        mirror = NodeMirror(storage.get_node_paths(0), 0, storage.get_filesystem)
        thread = threading.Thread(target=self._coordinate, args=(mirror,), name="flyte-pytorch-leader", daemon=True)
        self._running = mirror, thread
        thread.start()

    def _coordinate(self, mirror: NodeMirror) -> None:
        store = GenerationStore(self._job.storage.open_generation_repository)
        coordinator = MirrorCoordinator(store, 1, SerialExecutor().submit)
        while not (self._has_ended and mirror.is_finished):
            is_overdue = is_upload_overdue(self._sigterm.receive_time, self._job.settings.shutdown_grace)
            mirror.apply_request(coordinator.step({0: mirror.status}, (), time.monotonic(), is_overdue))
            time.sleep(_POLL_SECONDS)
        mirror.close()

    def finish(self, has_returned: bool) -> None:
        """Wait for the last generation. The coordinator bounds that wait."""
        if self._running:
            mirror, thread = self._running
            mirror.record_interruption()
            mirror.record_ending(has_returned)
            self._has_ended = True
            thread.join()
