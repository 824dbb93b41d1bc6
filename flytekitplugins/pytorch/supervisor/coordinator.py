"""The leader's state machine: which pods are in a round, when it stops, and whether another follows.

It has no clock, process or socket of its own, so tests can drive it through any sequence of events.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..diagnostics.process_result import (
    FailureRole,
    ProcessResult,
    ResultKind,
    make_container_crash_result,
    make_pod_lost_result,
    make_sigterm_result,
)
from ..diagnostics.root_cause import Round, format_headline, format_stack_locations
from ..diagnostics.stalls import StallDetector
from ..log import log
from .job import Job
from .job_state import JobState, RestartCounts
from .messages import Action, DesiredState, Heartbeat, PodStatus
from .restart_limits import RestartLimiter
from .timing import JoinTimers

# After a secondary error, how long to wait for the root cause, whose rank may be in a `finally` block or writing a core
# dump.
ROOT_CAUSE_TIMEOUT_SECONDS = 5.0
# How many `heartbeat_timeout`s to wait for an unresponsive pod. Kubernetes takes minutes to replace a pod whose machine
# has disappeared, so a new attempt is faster.
UNRESPONSIVE_POD_TIMEOUT_FACTOR = 4
# How long rank 0 must run on after a follower's ranks have returned, before that pod is released. No round can follow a
# release, so it is not worth the GPUs of a few seconds.
RELEASE_DELAY_SECONDS = 60.0

_REQUIRED_EQUAL_FIELDS = (
    ("the version of flytekitplugins-pytorch", "Install one version in the images of both roles.", "version"),
    ("the ranks per node", "Give all the same number of GPUs, or set `nproc_per_node` to a number.", "nproc_per_node"),
)

type Heartbeats = Mapping[int, Heartbeat]  # By pod index.


@dataclass
class _ActiveRound:
    members: dict[int, PodStatus]  # By pod index, the latest status of the incarnation that joined the round.
    start_time: float
    stall_detector: StallDetector
    action: Action = Action.RUN
    results_by_pod: dict[int, list[ProcessResult]] = field(default_factory=dict)
    pod_failures: list[ProcessResult] = field(default_factory=list)
    first_failure_time: float | None = None
    store_port: int = 0
    return_times: dict[int, float] = field(default_factory=dict)  # By pod index.
    released_pods: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.node_ranks = {index: node_rank for node_rank, index in enumerate(self.members)}


class Coordinator:
    """Call `step` with the latest heartbeats and send each pod its `get_desired_state`, until `is_finished`."""

    def __init__(self, job: Job, now: float, pod_uid: str = "", previous_state: JobState | None = None) -> None:
        """`previous_state` is what an earlier incarnation of the leader stored in this attempt."""
        self.rounds: list[Round] = list(previous_state.rounds) if previous_state else []
        self.is_finished = False
        self.is_handed_over = False  # If True, only this leader has finished, and its replacement continues the job.
        self._job, self._settings, self._pod_names = job, job.settings, job.topology.pod_names
        self._restarts_together = job.topology.restarts_together
        self._limiter = RestartLimiter(
            job.settings, previous_state.restart_counts if previous_state else RestartCounts(), self._restarts_together
        )
        self._active: _ActiveRound | None = None
        self._start_time = now - (self.rounds[-1].start_time if self.rounds else 0)
        self._join_start_time, self._join_timers = now, JoinTimers(now)
        self._quorum_time: float | None = None
        self._has_started = self._has_released_pod = self._has_counted_sigterm = False
        self._checkpoint, self._generation = previous_state.checkpoint if previous_state else "", ""
        # By pod index, its last status and its round number.
        self._unresponsive_pods: dict[int, tuple[PodStatus, int]] = {}
        self._stack_request_count = self._logged_stack_request = 0
        self.job_state = previous_state or JobState(pod_uid)
        if previous_state:
            self._restore_job_state(previous_state, pod_uid, now)
        self._pod_uid = pod_uid

    def step(self, pods: Heartbeats, now: float) -> None:
        self._reset_changes_on_progress()
        if self._active:
            self._monitor_round(self._active, pods, now)
        if not self._active and not self.is_finished:
            self._wait_for_pods(pods, now)
        self._update_job_state(pods[0].status.received_sigterm)

    def _reset_changes_on_progress(self) -> None:
        if not self._limiter.restart_counts.membership_changes:
            return
        checkpoint = self._job.storage.read_checkpoint()
        if checkpoint not in ("", self._checkpoint):
            self._checkpoint = checkpoint
            self._limiter.reset_membership_changes()

    def get_desired_state(self, index: int, status: PodStatus) -> DesiredState:
        active, wait_state = self._active, DesiredState(status.incarnation)
        if self.is_finished and not self.is_handed_over:
            return replace(wait_state, action=Action.EXIT)
        if not active or index not in active.members or active.members[index].incarnation != status.incarnation:
            return replace(wait_state, action=Action.EXIT) if status.received_sigterm else wait_state
        if index in active.released_pods or (index != 0 and index in active.results_by_pod and status.received_sigterm):
            return replace(wait_state, action=Action.EXIT)
        round_position = active.node_ranks[index], len(active.members)
        return DesiredState(
            status.incarnation,
            active.action,
            len(self.rounds),
            *round_position,
            active.store_port,
            self._stack_request_count,
        )

    def list_members(self) -> list[tuple[PodStatus, bool]]:
        """Return the latest status of each pod that has begun the round, and whether it has ended or is lost."""
        if not (active := self._active):
            return []
        return [
            (status, index in active.results_by_pod)
            for index, status in active.members.items()
            if status.round == len(self.rounds)
        ]

    def record_generation(self, path: str) -> None:
        """A new generation of the persistent directory is progress, as a new checkpoint is."""
        if path not in ("", self._generation):
            self._generation = path
            self._limiter.reset_membership_changes()

    def request_stacks(self) -> None:
        self._stack_request_count += 1

    def _release_if_idle(self, active: _ActiveRound, index: int, now: float) -> None:
        """Let the pod exit if its ranks have long returned, and no restart can need it."""
        if 0 in active.results_by_pod or self._settings.elastic or self._limiter.has_restarts_left:
            return
        has_returned = index in active.results_by_pod and Round(active.results_by_pod[index]).succeeded
        if has_returned and now - active.return_times.setdefault(index, now) >= RELEASE_DELAY_SECONDS:
            active.released_pods.add(index)
            self._has_released_pod = True

    def _restore_job_state(self, previous_state: JobState, pod_uid: str, now: float) -> None:
        if previous_state.is_handed_over:
            return
        if previous_state.is_terminated:  # Flyte would have ended the attempt, unless this was a suspension.
            self._limiter.reset_membership_changes()
            if previous_state.is_in_round:
                self.rounds.append(
                    Round([replace(make_sigterm_result(), pod=self._pod_names[0])], now - self._start_time)
                )
            return
        self._has_released_pod = previous_state.has_released_pod
        # Pods that restart together always get new UIDs. There, a follower reports a leader whose machine is lost.
        has_crashed = pod_uid == previous_state.pod_uid or self._restarts_together
        leader_result = make_container_crash_result() if has_crashed else make_pod_lost_result("was replaced")
        self._end_round(Round([replace(leader_result, pod=self._pod_names[0])], now - self._start_time))

    def _update_job_state(self, is_terminated: bool) -> None:
        """The final round stays open in `job_state`, because the leader may die before it writes the result."""
        if self.is_handed_over or not self.is_finished:
            rounds, is_in_round = [round.condensed for round in self.rounds], self._active is not None
            self.job_state = JobState(
                self._pod_uid,
                rounds,
                self._limiter.restart_counts,
                is_in_round,
                is_handed_over=self.is_handed_over,
                checkpoint=self._checkpoint,
            )
        elif cause := self.rounds[-1].cause:
            is_terminated |= cause.kind is ResultKind.TERMINATED
        has_released_pod = self._has_released_pod or (
            self.is_finished and not (self._settings.elastic or self.is_handed_over or self.rounds[-1].succeeded)
        )
        self.job_state = replace(self.job_state, is_terminated=is_terminated, has_released_pod=has_released_pod)

    def _list_available_pods(self, pods: Heartbeats, now: float) -> list[int]:
        return sorted(
            i for i, pod in pods.items() if not pod.status.received_sigterm and not self._is_unresponsive(pod, now)
        )

    def _is_unresponsive(self, pod: Heartbeat, now: float) -> bool:
        return now - pod.last_heartbeat_time > self._settings.heartbeat_timeout

    @property
    def _can_hand_over(self) -> bool:
        return self._job.topology.keeps_job_state and self._settings.pods_are_restarted and not self._has_released_pod

    def _wait_for_pods(self, pods: Heartbeats, now: float) -> None:
        available_pods = self._list_available_pods(pods, now)
        has_quorum = len(available_pods) >= self._job.topology.min_pod_count
        self._quorum_time = (self._quorum_time or now) if has_quorum else None
        if (
            pods[0].status.received_sigterm
            and self._can_hand_over
            and (self._has_counted_sigterm or self._limiter.count_membership_change())
        ):
            self.is_finished = self.is_handed_over = True
            return None
        for index, pod in pods.items():
            if pod.status.received_sigterm and (index == 0 or not self._settings.pods_are_restarted):
                return self._fail_job(replace(make_sigterm_result(), pod=self._pod_names[index]), now)
        self._reclassify_returned_pods(pods, now)
        if self.is_finished:
            return
        has_last_call_expired = now - (self._quorum_time or now) >= self._settings.last_call_timeout
        timeout = self._get_join_timeout(available_pods)
        timed_out = now - self._join_start_time > timeout
        if has_quorum and (
            len(available_pods) == len(self._pod_names) or self._has_started or has_last_call_expired or timed_out
        ):
            return self._start_round({index: pods[index].status for index in available_pods}, now)

        if (timed_out or self._join_timers.storage_poll.is_due(now)) and (
            failure := self._job.storage.read_failure(is_poll=not timed_out)
        ):
            return self._fail_job(failure, now)
        if timed_out:
            cause = self.rounds[-1].cause if self.rounds else None
            loss = cause if cause and cause.is_system_error else None
            summary = (
                f"timed out after {timeout:g} s waiting for {self._format_missing_pods(available_pods)} to join. "
                + (
                    f"{loss.subject} {loss.summary}"
                    if loss
                    else "Check why Kubernetes did not start them, or raise `join_timeout`."
                )
            )
            self._fail_job(
                ProcessResult(
                    ResultKind.NOT_STARTED, FailureRole.ROOT_CAUSE, summary, "", True, is_system_error=bool(loss)
                ),
                now,
            )
        elif self._join_timers.log_message.is_due(now):
            log.warning("Waiting for %s.", self._format_missing_pods(available_pods))

    def _get_join_timeout(self, available_pods: list[int]) -> float:
        responsive_count = len(self._pod_names) - len(set(self._unresponsive_pods) - set(available_pods))
        if responsive_count >= self._job.topology.min_pod_count:
            return self._settings.join_timeout
        return min(self._settings.join_timeout, UNRESPONSIVE_POD_TIMEOUT_FACTOR * self._settings.heartbeat_timeout)

    def _reclassify_returned_pods(self, pods: Heartbeats, now: float) -> None:
        """A pod that returns with the same UID had crashed, which counts as a failure and not as a loss."""
        for index, (previous_status, round_number) in list(self._unresponsive_pods.items()):
            status = pods[index].status
            if self._is_unresponsive(pods[index], now):
                continue
            del self._unresponsive_pods[index]
            if status.incarnation == previous_status.incarnation or status.pod_uid != previous_status.pod_uid:
                continue
            crash = replace(make_container_crash_result(), pod=self._pod_names[index])
            finished_round = self.rounds[round_number]
            if not (
                finished_round.cause
                and finished_round.cause.kind is ResultKind.LOST
                and finished_round.cause.pod == crash.pod
            ):
                continue
            self.rounds[round_number] = replace(
                finished_round,
                results=[crash if result is finished_round.cause else result for result in finished_round.results],
            )
            self._limiter.uncount_membership_change()
            if not self._limiter.count_crash(is_leader=False):
                self.is_finished = True
                return self._fail_job(crash, now) if round_number < len(self.rounds) - 1 else None

    def _format_missing_pods(self, available_pods: list[int]) -> str:
        names = [self._pod_names[index] for index in sorted(set(range(len(self._pod_names))) - set(available_pods))]
        return ", ".join(names[:20]) + (f" and {len(names) - 20} more pods" if len(names) > 20 else "")

    def _fail_job(self, failure: ProcessResult, now: float) -> None:
        self.rounds.append(Round([failure], now - self._start_time))
        self.is_finished = True

    def _start_round(self, statuses: Mapping[int, PodStatus], now: float) -> None:
        for subject, remedy, field_name in _REQUIRED_EQUAL_FIELDS:
            values = {getattr(status, field_name): self._pod_names[i] for i, status in reversed(list(statuses.items()))}
            if len(values) > 1:
                details = ", ".join(f"{pod} has {value}" for value, pod in values.items())
                summary = f"has pods that disagree on {subject}: {details}. {remedy}"
                return self._fail_job(ProcessResult(ResultKind.NOT_STARTED, FailureRole.ROOT_CAUSE, summary), now)
        self._active = _ActiveRound(dict(statuses), now, StallDetector(self._settings.stall_timeout))
        self._has_started = True
        self._logged_stack_request = self._stack_request_count

    def _monitor_round(self, active: _ActiveRound, pods: Heartbeats, now: float) -> None:
        current_statuses = {}
        for index, previous_status in active.members.items():
            pod = pods[index]
            is_same_incarnation = pod.status.incarnation == previous_status.incarnation
            if is_same_incarnation:
                active.members[index] = pod.status
            if is_same_incarnation and pod.status.round == len(self.rounds):
                current_statuses[index] = pod.status
                if pod.status.results is not None:
                    active.results_by_pod.setdefault(index, pod.status.results)
            # The end of one such pod sends SIGTERM to the others, which cannot wait for its missed heartbeats.
            has_exited = self._restarts_together and pod.is_closed and pods[0].status.received_sigterm
            is_gone = has_exited or not is_same_incarnation or self._is_unresponsive(pod, now)
            if index not in active.results_by_pod and is_gone:
                active.results_by_pod[index] = [
                    replace(self._make_lost_pod_result(active, index, pod), pod=self._pod_names[index])
                ]
            self._release_if_idle(active, index, now)
        if 0 in current_statuses:
            active.store_port = current_statuses[0].store_port
        if pods[0].status.received_sigterm and not any(
            failure.kind is ResultKind.TERMINATED for failure in active.pod_failures
        ):
            active.pod_failures.append(
                replace(make_sigterm_result(), pod=self._pod_names[0], end_time=now - active.start_time)
            )

        if len(active.results_by_pod) == len(active.members):
            return self._finish_round(active, pods, now)
        if active.action is Action.RUN:
            active.action = self._choose_action(active, current_statuses, pods, now)
        if self._logged_stack_request < self._stack_request_count and all(
            index in active.results_by_pod
            or (index in current_statuses and current_statuses[index].stack_reply_count == self._stack_request_count)
            for index in active.members
        ):
            self._logged_stack_request = self._stack_request_count
            stacks = [
                rank
                for index in active.members
                for rank in active.results_by_pod.get(index) or current_statuses[index].stacks
            ]
            log.warning("Stack locations: %s", format_stack_locations(stacks, include_stacks=True))

    def _make_lost_pod_result(self, active: _ActiveRound, index: int, pod: Heartbeat) -> ProcessResult:
        previous_status = active.members[index]
        if previous_status.received_sigterm:
            return make_sigterm_result()
        # It has no end time, so it precedes the errors that it caused.
        if pod.status.incarnation != previous_status.incarnation:
            return (
                make_container_crash_result()
                if pod.status.pod_uid == previous_status.pod_uid
                else make_pod_lost_result("was replaced")
            )
        if self._restarts_together and pod.is_closed:
            return make_container_crash_result()
        self._unresponsive_pods[index] = previous_status, len(self.rounds)
        lost_result = make_pod_lost_result(f"sent no heartbeat for {self._settings.heartbeat_timeout:g} s")
        return replace(lost_result, end_time=pod.last_heartbeat_time - active.start_time)

    def _choose_action(
        self, active: _ActiveRound, current_statuses: Mapping[int, PodStatus], pods: Heartbeats, now: float
    ) -> Action:
        if active.pod_failures or any(
            s.received_sigterm and s.failure_role is not FailureRole.NONE for s in current_statuses.values()
        ):
            return Action.DRAIN
        failure_roles = [status.failure_role for status in current_statuses.values()]
        failure_role = min(
            [
                FailureRole.NONE,
                *failure_roles,
                *(pod_results[0].failure_role for pod_results in active.results_by_pod.values()),
            ]
        )
        if failure_role is not FailureRole.NONE:
            active.first_failure_time = active.first_failure_time or now
            return (
                Action.STOP
                if failure_role is FailureRole.ROOT_CAUSE
                or now - active.first_failure_time > ROOT_CAUSE_TIMEOUT_SECONDS
                else Action.RUN
            )

        waiting_pods = set(self._list_available_pods(pods, now)) - set(active.members)
        is_finishing = any(status.any_returned for status in current_statuses.values())
        if waiting_pods and not is_finishing and self._limiter.has_membership_changes_left:
            return Action.DRAIN

        progress_time = max(active.start_time, *(pods[index].progress_time for index in active.members))
        if summary := active.stall_detector.check_timeout(progress_time, now):
            active.pod_failures.append(
                ProcessResult(
                    ResultKind.STALLED, FailureRole.ROOT_CAUSE, summary, "", True, end_time=now - active.start_time
                )
            )
            return Action.STOP
        if warning := active.stall_detector.check_warning(progress_time, now):
            log.warning("%s", warning)
            self.request_stacks()
        return Action.RUN

    def _finish_round(self, active: _ActiveRound, pods: Heartbeats, now: float) -> None:
        topology = self._job.topology
        results = active.pod_failures + [result for index in active.members for result in active.results_by_pod[index]]
        is_preempted = any(result.kind is ResultKind.TERMINATED and result.rank is None for result in results)
        # Pods stop their ranks at different times, so some ranks get connection errors.
        if active.action is Action.DRAIN or (active.action is Action.RUN and is_preempted):
            results = [_clear_failure(result) for result in results]
        world_shape = f"{len(active.members) * topology.local_node_count}x{topology.nproc_per_node}"
        finished_round = Round(results, active.start_time - self._start_time, world_shape)
        if finished_round.succeeded and len(results) > 1 and not any(result.has_rendezvoused for result in results):
            log.warning(
                "The %d ranks never formed a process group, so each worked alone and only rank 0's result counts. "
                "If they are meant to train one model, call `torch.distributed.init_process_group()`.",
                len(results),
            )
        self._active, self._join_start_time = None, now
        self._end_round(finished_round, pods[0].status.received_sigterm)

    def _end_round(self, finished_round: Round, is_terminated: bool = False) -> None:
        self.rounds.append(finished_round)
        is_interrupted = (
            is_terminated and finished_round.cause is not None and finished_round.cause.kind is ResultKind.TERMINATED
        )
        self._has_counted_sigterm = is_interrupted or self._restarts_together
        is_final = is_interrupted and not self._can_hand_over
        self.is_finished = finished_round.succeeded or is_final or not self._count_restart(finished_round)
        if not self.is_finished and not is_terminated:
            log.warning("Starting round %d. %s", len(self.rounds) + 1, format_headline(finished_round))

    def _count_restart(self, finished_round: Round) -> bool:
        cause = finished_round.cause
        lost_pods = [
            result
            for result in finished_round.results
            if result.rank is None and result.kind in (ResultKind.LOST, ResultKind.TERMINATED)
        ]
        if self._has_released_pod or (lost_pods and not self._settings.pods_are_restarted):
            return False
        if any(result.forbids_restart for result in finished_round.results):
            return False
        if cause is None or (cause in lost_pods and cause.is_system_error):
            return self._limiter.count_membership_change()
        if cause in lost_pods:
            return self._limiter.count_crash(is_leader=cause.pod == self._pod_names[0])
        if cause.is_system_error and not cause.retryable:  # The same value would fail to convert again.
            return False
        return self._limiter.count_failure()


def _clear_failure(result: ProcessResult) -> ProcessResult:
    """Clear a rank's failure in a round that the coordinator stopped. A real fault recurs in the next round."""
    if result.rank is None or result.failure_role is FailureRole.NONE or result.forbids_restart:
        return result
    keeps_summary = result.kind is ResultKind.RAISED and result.failure_role is FailureRole.ROOT_CAUSE
    return replace(
        result,
        kind=ResultKind.STOPPED,
        failure_role=FailureRole.NONE,
        summary=result.summary * keeps_summary,
        detail="",
    )
