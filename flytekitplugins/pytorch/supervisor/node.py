"""`Node`: applies the leader's desired state to one pod's `RankGroup`, and reports the pod's status."""

import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace

from ..diagnostics.process_result import (
    FailureRole,
    ProcessResult,
    ResultKind,
    make_exception_result,
    make_pod_lost_result,
    make_sigterm_result,
)
from ..diagnostics.root_cause import format_stack_locations
from ..log import log
from ..repository.mirror_handshake import MirrorHandshake
from ..version import VERSION
from ..world import World
from .forkserver import ForkServerError
from .job import Job
from .messages import Action, DesiredState, MirrorRequest, PodStatus
from .mirror import NodeMirror
from .mirror_coordinator import is_upload_overdue
from .rank_group import RankGroup
from .serial_executor import SerialExecutor
from .snapshot_uploader import SnapshotUploader
from .timing import get_active_time

STOP_GRACE_SECONDS = 3.0  # Between SIGTERM and SIGKILL once a round has failed.
_SHORT_UPLOAD_SECONDS = 0.1  # Most pods have nothing to upload, and should not wait for the next poll.


class Node:
    def __init__(self, job: Job, ranks: RankGroup, snapshots: SnapshotUploader, pod_uid: str) -> None:
        self._job, self._ranks, self._snapshots = job, ranks, snapshots
        self._status = self._idle_status = PodStatus(
            uuid.uuid4().hex, job.topology.nproc_per_node, pod_uid=pod_uid, version=VERSION
        )
        self.has_uploaded_outputs = False  # Whether this follower has uploaded the output directory of its last round.
        self._desired_state = DesiredState()
        self._pod_failures: list[ProcessResult] = []
        self._mirrors: dict[int, NodeMirror] = {}  # By node rank.
        # The ranks' results are reported only after the last generation of the persistent directory.
        self._unreported_results: list[ProcessResult] | None = None
        self._sigterm_time: float | None = None
        self._upload: Future[None] | None = None  # Of the output directory, after the ranks have returned.

    @property
    def progress_time(self) -> float:
        return get_active_time() if self._snapshots.is_uploading else self._ranks.progress_time

    @property
    def _is_active(self) -> bool:
        return self._status.round >= 0 and self._status.results is None

    def get_status(self) -> PodStatus:
        if (shares := self._snapshots.list_shares()) != self._status.snapshots:
            self._status = replace(self._status, snapshots=shares)
        return self._status

    def upload_snapshots(self, paths: Sequence[str]) -> None:
        self._snapshots.upload(paths)

    def apply_desired_state(self, desired_state: DesiredState) -> None:
        if desired_state.round != self._status.round:
            self.close_mirrors()
            self._pod_failures, self._mirrors, self._unreported_results, self._upload = [], {}, None, None
            self._status = replace(
                self._idle_status,
                store_port=self._ranks.reset(is_in_round=desired_state.round >= 0),
                received_sigterm=self._status.received_sigterm,
                round=desired_state.round,
                stack_reply_count=self._status.stack_reply_count,
            )
        self._desired_state = desired_state
        if not self._is_active:
            return
        if desired_state.action is Action.STOP:
            self._ranks.has_round_failed = True
            self._record_interruption()
        for mirror in self._mirrors.values():
            mirror.apply_request(desired_state.mirror or MirrorRequest())
        if self._unreported_results is not None:
            self._status = replace(
                self._status, stack_reply_count=desired_state.stack_request_count, stacks=self._unreported_results
            )
            return self.wait(0)
        shutdown_grace = self._job.settings.shutdown_grace
        if self._status.received_sigterm and not self._ranks.is_stopping:
            self._record_pod_failure(make_sigterm_result())
            self._ranks.stop(shutdown_grace)
        if desired_state.action is not Action.RUN and not self._ranks.is_stopping:
            self._ranks.stop(shutdown_grace if desired_state.action is Action.DRAIN else STOP_GRACE_SECONDS)
        if desired_state.stack_request_count != self._status.stack_reply_count:
            stacks = self._ranks.collect_stacks()
            self._status = replace(self._status, stack_reply_count=desired_state.stack_request_count, stacks=stacks)
        self.wait(0)

    def terminate(self) -> None:
        if not self._status.received_sigterm:
            self._status, self._sigterm_time = replace(self._status, received_sigterm=True), time.monotonic()
            self.apply_desired_state(self._desired_state)

    def stop_without_leader(self) -> bool:
        """Stop the ranks because the leader is unreachable. Return whether all have exited."""
        self.close_mirrors()
        if self._is_active and not self._ranks.is_stopping and self._unreported_results is None:
            leader_name = self._job.topology.pod_names[0]
            log.warning("Pod %s, the leader, has exited or is unreachable. Stopping this pod's ranks.", leader_name)
            self._record_pod_failure(make_pod_lost_result(f"could not reach {leader_name}"))
            self._ranks.stop(STOP_GRACE_SECONDS)
        return not self._is_active

    def close_mirrors(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()

    def log_stacks(self) -> None:
        locations = format_stack_locations(self._ranks.collect_stacks(), include_stacks=True)
        log.warning("Stack locations in this pod: %s", locations)

    def wait(self, timeout: float) -> None:
        try:
            self._ranks.poll(timeout)
            may_start = self._desired_state.store_port and not self._snapshots.is_uploading
            if self._is_active and self._ranks.is_ready and may_start:
                self._snapshots.begin_round()
                self.has_uploaded_outputs = False
                self._ranks.start(self._create_worlds(), self._desired_state.store_port)
        except (ForkServerError, OSError) as error:
            if self._is_active:
                verb = "could not start" if isinstance(error, OSError) else "lost"
                self._record_pod_failure(_make_retryable_failure(f"{verb} its ranks. {error}"))
                self._ranks.stop(0)
        if self._is_active and self._unreported_results is None:
            self._monitor_ranks()
        if self._upload and self._upload.done():
            self._finish_upload(self._upload)
        if self._is_active:
            self._monitor_mirrors()

    def _create_worlds(self) -> list[World]:
        state = self._desired_state
        return self._job.topology.create_worlds(state.node_rank, state.pod_count, state.round)

    def _record_pod_failure(self, failure: ProcessResult) -> None:
        end_time = self._ranks.elapsed_seconds
        self._pod_failures.append(replace(failure, pod=self._job.topology.pod_name, end_time=end_time))

    def _monitor_ranks(self) -> None:
        rank_results = self._ranks.monitor()
        if (exit_code := self._ranks.store_exit_code) is not None and not self._ranks.is_stopping:
            summary = f"lost the process that hosts the ranks' store (status {exit_code})."
            self._record_pod_failure(_make_retryable_failure(summary))
            self._ranks.stop(STOP_GRACE_SECONDS)
        known_results = [*self._pod_failures, *rank_results]
        self._status = replace(
            self._status,
            failure_role=min((result.failure_role for result in known_results), default=FailureRole.NONE),
            any_returned=any(result.kind is ResultKind.RETURNED for result in known_results),
        )
        if any(result.kind is not ResultKind.RETURNED for result in rank_results):
            self._record_interruption()
        has_exited = self._ranks.reap()
        self._status = replace(self._status, metrics_json=self._ranks.metrics_json)
        if has_exited:
            self._collect_results()

    def _record_interruption(self) -> None:
        for mirror in self._mirrors.values():
            mirror.record_interruption()

    def _monitor_mirrors(self) -> None:
        storage, results = self._job.storage, self._unreported_results
        if results is None and self._ranks.last_round == self._status.round:
            node_count = self._job.topology.local_node_count
            for node_rank in range(first := self._desired_state.node_rank * node_count, first + node_count):
                paths = storage.get_node_paths(node_rank)
                if node_rank not in self._mirrors and MirrorHandshake(paths).read_request():
                    self._mirrors[node_rank] = NodeMirror(paths, node_rank, storage.get_filesystem)
        self._status = replace(self._status, mirrors={node: mirror.status for node, mirror in self._mirrors.items()})
        is_overdue = is_upload_overdue(self._sigterm_time, self._job.settings.shutdown_grace)
        if (
            results is not None
            and not self._upload
            and (is_overdue or all(mirror.is_finished for mirror in self._mirrors.values()))
        ):
            self.close_mirrors()
            self._status = replace(self._status, results=results)

    def _collect_results(self) -> None:
        self._snapshots.end_round()
        has_output = self._job.storage.has_output()
        rank_results = self._ranks.report_results(self._create_worlds())
        has_returned = all(result.kind is ResultKind.RETURNED for result in rank_results)
        if not has_returned:
            self._record_interruption()
        for mirror in self._mirrors.values():
            mirror.record_ending(has_returned)
        if has_returned:
            self._pod_failures.clear()
            self._ranks.progress_time = float("inf")  # A long upload is not a stall.
            state = self._desired_state
            self._upload = SerialExecutor().submit(self._job.storage.upload_node_outputs, state.round, state.node_rank)
            wait([self._upload], _SHORT_UPLOAD_SECONDS)
        results = [replace(result, has_output=has_output) for result in self._pod_failures + rank_results]
        failure_role = min(result.failure_role for result in results)
        self._status, self._unreported_results = replace(self._status, failure_role=failure_role), results

    def _finish_upload(self, upload: Future[None]) -> None:
        self._upload, self._ranks.progress_time = None, get_active_time()
        if (error := upload.exception()) is None:
            self.has_uploaded_outputs = self._desired_state.node_rank > 0
            return
        detail = make_exception_result(error, FailureRole.ROOT_CAUSE).detail
        self._record_pod_failure(_make_retryable_failure("could not upload its output directory.", detail))
        self._unreported_results = [replace(self._pod_failures[-1], has_output=True), *(self._unreported_results or ())]
        self._status = replace(self._status, failure_role=FailureRole.ROOT_CAUSE)


def _make_retryable_failure(summary: str, detail: str = "") -> ProcessResult:
    return ProcessResult(ResultKind.DIED, FailureRole.ROOT_CAUSE, summary, detail, retryable=True)
