"""Runs the calling process as one rank of a world that torchrun or SLURM started."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..cluster.topology import ExternalLaunch
from ..diagnostics.root_cause import format_headline
from ..env_vars import RUN_ID
from ..errors import JobFailedError
from ..node_paths import NodePaths
from .in_process import run_rank
from .job_result import JobResult
from .launch import Launch
from .result_exchange import PeerFailedError, ResultExchange


def run_external_rank(launch: Launch, external: ExternalLaunch, env: Mapping[str, str]) -> JobResult:
    """Every process continues the workflow afterwards, so each gets rank 0's value or an error."""
    world, entrypoint = external.world, launch.entrypoint
    if world.rank != 0:
        launch.report.disable()
    own_output_directory = str(NodePaths(Path(launch.job_context.local_directory, uuid.uuid4().hex)).output)
    exchange = ResultExchange(external, launch.settings.join_timeout, own_output_directory)
    result = run_rank(
        launch,
        world,
        exchange.address,
        {**env, RUN_ID: exchange.run_id},
        exchange.output_directory if world.num_nodes == 1 else "",
        external.gpu_count,
        _reject_persistent_directory,
        wait_for_peers=exchange.wait_for_peers,  # They may still be writing the files that rank 0 returns.
    )
    try:
        if isinstance(result.error, PeerFailedError):
            raise result.error
        if not result.succeeded:
            exchange.report_failure(format_headline(result.rounds[0]))
        elif world.rank != 0:
            return replace(result, value=entrypoint.decode_value(exchange.receive_value(), world))
        else:
            exchange.wait_for_peers()  # The entrypoint does not wait if it has no value to convert.
            exchange.send_value(entrypoint.encode_value(result.value))
    except PeerFailedError as error:
        exchange.report_failure(str(error))
        raise JobFailedError(str(error)) from None
    return result


def _reject_persistent_directory() -> None:
    raise RuntimeError(
        "`get_persistent_directory()` does not work under torchrun or SLURM, which start the task anew after a fault. "
        "Use a directory on a shared file system."
    )
