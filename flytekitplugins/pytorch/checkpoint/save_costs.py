"""`SaveCosts`: what a training's saves have cost, and the default intervals that follow from it."""

import math
import time
from collections import deque
from dataclasses import dataclass

from ..api.world import get_world

MEASURED_SNAPSHOT_COUNT = 3  # The first two allocate their memory.
_INTERVAL_PER_COST = 100  # Snapshots take 1% of the time.
_INTERVAL_PER_STAGING = 5  # Their background work takes at most a fifth of the time.
_INTERVAL_PER_UPLOAD = 2  # Uploads leave the network to the gradients for half of the time.
_INTERVAL_PER_CONTENDED_UPLOAD = 20  # For a training that keeps the CPU busy.


@dataclass
class SnapshotCost:
    stall_seconds: float = 0.0
    step_wait_seconds: float = 0.0  # How long the next `optimizer.step()` has waited.
    staging_seconds: float = 0.0
    cpu_seconds: float = 0.0  # Of the staging.


def compute_snapshot_interval(cost: SnapshotCost, busy_fraction: float, time_between_faults: float) -> float:
    """Return the seconds between snapshots. With frequent faults it is Young's optimum, `sqrt(2 * cost * MTBF)`.

    Background work slows the training for the `busy_fraction` of the time in which that computes.
    """
    lost_seconds = max(cost.stall_seconds + cost.step_wait_seconds + busy_fraction * cost.cpu_seconds, 1e-6)
    return max(
        min(_INTERVAL_PER_COST * lost_seconds, math.sqrt(2 * lost_seconds * time_between_faults)),
        _INTERVAL_PER_STAGING * (cost.stall_seconds + cost.staging_seconds),
    )


class SaveCosts:
    def __init__(self) -> None:
        self.latest_snapshot, self._snapshots = SnapshotCost(), deque[SnapshotCost](maxlen=MEASURED_SNAPSHOT_COUNT)
        self.upload_seconds, self.upload_start_time = 0.0, -math.inf
        # Over all rounds and attempts of the run.
        self.resume_count, self.run_start_time = 0, time.monotonic()

    @property
    def time_between_faults(self) -> float:
        return (time.monotonic() - self.run_start_time) / self.resume_count if self.resume_count else math.inf

    def record_stall(self, seconds: float) -> None:
        """Call this after a loop's own save."""
        self.latest_snapshot.stall_seconds = seconds
        self._snapshots.append(self.latest_snapshot)

    def get_snapshot_interval(self, busy_fraction: float, is_retained: bool) -> float:
        """The first snapshots follow each other closely, and measure the cost."""
        is_measuring = is_retained and len(self._snapshots) < MEASURED_SNAPSHOT_COUNT
        time_between_faults = 0 if is_measuring else self.time_between_faults
        return min(
            (compute_snapshot_interval(cost, busy_fraction, time_between_faults) for cost in self._snapshots), default=0
        )

    def is_upload_due(self, busy_fraction: float) -> bool:
        contention = busy_fraction * (get_world().device.type == "cpu")
        factor = _INTERVAL_PER_UPLOAD + contention * (_INTERVAL_PER_CONTENDED_UPLOAD - _INTERVAL_PER_UPLOAD)
        return time.monotonic() - self.upload_start_time >= factor * self.upload_seconds
