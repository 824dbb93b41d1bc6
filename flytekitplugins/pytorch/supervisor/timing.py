"""A supervisor's clock, polling intervals and timers."""

import threading
import time

FIRST_LOG_DELAY_SECONDS = 5.0
_LOG_INTERVAL_SECONDS = 30.0
_STORAGE_POLL_INTERVAL_SECONDS = 1.0
_MAX_CLOCK_ADVANCE_SECONDS = 1.0


class _ActiveClock:
    """A monotonic clock that advances by at most 1 s between readings.

    It excludes time during which this process was paused, which would otherwise look like a peer's missed heartbeats.
    """

    def __init__(self) -> None:
        self._time = self._last_reading = time.monotonic()
        self._lock = threading.Lock()

    def read(self) -> float:
        with self._lock:
            previous_reading, self._last_reading = self._last_reading, time.monotonic()
            self._time += min(self._last_reading - previous_reading, _MAX_CLOCK_ADVANCE_SECONDS)
            return self._time


get_active_time = _ActiveClock().read


def get_poll_interval(seconds_since_change: float) -> float:
    """Poll quickly while the job's state is changing, and slowly while the ranks train."""
    return min(0.25, 0.01 + seconds_since_change / 20)


class IntervalTimer:
    def __init__(self, first_due_time: float, interval: float) -> None:
        self._due_time, self._interval = first_due_time, interval

    def is_due(self, now: float) -> bool:
        """Return whether the timer has expired. If so, restart it."""
        if now < self._due_time:
            return False
        self._due_time = now + self._interval
        return True


class JoinTimers:
    """While a pod waits for others, it polls for their result files and logs which pods are missing."""

    def __init__(self, now: float) -> None:
        self.storage_poll = IntervalTimer(now + _STORAGE_POLL_INTERVAL_SECONDS, _STORAGE_POLL_INTERVAL_SECONDS)
        self.log_message = IntervalTimer(now + FIRST_LOG_DELAY_SECONDS, _LOG_INTERVAL_SECONDS)
