"""The leader's persistent state, `history.json`. The leader's pod can be restarted within one attempt."""

import functools
import os
import uuid
from dataclasses import dataclass

from ..diagnostics.root_cause import Round
from ..env_vars import POD_UID
from ..serialization import JsonModel, json_field


@dataclass(frozen=True)
class RestartCounts(JsonModel):
    """How many new rounds each kind of event has caused."""

    restarts: int = json_field("restarts", default=0)
    # Pods that joined, were preempted or were lost since the last new checkpoint.
    membership_changes: int = json_field("changes", default=0)
    # Container crashes within `Settings.uncounted_crash_limit`.
    crashes: int = json_field("crashes", default=0)


@dataclass(frozen=True)
class JobState(JsonModel):
    pod_uid: str = json_field("sandbox")  # The leader's.
    # The finished rounds, each with only its root cause.
    rounds: list[Round] = json_field("rounds", default_factory=list)
    restart_counts: RestartCounts = json_field("spent", default=RestartCounts())
    is_in_round: bool = json_field("is_in_round", default=False)
    is_terminated: bool = json_field("is_terminated", default=False)
    # A pod has exited with status 0, so it will not be restarted.
    has_released_pod: bool = json_field("has_dismissed", default=False)
    # The leader has ended its round after SIGTERM, and left the job to its replacement.
    is_handed_over: bool = json_field("handed_over", default=False)
    # The latest checkpoint at the time when `membership_changes` was last reset.
    checkpoint: str = json_field("checkpoint", default="")


@functools.cache
def get_pod_uid() -> str:
    """Return an ID that stays the same when Kubernetes restarts the container, and changes when it replaces the pod.

    Without the registered variable, each start counts as a replacement.
    """
    return os.environ.get(POD_UID) or uuid.uuid4().hex
