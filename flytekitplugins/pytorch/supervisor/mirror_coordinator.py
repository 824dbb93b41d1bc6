"""The leader's decisions for the persistent directory: what the nodes restore, and when they capture a generation."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ..log import log
from ..repository.generations import GenerationStore
from .messages import Ending, MirrorRequest, MirrorStatus
from .mirror import describe_restore_error

FINAL_UPLOAD_TIMEOUT_SECONDS = 600.0
# Kubernetes kills a pod 10 s after `shutdown_grace`, and it must store its error before that.
_UPLOAD_SECONDS_AFTER_GRACE = 4.0

type Statuses = Mapping[int, MirrorStatus]  # By node rank.


class MirrorCoordinator:
    """It lasts for one round. Call `step` with the nodes' latest statuses, and send them all the result."""

    def __init__(self, store: GenerationStore, node_count: int, submit: Callable[..., Future[Any]]) -> None:
        """`submit` runs the store's blocking operations, one after another."""
        self._store, self._node_count, self._submit = store, node_count, submit
        self._request = MirrorRequest()
        self._operation: Future[Any] | None = submit(store.begin_round)
        self._is_sharded = self._was_sharded = self._has_requested_final = False
        self._ending_time: float | None = None

    def step(self, statuses: Statuses, lost_nodes: Collection[int], now: float, is_overdue: bool) -> MirrorRequest:
        """With `is_overdue`, the leader's pod is about to be killed."""
        members = {node: status for node, status in sorted(statuses.items()) if status.is_restored}
        if lost_nodes or any(status.is_interrupted for status in members.values()):
            self._request = replace(self._request, is_interrupted=True)
        has_ended = all(status.ending is not Ending.NONE or node in lost_nodes for node, status in members.items())
        has_ended &= len(members) > 0
        self._ending_time = (self._ending_time or now) if has_ended else None
        self._collect_operation()
        self._is_sharded = self._was_sharded or any(
            node > 0 and status.has_written_file for node, status in members.items()
        )
        if self._request.write_counts and not self._operation:
            self._commit_if_uploaded(statuses, lost_nodes)
        is_idle = not (self._request.write_counts or self._operation)
        has_succeeded = has_ended and all(status.ending is Ending.RETURNED for status in members.values())
        if is_idle and not (has_succeeded or self._has_requested_final or members.keys() & lost_nodes):
            self._has_requested_final = has_ended
            if self._should_capture(members, has_ended):
                write_counts = {node: status.write_count for node, status in members.items()}
                self._request, is_idle = (
                    replace(self._request, path=self._store.allocate_path(), write_counts=write_counts),
                    False,
                )
        is_expired = is_overdue or now - (self._ending_time or now) > FINAL_UPLOAD_TIMEOUT_SECONDS
        if is_expired and not (is_idle or self._request.is_finished):
            log.warning("The persistent directory's last upload has timed out. Raise `shutdown_grace`.")
        self._request = replace(self._request, is_finished=is_expired or has_succeeded or (has_ended and is_idle))
        return self._request

    def _should_capture(self, members: Statuses, has_ended: bool) -> bool:
        if not any(status.is_due for status in members.values()):
            return False
        if all(status.is_quiet for status in members.values()):
            return has_ended or not self._request.is_interrupted
        # If only the first node saves, the others may have been stopped in any way.
        return has_ended and all(
            status.ending is not Ending.ABRUPT or (node > 0 and not self._is_sharded)
            for node, status in members.items()
        )

    def _commit_if_uploaded(self, statuses: Statuses, lost_nodes: Collection[int]) -> None:
        request = self._request
        uploads = {
            node: statuses[node].upload for node in request.write_counts if statuses[node].answered_path == request.path
        }
        if None in uploads.values() or any(node not in uploads for node in request.write_counts.keys() & lost_nodes):
            self._request = replace(request, write_counts={})
        elif len(uploads) == len(request.write_counts):
            keeps_base = len(uploads) < self._node_count
            self._operation = self._submit(
                self._store.commit, request.path, list(uploads.values()), self._is_sharded, keeps_base
            )

    def _collect_operation(self) -> None:
        if not (self._operation and self._operation.done()):
            return
        operation, self._operation, request = self._operation, None, self._request
        error: Any = operation.exception()
        if request.write_counts and error:
            log.warning("The persistent directory could not be committed, and will be tried again: %r", error)
            self._request = replace(request, write_counts={})
        elif request.write_counts:
            self._request = replace(request, write_counts={}, committed_path=request.path)
        elif error:
            message, is_retryable = describe_restore_error(error, self._store.base_path or "")
            self._request = replace(request, base_error=message, is_error_retryable=is_retryable)
        else:
            base_path, self._was_sharded = operation.result()
            self._request = replace(request, base_path=base_path)


def is_upload_overdue(sigterm_time: float | None, grace_seconds: float) -> bool:
    return sigterm_time is not None and time.monotonic() > sigterm_time + grace_seconds + _UPLOAD_SECONDS_AFTER_GRACE
