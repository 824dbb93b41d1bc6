"""Counts the events that cause a new round, against their limits."""

from dataclasses import replace

from ..settings import Settings
from .job_state import RestartCounts

MAX_MEMBERSHIP_CHANGES = 100
# After this many without a new checkpoint, a job that needs all of its pods ends with a system error, because only that
# makes Flyte move it to on-demand nodes.
MAX_POD_REPLACEMENTS = 3


class RestartLimiter:
    """Each `count_` method records one event, and returns whether another round may start."""

    def __init__(self, settings: Settings, restart_counts: RestartCounts, restarts_together: bool) -> None:
        self.restart_counts, self._settings = restart_counts, settings
        # Flyte 2, whose pods restart together, has no such fall-back.
        self._max_membership_changes = (
            MAX_MEMBERSHIP_CHANGES
            if settings.has_node_range or restarts_together
            else max(MAX_POD_REPLACEMENTS, settings.max_restarts)
        )

    @property
    def has_restarts_left(self) -> bool:
        return self.restart_counts.restarts < self._settings.max_restarts

    @property
    def has_membership_changes_left(self) -> bool:
        return self.restart_counts.membership_changes < self._max_membership_changes

    def count_failure(self) -> bool:
        was_within_limit = self.has_restarts_left
        self.restart_counts = replace(self.restart_counts, restarts=self.restart_counts.restarts + 1)
        return was_within_limit

    def count_membership_change(self) -> bool:
        was_within_limit = self.has_membership_changes_left
        self.restart_counts = replace(
            self.restart_counts, membership_changes=self.restart_counts.membership_changes + 1
        )
        return was_within_limit

    def count_crash(self, is_leader: bool) -> bool:
        if is_leader or self.restart_counts.crashes >= self._settings.uncounted_crash_limit:
            return self.count_failure()
        self.restart_counts = replace(self.restart_counts, crashes=self.restart_counts.crashes + 1)
        return True

    def uncount_membership_change(self) -> None:
        self.restart_counts = replace(
            self.restart_counts, membership_changes=max(0, self.restart_counts.membership_changes - 1)
        )

    def reset_membership_changes(self) -> None:
        self.restart_counts = replace(self.restart_counts, membership_changes=0)
