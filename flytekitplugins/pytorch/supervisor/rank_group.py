"""`RankGroup`: the processes of one pod's current round, which are its ranks and, in the leader, their store."""

import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..cluster.topology import StoreAddress
from ..devices import get_device_name
from ..diagnostics.gpu import is_missing_device_error
from ..diagnostics.process_result import FailureRole, ProcessResult, ResultKind
from ..env_vars import LOCAL_SHAPE
from ..log import log
from ..rank import environment
from ..rank import main as rank_main
from ..rank import store as store_main
from ..rank.files import RankFiles, RankSpec
from ..report.metrics import MAX_GAUGE_RANKS, Metrics
from ..tcp_store import open_listener
from ..world import World
from .forkserver import ChildProcess, ForkServer, ForkServerError
from .job import Job
from .logs import LogRelay
from .rank_handle import RankHandle, collect_stack_locations
from .timing import get_active_time

EXIT_TIMEOUT_SECONDS = 600.0  # For the threads and exit handlers of the ranks, once all have returned.
_KILL_TIMEOUT_SECONDS = 10.0
_MAX_METRICS_INTERVAL_SECONDS = 5.0


class RankGroup:
    """For each round, call `reset`, `start` once `is_ready`, and then `poll` and `monitor` until `reap` is true."""

    def __init__(self, job: Job, server: ForkServer, pickled_function: bytes, directory: Path) -> None:
        self.progress_time = get_active_time()
        self.last_round: int | None = None  # The latest round in which ranks were started.
        self._job, self._server, self._pickled_function, self._directory = job, server, pickled_function, directory
        # The socket for the round's store, until the store process takes it.
        self._listener: socket.socket | None = None
        self._store: ChildProcess | None = None
        self._clear_round_state()

    def _clear_round_state(self) -> None:
        self.is_stopping, self.has_round_failed, self.metrics_json = False, False, ""
        self._round_start_time = time.monotonic()
        self._ranks: list[RankHandle] = []
        self._relay: LogRelay | None = None
        self._kill_deadline: float | None = None
        self._progress_mark = self._next_metrics_time = 0.0
        self._metrics = Metrics()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._round_start_time

    @property
    def is_ready(self) -> bool:
        """Whether `start` can be called: the fork server has preloaded, and this round has not started or stopped."""
        return self._server.is_ready and not self._ranks and not self.is_stopping

    @property
    def store_exit_code(self) -> int | None:
        return self._store.exit_code if self._store else None

    def reset(self, is_in_round: bool) -> int:
        """Kill the previous round's processes. Return the port of the new round's store, or 0 if it is not here."""
        self.close()
        self._clear_round_state()
        if is_in_round and not self._server.is_running:
            self._server.start_preloading()
        if not is_in_round or self._job.topology.pod_index != 0:
            return 0
        self._listener = open_listener(loopback=not self._job.topology.has_peers)
        return int(self._listener.getsockname()[1])

    def poll(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for an event of the fork server, such as a rank's exit."""
        self._server.poll(timeout)

    def start(self, worlds: Sequence[World], store_port: int) -> None:
        if self.last_round is not None:  # The previous round's files may have filled the disk.
            self._job.storage.delete_round_files()
            shutil.rmtree(RankFiles.for_rank(self._directory, self.last_round, 0).directory.parent, ignore_errors=True)
        self.last_round = worlds[0].restart_count
        if self._listener:
            with self._listener as listener:
                self._store = self._server.fork(store_main.__name__, "", {"listener": listener.fileno()})
        self._relay = LogRelay(worlds[0].world_size, self._job.settings.log_ranks)
        with open_listener(loopback=True) as probe:
            free_port = probe.getsockname()[1]
        interface_env = environment.build_interface_env(self._job.topology, self._job.env)
        for world in worlds:
            files = RankFiles.for_rank(self._directory, world.restart_count, world.rank)
            env = self._build_rank_env(world, files, store_port, free_port) | interface_env
            files.write_spec(
                RankSpec(world, env, self._pickled_function, os.getcwd(), sys.path, sys.argv, self._round_start_time)
            )
            with self._relay.open_rank_outputs(world.rank) as outputs:
                descriptors = outputs | self._get_input_descriptors(world)
                child = self._server.fork(rank_main.__name__, str(files.directory), descriptors)
            self._ranks.append(RankHandle(world, files, child, self.elapsed_seconds, self._relay))
        self._relay.start()

    def stop(self, grace_seconds: float) -> None:
        """Record the ranks' stack locations and send them SIGTERM. `reap` kills them after `grace_seconds`."""
        self.is_stopping = True
        collect_stack_locations(self._ranks)
        self._collect_results()
        for rank in self._ranks:
            if rank.result is None:
                rank.mark_stopped()
        # A separate loop, because the first rank to exit causes errors in ranks that are not yet marked.
        for rank in self._ranks:
            if rank.is_stopped:
                rank.child.signal(signal.SIGTERM)
        self._kill_deadline = time.monotonic() + grace_seconds

    def monitor(self) -> list[ProcessResult]:
        """Update `progress_time` and `metrics_json`. Return the results of the ranks that have finished."""
        self._collect_results()
        self._update_progress_time()
        if self.elapsed_seconds >= self._next_metrics_time:
            self._collect_metrics()
        return [rank.result for rank in self._ranks if rank.result]

    def reap(self) -> bool:
        """Return whether all ranks have exited, after killing those that are past their deadline."""
        if not self._ranks and not self.is_stopping:
            return False
        now = time.monotonic()
        if self._kill_deadline is None and all(rank.result for rank in self._ranks):
            self._kill_deadline = now + EXIT_TIMEOUT_SECONDS
        is_overdue = self._kill_deadline is not None and now >= self._kill_deadline
        if not is_overdue and any(rank.child.exit_code is None for rank in self._ranks):
            return False
        self._collect_results()
        lingering_ranks = [rank for rank in self._ranks if rank.child.exit_code is None]
        # If another rank has failed, it is the cause, and those that have returned keep their result.
        has_failure = self.has_round_failed or any(
            rank.result is None or rank.result.kind is not ResultKind.RETURNED for rank in self._ranks
        )
        for rank in lingering_ranks:
            rank.record_kill(None if self.is_stopping else EXIT_TIMEOUT_SECONDS, keeps_result=has_failure)
        self._kill_ranks()  # The store keeps running for the other pods' ranks.
        self._collect_results()
        self._collect_metrics()
        return True

    def report_results(self, worlds: Sequence[World]) -> list[ProcessResult]:
        """Return a result for each of `worlds`, also for ranks that never started, and log the root causes."""
        stopped_result = ProcessResult(ResultKind.STOPPED, end_time=self.elapsed_seconds)
        results = [self._attach_rank_info(stopped_result, world) for world in worlds]
        for index, rank in enumerate(self._ranks):
            result = self._get_rank_result(rank, stopped_result)
            last_lines = rank.relay.get_last_lines(rank.world.rank)
            results[index] = replace(
                result, start_time=rank.start_time, peak_memory=rank.child.peak_memory, last_lines=last_lines
            )
            if result.failure_role is FailureRole.ROOT_CAUSE:
                rank.relay.show_last_lines(rank.world.rank)
                if self._job.topology.pod_index != 0:  # The leader logs the job's failure message instead.
                    log.warning("%s %s\n%s", result.subject, result.summary, result.detail)
        return results

    def collect_stacks(self) -> list[ProcessResult]:
        collect_stack_locations(self._ranks)
        return [
            self._get_rank_result(rank, ProcessResult(ResultKind.RUNNING, stack_location=rank.stack_location))
            for rank in self._ranks
        ]

    def close(self) -> None:
        """Kill all processes of the current round immediately."""
        self._kill_ranks()
        if self._listener:
            self._listener.close()
        if self._store:
            self._store.signal(signal.SIGKILL)
        self._listener = self._store = None

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            rank.child.signal(signal.SIGKILL)
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        with suppress(ForkServerError):
            while any(rank.child.exit_code is None for rank in self._ranks) and time.monotonic() < deadline:
                self._server.poll(0.05)
        if self._relay:
            self._relay.close()

    def _build_rank_env(self, world: World, files: RankFiles, store_port: int, free_port: int) -> dict[str, str]:
        job, topology = self._job, self._job.topology
        env = {name: value for name, value in job.env.items() if name not in self._server.env}
        if topology.local_node_count > 1:
            env |= environment.build_local_node_env(topology, world.node_rank, free_port)
        if topology.shares_gpus:
            env |= environment.build_shared_gpu_env(topology, world)
        env |= environment.build_rocm_env(env, job.env)
        address = StoreAddress(topology.host, store_port, job.run_id, job.settings.max_restarts)
        output_directory = str(job.storage.get_node_paths(world.node_rank).output)
        return env | environment.build_rank_env(world, address, str(files.torchelastic_error_path), output_directory)

    def _get_input_descriptors(self, world: World) -> dict[str, int]:
        """In a local run rank 0 reads the caller's standard input, and any rank's debugger may use its terminal."""
        if self._job.topology.in_pod:
            return {}
        terminal = {"tty_input_fd": 0, "tty_output_fd": 1} if os.isatty(0) else {}
        return ({"stdin": 0} if world.rank == 0 else {}) | terminal

    def _get_rank_result(self, rank: RankHandle, default_result: ProcessResult) -> ProcessResult:
        result = replace(
            self._attach_rank_info(rank.result or default_result, rank.world), collectives=rank.collectives
        )
        if self._job.topology.shares_gpus and is_missing_device_error(result):
            shape = f"{LOCAL_SHAPE}={rank.world.world_size}x1"
            return result.with_note(f"The ranks share GPUs, so each has only cuda:0. Under {shape}, so does each node.")
        return result

    def _attach_rank_info(self, result: ProcessResult, world: World) -> ProcessResult:
        device = get_device_name(world.local_rank, len(self._job.topology.get_rank_gpus(world)))
        return replace(result, rank=world.rank, node=world.node_rank, pod=self._job.topology.pod_name, device=device)

    def _collect_results(self) -> None:
        for rank in self._ranks:
            if rank.collect_result(self.elapsed_seconds):
                self.progress_time = get_active_time()

    def _collect_metrics(self) -> None:
        elapsed_seconds = self.elapsed_seconds
        self._next_metrics_time = elapsed_seconds + min(_MAX_METRICS_INTERVAL_SECONDS, 0.5 + elapsed_seconds / 10)
        deltas = [delta for rank in reversed(self._ranks) for delta in rank.files.take_metrics()]
        for delta in deltas:
            self._metrics.merge(delta)
        if deltas:
            self.metrics_json = str(
                self._metrics.select_ranks(max(1, MAX_GAUGE_RANKS // len(self._job.topology.pod_names))).to_json()
            )

    def _update_progress_time(self) -> None:
        now = get_active_time()
        progress_mark = self._relay.last_output_time if self._relay else now
        progress_mark += sum(rank.files.read_progress_mark() for rank in self._ranks)
        # Only a change matters, so the file system's clock need not match.
        if progress_mark != self._progress_mark or all(rank.result for rank in self._ranks):
            self._progress_mark, self.progress_time = progress_mark, now
