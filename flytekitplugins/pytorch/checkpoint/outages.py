"""`OutageTolerance`: how long a save keeps trying while the object store fails."""

import math
import time

from ..errors import StorageError
from ..log import log
from ..report.recorder import get_recorder

BACKGROUND_TIMEOUT_SECONDS = 900.0
BLOCKING_TIMEOUT_SECONDS = 120.0  # From the moment when the program needs the save to be complete.
_LOG_INTERVAL_SECONDS = 60.0


class OutageTolerance:
    """One for each save."""

    def __init__(self, step: int) -> None:
        self._step, self._recorder = step, get_recorder()
        self._start_time, self._deadline, self._log_time = time.monotonic(), math.inf, -math.inf
        self.has_failed = False

    def limit_wait(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + BLOCKING_TIMEOUT_SECONDS)

    def should_continue(self, error: StorageError) -> bool:
        now = time.monotonic()
        if not self.has_failed:
            self.has_failed, self._deadline = True, min(self._deadline, now + BACKGROUND_TIMEOUT_SECONDS)
        self._recorder.record_failed_save(self._step, now - self._start_time)
        if now < self._deadline and now - self._log_time >= _LOG_INTERVAL_SECONDS:
            self._log_time = now
            log.warning(
                "The save of step %d has failed, and is tried again for up to %.0f s. %s",
                self._step,
                self._deadline - now,
                error,
            )
        return now < self._deadline
