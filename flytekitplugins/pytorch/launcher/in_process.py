"""Runs one rank in the calling process."""

import faulthandler
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from ..cluster.topology import StoreAddress
from ..devices import get_device_name
from ..diagnostics.root_cause import Round
from ..import_hooks import call_after_torch_import
from ..rank import calling_process, environment, watchdog
from ..rank_context import RankContext
from ..report.sampler import sample_metrics
from ..supervisor.job import Job
from ..tcp_store import open_listener, start_store
from ..world import World
from .in_process_mirror import InProcessMirror
from .job_result import JobResult, annotate_exception
from .job_storage import JobStorage
from .launch import Launch


def run_single_rank(launch: Launch, job: Job, storage: JobStorage) -> JobResult:
    """Run a job whose world size is 1."""
    with ExitStack() as stack:
        if launch.cluster.in_pod:
            faulthandler.register(signal.SIGUSR1, all_threads=False)
            stack.callback(faulthandler.unregister, signal.SIGUSR1)
            stack.enter_context(watchdog.log_stalls())
        address = StoreAddress("localhost", stack.enter_context(_host_loopback_store()), job.run_id, is_running=False)
        output_directory, topology = str(storage.get_node_paths(0).output), job.topology
        mirror, gpu_count = InProcessMirror(job, launch.process.sigterm), len(topology.gpus)
        result = run_rank(
            launch, World(), address, job.env, output_directory, gpu_count, mirror.start, topology.pod_name
        )
        mirror.finish(result.succeeded)
    has_output = not result.succeeded and storage.has_output()
    if result.succeeded or not (has_output or storage.get_node_paths(0).read_checkpoint()):
        return result
    [round] = result.rounds
    rounds = storage.add_locations([replace(round, results=[replace(round.results[0], has_output=has_output)])])
    if result.error is not None:
        annotate_exception(result.error, rounds)
    upload = partial(storage.upload_partial_outputs, 0, launch.process.sigterm, job.settings.shutdown_grace)
    return replace(result, rounds=rounds, upload_partial_outputs=upload)


@contextmanager
def _host_loopback_store() -> Iterator[int]:
    """Yield the port of a store that listens only on loopback. Rank 0 reuses it instead of starting its own."""
    stores: list[Any] = []

    def start_shared_store() -> None:
        if listener.fileno() >= 0:  # The call may have ended before torch is imported.
            stores.append(start_store(listener, shared=True))

    with open_listener(loopback=True) as listener:
        port = listener.getsockname()[1]
        call_after_torch_import(start_shared_store)
        try:
            yield port
        finally:
            stores.clear()  # A traceback would keep this frame alive, and with it the open port.


def run_rank(
    launch: Launch,
    world: World,
    address: StoreAddress,
    env: Mapping[str, str],
    output_directory: str,
    gpu_count: int,
    start_mirror: Callable[[], None],
    pod_name: str = "",
    wait_for_peers: Callable[[], None] = lambda: None,
) -> JobResult:
    """Call the entrypoint as the rank `world`, and return a result of one round with only this rank."""
    report, start_time, value = launch.report, time.monotonic(), None

    def call_entrypoint() -> None:
        nonlocal value
        with (
            sample_metrics(world, start_time, report.add_metrics)
            if report.has_sink and world.rank == 0
            else nullcontext()
        ):
            value = launch.entrypoint.call_in_process(world, wait_for_peers)

    report.update_rounds([], 0, world.shape, {pod_name: (0, "")})
    report.start()
    error_file = os.path.join(launch.job_context.local_directory, f"error-{address.run_id}.json")
    rank_env = {**env, **environment.build_rank_env(world, address, error_file, output_directory)}
    context = RankContext(
        launch.process.sigterm, launch.job_context, launch.entrypoint.classify_error, start_mirror=start_mirror
    )
    result, error = calling_process.run_in_calling_process(world, rank_env, call_entrypoint, pod_name, context)
    result = replace(result, device=get_device_name(world.local_rank, gpu_count))
    return JobResult([Round([result], world_shape=world.shape)], value, error)
