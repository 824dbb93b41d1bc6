"""Runs the ranks as child processes, with this process as their supervisor."""

import gc
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .. import env_vars
from ..diagnostics.process_result import FailureRole, ProcessResult, ResultKind, make_exception_result
from ..diagnostics.root_cause import Round
from ..rank import environment
from ..rank.files import RankFiles
from ..report.publisher import ReportPublisher
from ..repository import attempts
from ..supervisor import forkserver, loop
from ..supervisor.job import Job
from ..supervisor.job_state import JobState, get_pod_uid
from ..supervisor.messages import DesiredState, Heartbeat
from ..supervisor.node import Node
from ..supervisor.rank_group import RankGroup
from ..supervisor.snapshot_uploader import SnapshotUploader
from .child_call import ChildCall
from .job_result import JobResult, annotate_exception
from .job_storage import JobStorage
from .launch import Launch
from .output_directories import Upload

_LEADER_NEVER_STARTED = "SYSTEM:FirstPodNeverStarted"
_SYSTEM_FAILURE = "was started again after a system failure, or after its first pod had become unreachable."


def run_supervised(launch: Launch, job: Job, storage: JobStorage) -> JobResult:
    entrypoint, report, in_pod = launch.entrypoint, launch.report, launch.cluster.in_pod
    if in_pod:
        gc.freeze()  # The process exits after this job, and would first collect the objects of all its libraries.
        environment.raise_descriptor_limit()
    child_entrypoint, plan = entrypoint.prepare_children()
    if in_pod and job.topology.local_rank_count == 1:
        plan = plan.without_unused_compiler()
    call = ChildCall(
        child_entrypoint, launch.job_context, entrypoint.classify_error, storage.directories, report.has_sink
    )
    job = replace(job, env=environment.restore_initial_values(job.env, plan.per_rank_variables))
    env = environment.build_fork_server_env(job.env)
    with (
        forkserver.acquire(
            env, plan if env_vars.is_preload_enabled(env) else None, launch.process.fork_server
        ) as server,
        tempfile.TemporaryDirectory(dir=server.scratch_directory, ignore_cleanup_errors=True) as directory_name,
    ):
        directory = Path(directory_name)
        with closing(RankGroup(job, server, pickle.dumps(call), directory)) as ranks, ExitStack() as cleanups:
            node = Node(
                job, ranks, cleanups.enter_context(SnapshotUploader(job, launch.process.sigterm)), get_pod_uid()
            )
            cleanups.callback(node.close_mirrors)
            upload_partial_outputs = partial(_upload_partial_outputs, launch, node, ranks, storage)
            if job.topology.pod_index != 0:
                _run_follower(launch, job, node, storage, upload_partial_outputs)
            previous_state = _load_previous_state(launch, job, storage)
            if previous_state and storage.has_result():  # An earlier incarnation of this pod has finished the job.
                raise SystemExit(0)
            report.start()
            report.get_rank_zero_tabs = lambda: RankFiles.for_rank(
                directory, ranks.last_round or 0, 0
            ).read_report_tabs()
            rounds = loop.run_leader(
                job, node, launch.process.sigterm, previous_state, partial(_update_report, report, job)
            )
        if rounds is None:
            report.finish(None)
            upload_partial_outputs()
            raise SystemExit(launch.cluster.get_replacement_exit_status())
        entrypoint.add_report_tabs(report.get_rank_zero_tabs())
        if not rounds[-1].succeeded:
            rounds = storage.add_locations(rounds)
            # A pod records only text, and the root cause may be in another pod.
            error = None if in_pod else _load_root_cause_exception(rounds, directory)
            return JobResult(rounds, error=error, upload_partial_outputs=upload_partial_outputs)
        value, uploads = RankFiles.for_rank(directory, len(rounds) - 1, 0).read_return_value()
    if job.topology.has_peers:
        launch.job_context.result_files.delete_errors()
    return _upload_outputs(storage, rounds, value, uploads)


def _load_previous_state(launch: Launch, job: Job, storage: JobStorage) -> JobState | None:
    if not job.topology.restarts_together:
        return storage.load_job_state() if job.topology.has_peers else None
    # After a suspension, the earlier pods may still be running.
    stopped_pod_uid = attempts.wait_for_shutdown(launch.job_context, 0, get_pod_uid())
    state = storage.load_job_state()
    if storage.has_result(include_interruption=True) and not storage.has_result():
        launch.job_context.result_files.delete_errors()
        if state and state.is_in_round:
            failure = ProcessResult(ResultKind.LOST, FailureRole.ROOT_CAUSE, _SYSTEM_FAILURE, "", True, True)
            state = replace(state, rounds=[*state.rounds, Round([failure])], is_in_round=False)
        return state and replace(state, is_terminated=True)
    if state and stopped_pod_uid in (state.pod_uid, get_pod_uid()):
        return replace(state, is_terminated=True)
    return state


def _update_report(
    report: ReportPublisher,
    job: Job,
    rounds: Sequence[Round],
    desired_state: DesiredState,
    pods: Mapping[int, Heartbeat],
) -> None:
    topology = job.topology
    metrics_by_pod = {
        topology.pod_names[index]: (pod.status.round, pod.status.metrics_json) for index, pod in sorted(pods.items())
    }
    shape = f"{desired_state.pod_count * topology.local_node_count}x{topology.nproc_per_node}"
    report.update_rounds(rounds, desired_state.round, shape, metrics_by_pod)


def _upload_partial_outputs(launch: Launch, node: Node, ranks: RankGroup, storage: JobStorage) -> None:
    if ranks.last_round is not None and not node.has_uploaded_outputs:
        storage.upload_partial_outputs(ranks.last_round, launch.process.sigterm, launch.settings.shutdown_grace)


def _upload_outputs(storage: JobStorage, rounds: list[Round], value: Any, uploads: Sequence[Upload]) -> JobResult:
    try:
        storage.upload_outputs(len(rounds) - 1, uploads)
    except Exception as error:
        failure = replace(make_exception_result(error, FailureRole.ROOT_CAUSE), is_system_error=True)
        return JobResult([*rounds[:-1], replace(rounds[-1], results=[failure, *rounds[-1].results])], error=error)
    return JobResult(rounds, value)


def _load_root_cause_exception(rounds: list[Round], directory: Path) -> BaseException | None:
    cause = rounds[-1].cause
    if cause is None or cause.rank is None:
        return None
    error = RankFiles.for_rank(directory, len(rounds) - 1, cause.rank).read_exception()
    if error is not None:
        annotate_exception(error, rounds)
    return error


def _run_follower(
    launch: Launch, job: Job, node: Node, storage: JobStorage, upload_partial_outputs: Callable[[], None]
) -> NoReturn:
    """Follow the leader and exit. The exit status tells the controller only whether to restart or fail this pod."""
    settings, sigterm = job.settings, launch.process.sigterm
    try:
        is_released = loop.run_follower(job, node, sigterm)
    except loop.LeaderLostError as error:
        _record_lost_leader(launch, job, storage, str(error))
        is_released = False
    finally:
        upload_partial_outputs()
    # Only the master's exit ends a job that has a master. Without it, the workers must exhaust `backoff_limit`.
    if not is_released and (failure := storage.read_failure()) and failure.error_code == _LEADER_NEVER_STARTED:
        raise SystemExit(f"Pod {job.topology.pod_names[0]} did not start within `join_timeout`.")
    raise SystemExit(
        launch.cluster.get_replacement_exit_status() if sigterm.received and settings.pods_are_restarted else 0
    )


def _record_lost_leader(launch: Launch, job: Job, storage: JobStorage, message: str) -> None:
    """Raise `SystemExit` unless this pod's exit must end the job."""
    restarts_together, replacement_status = job.topology.restarts_together, launch.cluster.get_replacement_exit_status()
    if launch.process.sigterm.received or not job.settings.pods_are_restarted:
        raise SystemExit(replacement_status if restarts_together else message)
    print(message, file=sys.stderr)
    has_started = storage.load_job_state() is not None
    cause = ProcessResult(
        ResultKind.LOST,
        retryable=True,
        is_system_error=has_started or not restarts_together,  # A JobSet's late leader would discard a system error.
        error_code="" if job.settings.elastic or has_started else _LEADER_NEVER_STARTED,
        pod=job.topology.pod_name,
    )
    launch.job_context.result_files.write_error(message, cause)
    if restarts_together and has_started:
        raise SystemExit(replacement_status)
