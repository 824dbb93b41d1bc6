"""The protocol between pods: lines of JSON over one TCP connection for each follower.

A follower first sends the run ID, so the leader rejects a pod of another execution or attempt. It then repeatedly sends
a heartbeat, with its status if that has changed, and receives its desired state. This needs no torch, so a supervisor
uses little memory.
"""

import atexit
import json
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BufferedIOBase
from typing import Any

from ..signals import SigtermMonitor
from ..tcp_store import open_listener
from .job import Job
from .messages import Action, DesiredState, Heartbeat, PodStatus
from .timing import get_active_time, get_poll_interval

_CONNECT_TIMEOUT_SECONDS = 2.0
_FOLLOWER_EXIT_TIMEOUT_SECONDS = 3.0
_MAX_MESSAGE_BYTES = 64 << 20  # Well above the size of the results of 256 ranks.
_PROTOCOL_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def _send(stream: BufferedIOBase, message: Any) -> None:
    stream.write(json.dumps(message).encode() + b"\n")
    stream.flush()


def _receive(stream: BufferedIOBase, limit: int = _MAX_MESSAGE_BYTES) -> Any:
    return json.loads(stream.readline(limit))


@dataclass(frozen=True, eq=False)
class _ReceivedHeartbeat:
    status: PodStatus
    idle_seconds: float


class LeaderServer:
    """The leader's side. Threads answer the followers, so they get replies while the leader's loop is busy.

    It listens until the process exits. The closed port tells the other pods that the result files are written.
    """

    def __init__(self, job: Job) -> None:
        self.pods: dict[int, Heartbeat] = {}
        self._job = job
        self._received: dict[int, _ReceivedHeartbeat] = {}
        self._desired_states: dict[int, DesiredState] = {}
        self._is_finished = self._releases_at_exit = False
        self._connections: set[socket.socket] = set()
        self._closed_incarnations: dict[int, str] = {}  # By pod index.
        if job.topology.has_peers:
            atexit.register(self._wait_for_followers_to_exit)
            listener = open_listener(loopback=False, port=job.topology.port)
            threading.Thread(
                target=self._accept_connections, args=(listener,), name="flyte-pytorch-link", daemon=True
            ).start()

    def receive_heartbeats(self, now: float) -> None:
        # They are taken first, so that the last heartbeat of a closed connection is applied before them.
        closed = {index: self._closed_incarnations.pop(index) for index in list(self._closed_incarnations)}
        for index in list(self._received):
            received = self._received.pop(index)
            self.pods[index] = Heartbeat(received.status, now, now - received.idle_seconds)
        for index, incarnation in closed.items():
            if index in self.pods and self.pods[index].status.incarnation == incarnation:
                self.pods[index] = replace(self.pods[index], is_closed=True)

    def publish_desired_states(self, desired_states: Mapping[int, DesiredState], is_finished: bool) -> bool:
        """Set the replies to the followers' next heartbeats, and return whether any has changed."""
        has_changed = desired_states != self._desired_states
        self._desired_states = dict(desired_states)
        self._is_finished = is_finished
        return has_changed

    def release_followers_at_exit(self) -> None:
        """Keep the followers until the outputs are stored, so that a replacement of this pod could start a round."""
        self._releases_at_exit = True

    def _wait_for_followers_to_exit(self) -> None:
        """The operator deletes pods that outlive the master, and their logs with them."""
        self._is_finished |= self._releases_at_exit
        deadline = time.monotonic() + _FOLLOWER_EXIT_TIMEOUT_SECONDS
        while (
            self._is_finished and not self._job.settings.elastic and self._connections and time.monotonic() < deadline
        ):
            time.sleep(0.01)

    def _accept_connections(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                threading.Thread(target=self._serve_connection, args=(listener.accept()[0],), daemon=True).start()

    def _serve_connection(self, connection: socket.socket) -> None:
        with suppress(*_PROTOCOL_ERRORS), connection, connection.makefile("rwb") as stream:
            connection.settimeout(self._job.settings.heartbeat_timeout)
            run_id, index = _receive(stream, 200)
            if run_id != self._job.run_id or index not in range(1, len(self._job.topology.pod_names)):
                return
            connection.settimeout(None)  # From here on, the coordinator detects missed heartbeats.
            self._connections.add(connection)
            try:
                self._exchange_messages(stream, index)
            finally:
                self._connections.remove(connection)

    def _exchange_messages(self, stream: BufferedIOBase, index: int) -> None:
        status = None
        try:
            while True:
                idle_seconds, new_status = _receive(stream)
                status = PodStatus.from_dict(new_status) if new_status or status is None else status
                self._received[index] = _ReceivedHeartbeat(status, float(idle_seconds))
                may_exit = self._is_finished or (self._releases_at_exit and status.received_sigterm)
                desired_state = self._desired_states.get(index, DesiredState())
                if may_exit:
                    paths = desired_state.snapshots_to_upload
                    desired_state = DesiredState(status.incarnation, Action.EXIT, snapshots_to_upload=paths)
                _send(stream, desired_state.to_dict())
        finally:
            if status:
                self._closed_incarnations[index] = status.incarnation


class FollowerClient:
    """A follower's side. It runs in a thread until the process exits, so a network partition cannot block the loop."""

    def __init__(
        self, job: Job, status: PodStatus, get_progress_time: Callable[[], float], sigterm: SigtermMonitor
    ) -> None:
        self.desired_state = DesiredState()
        self.last_heartbeat_time: float | None = None
        # True until the leader answers, and whenever nothing listens at its address.
        self.is_disconnected = True
        self._job, self._status, self._get_progress_time = job, status, get_progress_time
        self._status_changed, self._sigterm = threading.Event(), sigterm
        threading.Thread(target=self._report_sigterm, name="flyte-pytorch-stop", daemon=True).start()
        threading.Thread(target=self._run, name="flyte-pytorch-link", daemon=True).start()

    def set_status(self, status: PodStatus) -> None:
        if status != self._status:
            self._status = status
            self._status_changed.set()

    def _report_sigterm(self) -> None:
        """A pod that is deleted by force may be killed before its loop sees the signal, as if it had crashed."""
        self._sigterm.wait(None)
        self._status_changed.set()

    def _run(self) -> None:
        address = self._job.topology.host, self._job.topology.port
        while True:
            # The host name may still resolve to an earlier attempt's or incarnation's leader, so each retry resolves it
            # again.
            try:
                connection = socket.create_connection(address, _CONNECT_TIMEOUT_SECONDS)
            except OSError:
                self.is_disconnected = True
            else:
                with suppress(*_PROTOCOL_ERRORS), connection, connection.makefile("rwb") as stream:
                    connection.settimeout(self._job.settings.heartbeat_timeout)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._exchange_messages(stream)
            time.sleep(0.05)

    def _exchange_messages(self, stream: BufferedIOBase) -> None:
        _send(stream, [self._job.run_id, self._job.topology.pod_index])
        sent_status, last_change_time = None, get_active_time()
        while True:
            self._status_changed.clear()
            status, idle_seconds = self._status, max(0, get_active_time() - self._get_progress_time())
            if self._sigterm.received and not status.received_sigterm:
                status = replace(status, received_sigterm=True)
            _send(stream, [idle_seconds, None if status is sent_status else status.to_dict()])
            if status is not sent_status:
                sent_status, last_change_time = status, get_active_time()
            desired_state = DesiredState.from_dict(_receive(stream))
            self.last_heartbeat_time, self.is_disconnected = get_active_time(), False
            if desired_state.incarnation == status.incarnation and desired_state != self.desired_state:
                self.desired_state, last_change_time = desired_state, self.last_heartbeat_time
            self._status_changed.wait(get_poll_interval(self.last_heartbeat_time - last_change_time))
