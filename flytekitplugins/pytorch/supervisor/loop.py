"""The supervisor's main loop, as the leader or as a follower."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, Self

from .. import signals
from ..diagnostics.root_cause import Round
from ..log import log
from ..repository.generations import GenerationStore
from .connections import FollowerClient, LeaderServer
from .coordinator import Coordinator
from .job import Job
from .job_state import JobState
from .messages import Action, DesiredState, Heartbeat, MirrorRequest, PodStatus
from .mirror_coordinator import MirrorCoordinator, is_upload_overdue
from .serial_executor import SerialExecutor
from .snapshot_uploader import select_snapshots
from .timing import JoinTimers, get_active_time, get_poll_interval

_WRITE_POLL_SECONDS = 0.2


class NodeProtocol(Protocol):
    """What the loops need from `Node`. The coordination benchmark has its own implementation."""

    @property
    def progress_time(self) -> float: ...
    def get_status(self) -> PodStatus: ...
    def apply_desired_state(self, desired_state: DesiredState) -> None: ...
    def upload_snapshots(self, paths: Sequence[str]) -> None: ...
    def terminate(self) -> None: ...
    def stop_without_leader(self) -> bool: ...
    def log_stacks(self) -> None: ...
    def wait(self, timeout: float) -> None: ...


class LeaderLostError(Exception):
    """The leader became unreachable before it stored outputs or an error."""


class _SignalListener:
    def __init__(self, sigterm: signals.SigtermMonitor) -> None:
        self._sigterm, self._has_stack_request = sigterm, False

    @contextmanager
    def install(self) -> Iterator[Self]:
        with self._sigterm.record_temporarily(), signals.override_handlers({signal.SIGUSR1: self._request_stacks}):
            yield self

    def _request_stacks(self, *_: object) -> None:
        self._has_stack_request = True

    def take_stack_request(self) -> bool:
        has_request, self._has_stack_request = self._has_stack_request, False
        return has_request


class _MirrorRounds:
    """Creates a `MirrorCoordinator` in each round in which a rank asks for the persistent directory."""

    def __init__(self, job: Job, sigterm: signals.SigtermMonitor) -> None:
        self._job, self._sigterm, self._executor = job, sigterm, SerialExecutor()
        self._store = GenerationStore(lambda: job.storage.open_generation_repository())
        self._coordinators: dict[int, MirrorCoordinator] = {}

    def step(self, coordinator: Coordinator, state: DesiredState, now: float) -> MirrorRequest | None:
        members = coordinator.list_members()
        statuses = {node: mirror for status, _ in members for node, mirror in status.mirrors.items()}
        if not statuses:
            return None
        if state.round not in self._coordinators:
            node_count = state.pod_count * self._job.topology.local_node_count
            self._coordinators = {state.round: MirrorCoordinator(self._store, node_count, self._executor.submit)}
        lost_nodes = {
            node
            for status, has_ended in members
            if has_ended
            for node, mirror in status.mirrors.items()
            if mirror.is_restored
        }
        is_overdue = is_upload_overdue(self._sigterm.receive_time, self._job.settings.shutdown_grace)
        return self._coordinators[state.round].step(statuses, lost_nodes, now, is_overdue)


# Called in each iteration with the finished rounds, the leader's own desired state and all pods' heartbeats.
type Observer = Callable[[Sequence[Round], DesiredState, Mapping[int, Heartbeat]], None]


def run_leader(
    job: Job, node: NodeProtocol, sigterm: signals.SigtermMonitor, previous_state: JobState | None, observe: Observer
) -> list[Round] | None:
    """Run the job to its end and return its rounds, or return None to leave it to this pod's replacement.

    A job of one pod has a leader and no followers.
    """
    with _SignalListener(sigterm).install() as listener:
        connection, mirror = LeaderServer(job), _MirrorRounds(job, sigterm)
        last_change_time, writer = get_active_time(), _JobStateWriter(job, previous_state)
        coordinator = Coordinator(job, last_change_time, node.get_status().pod_uid, previous_state)
        while True:
            node.wait(get_poll_interval(get_active_time() - last_change_time))
            if sigterm.received:
                node.terminate()
            if listener.take_stack_request():
                coordinator.request_stacks()
            status, now = node.get_status(), get_active_time()
            connection.receive_heartbeats(now)
            pods = {0: Heartbeat(status, now, node.progress_time), **connection.pods}
            if not writer.is_blocking:
                coordinator.step(pods, now)
                writer.save(coordinator.job_state, coordinator.is_finished)
            if not writer.wait():
                continue
            desired_states = {index: coordinator.get_desired_state(index, pod.status) for index, pod in pods.items()}
            if request := mirror.step(coordinator, desired_states[0], now):
                desired_states = {index: replace(state, mirror=request) for index, state in desired_states.items()}
                coordinator.record_generation(request.committed_path)
            has_result = coordinator.is_finished and not coordinator.is_handed_over
            has_failed = has_result and not coordinator.rounds[-1].succeeded
            if paths := select_snapshots([pod.status for pod in pods.values()], has_failed):
                desired_states = {
                    index: replace(state, snapshots_to_upload=paths) for index, state in desired_states.items()
                }
            # A follower of an elastic job waits for the result files by itself.
            if has_result and not has_failed and not job.settings.elastic:
                connection.release_followers_at_exit()
            elif connection.publish_desired_states(desired_states, has_result):
                last_change_time = now
            observe(coordinator.rounds, desired_states[0], pods)
            node.upload_snapshots(paths)
            node.apply_desired_state(desired_states[0])
            if coordinator.is_finished:
                return None if coordinator.is_handed_over else coordinator.rounds


class _JobStateWriter:
    """Saves the job's state in a thread. No pod may act on a new round, a release or the end before it is saved."""

    def __init__(self, job: Job, saved_state: JobState | None) -> None:
        self._job, self._state, self._executor = job, saved_state, SerialExecutor()
        self._latest_write: Future[None] | None = None
        self.is_blocking = False

    def save(self, state: JobState, is_final: bool) -> None:
        previous, self._state = self._state, state
        starts_round = state.is_in_round and not (previous and previous.is_in_round and previous.rounds == state.rounds)
        if self._job.topology.keeps_job_state and state != previous:
            self._latest_write = self._executor.submit(self._write, state, starts_round)
        releases_pod = state.has_released_pod and not (previous and previous.has_released_pod)
        self.is_blocking = self._latest_write is not None and (starts_round or releases_pod or is_final)

    def wait(self) -> bool:
        """Return whether the pods may act."""
        if self.is_blocking and self._latest_write and wait([self._latest_write], _WRITE_POLL_SECONDS).done:
            self.is_blocking = False
            self._latest_write.result()
        return not self.is_blocking

    def _write(self, state: JobState, starts_round: bool) -> None:
        try:
            self._job.storage.save_job_state(state)
        except Exception as error:
            # Re-raise if this write starts a round: a restarted leader would reuse the round number. Other failed
            # writes only delay recovery.
            if starts_round:
                raise
            log.warning("%s", error)


def run_follower(job: Job, node: NodeProtocol, sigterm: signals.SigtermMonitor) -> bool:
    """Apply the leader's desired states, across its restarts, until it is safe to exit.

    Return whether the leader has released this pod.
    """
    leader_name, settings = job.topology.pod_names[0], job.settings
    start_time = last_change_time = get_active_time()
    join_timers, desired_state = JoinTimers(start_time), DesiredState()
    connection = FollowerClient(job, node.get_status(), lambda: node.progress_time, sigterm)
    with _SignalListener(sigterm).install() as listener:
        while True:
            node.wait(get_poll_interval(get_active_time() - last_change_time))
            if sigterm.received:
                node.terminate()
            if listener.take_stack_request():
                node.log_stacks()
            connection.set_status(node.get_status())
            # Read first, because a final desired state may arrive just before the disconnect.
            now, is_disconnected = get_active_time(), connection.is_disconnected
            if connection.desired_state != desired_state:
                desired_state, last_change_time = connection.desired_state, now
            silent_seconds = now - (connection.last_heartbeat_time or start_time)
            is_released = desired_state.action is Action.EXIT
            node.upload_snapshots(desired_state.snapshots_to_upload)
            # Exit status 0 from any pod ends an elastic job, so there a pod waits for the leader's result files.
            if is_released and (sigterm.received or not settings.elastic):
                return True
            if not is_disconnected and silent_seconds <= settings.heartbeat_timeout:
                node.apply_desired_state(desired_state)
            elif node.stop_without_leader() and join_timers.storage_poll.is_due(now):
                is_replaced_alone = settings.pods_are_restarted and not job.topology.restarts_together
                may_return = connection.last_heartbeat_time is None or is_replaced_alone
                is_overdue = silent_seconds > (settings.join_timeout if may_return else 2 * settings.heartbeat_timeout)
                if job.storage.has_result(is_released or sigterm.received, is_poll=not is_overdue):
                    return is_released
                if sigterm.received or is_overdue:
                    raise LeaderLostError(
                        _format_leader_lost_message(job, connection.last_heartbeat_time is not None, silent_seconds)
                    )
                if join_timers.log_message.is_due(now):
                    log.warning("Waiting for %s.", leader_name)


def _format_leader_lost_message(job: Job, has_answered: bool, silent_seconds: float) -> str:
    leader_name = job.topology.pod_names[0]
    if has_answered:
        return (
            f"Pod {leader_name}, the leader, was lost without a result, and did not return in {silent_seconds:.0f} s."
        )
    return (
        f"Pod {leader_name} did not answer at {job.topology.host}:{job.topology.port} for this execution and attempt "
        f"within {silent_seconds:.0f} s. Check why it did not start, or raise `join_timeout`."
    )
