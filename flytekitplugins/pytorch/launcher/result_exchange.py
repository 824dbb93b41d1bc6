"""How the processes of torchrun or SLURM, which have no supervisor, agree on the result of one task call."""

import itertools
import json
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from ..cluster.topology import ExternalLaunch
from ..tcp_store import connect_store, get_launcher_store, open_listener, start_store

_call_counter = itertools.count()
_latest_store: deque[Any] = deque(maxlen=1)  # Outlives its call, so that the other ranks can read a failure.
_CHUNK_BYTES = 4 << 20  # The store rejects a request larger than 8 MB.
# Rank 0 may run for any length of time. If it dies, its store closes and ends the wait.
_RANK_ZERO_TIMEOUT = timedelta(days=24)


class PeerFailedError(Exception):
    """Another process of the launch has failed. The message is that process's error."""


class ResultExchange:
    """Each call has its own store, because in the launcher's a second group would find the first group's addresses.

    A rank that fails calls `report_failure`. Otherwise rank 0 calls `wait_for_peers` and `send_value`, and the other
    ranks call `receive_value`.
    """

    def __init__(self, external: ExternalLaunch, timeout: float, output_directory: str) -> None:
        self._world, self._timeout = external.world, timeout
        address = external.address
        launcher_store = get_launcher_store(
            address.host, address.port, self._world.rank == 0 and not address.is_running
        )
        key = f"flyte/call/{self._world.restart_count}/{next(_call_counter)}"
        if self._world.rank == 0:
            self._store: Any = start_store(open_listener(self._world.num_nodes == 1 and address.host == "localhost"))
            launcher_store.set(key, json.dumps([self._store.port, output_directory, uuid.uuid4().hex]))
        port, self.output_directory, self.run_id = json.loads(launcher_store.get(key))
        if self._world.rank != 0:
            self._store = connect_store(address.host, port, timeout)
        self.address = replace(address, port=port, is_running=True)

    def report_failure(self, failure: str) -> None:
        if self._world.rank == 0:
            self._store.set("flyte/failure", failure)
            _latest_store.append(self._store)
        else:
            with suppress(RuntimeError):  # Rank 0 may have exited, which must not hide this rank's own error.
                self._store.set(f"flyte/ended/{self._world.rank}", failure)

    def wait_for_peers(self) -> None:
        """Wait until the other ranks have finished, and raise `PeerFailedError` if one has failed."""
        if failure := next(filter(None, map(self._wait_for_rank, range(1, self._world.world_size))), ""):
            raise PeerFailedError(failure)

    def send_value(self, result: bytes) -> None:
        store, peer_ranks = self._store, range(1, self._world.world_size)
        store.set("flyte/result", b"")
        for start in range(0, len(result), _CHUNK_BYTES):
            store.append("flyte/result", result[start : start + _CHUNK_BYTES])
        store.set("flyte/failure", "")
        store.wait([f"flyte/read/{rank}" for rank in peer_ranks], timedelta(seconds=self._timeout))

    def receive_value(self) -> bytes:
        """Return rank 0's value if every rank succeeded, and raise `PeerFailedError` otherwise."""
        store = self._store
        store.set(f"flyte/ended/{self._world.rank}", "")
        store.wait(["flyte/failure"], _RANK_ZERO_TIMEOUT)
        if failure := store.get("flyte/failure").decode():
            raise PeerFailedError(failure)
        result = store.get("flyte/result")
        # `set` waits for no reply, so rank 0 may close the store.
        store.set(f"flyte/read/{self._world.rank}", "")
        return result

    def _wait_for_rank(self, rank: int) -> str:
        """Return the failure message of `rank`, or "" if it succeeded."""
        try:
            self._store.wait([f"flyte/ended/{rank}"], timedelta(seconds=self._timeout))
        except RuntimeError:
            return f"Rank {rank} did not finish within join_timeout={self._timeout:g} s after rank 0, and may be dead."
        return self._store.get(f"flyte/ended/{rank}").decode()
