"""Decides when a job that makes no progress is logged, and when it fails."""

WARNING_TIMEOUT_SECONDS = 300.0


class StallDetector:
    """`progress_time` is when a rank last wrote output, started a collective or was seen at another line."""

    def __init__(self, stall_timeout: float | None) -> None:
        self._timeout = stall_timeout
        self._warned_progress_time = float("-inf")

    def check_timeout(self, progress_time: float, now: float) -> str:
        """Return the failure summary if `stall_timeout` has expired, or else ""."""
        if self._timeout is None or now - progress_time <= self._timeout:
            return ""
        return f"has stalled: {_describe_stall(now - progress_time)} (`stall_timeout`)."

    def check_warning(self, progress_time: float, now: float) -> str:
        """Return a warning once for each stall, or else ""."""
        # A follower's `progress_time` varies with network delay, so a new stall must start well after the last one.
        if (
            now - progress_time <= WARNING_TIMEOUT_SECONDS
            or progress_time - self._warned_progress_time <= WARNING_TIMEOUT_SECONDS
        ):
            return ""
        self._warned_progress_time = progress_time
        return f"The job seems to have stalled and is left running: {_describe_stall(now - progress_time)}."


def _describe_stall(idle_seconds: float) -> str:
    return f"no rank has printed, finished a collective or moved to another line for {idle_seconds:.0f} s"
