"""`run_job`: resolves the topology, starts the ranks with one of three launchers, and records a failure."""

import os
import socket
import sys
import time
import uuid
from contextlib import nullcontext
from dataclasses import replace

from .. import env_vars
from ..cluster.base import ClusterEnvironment
from ..cluster.topology import ExternalLaunch
from ..diagnostics.process_result import FailureRole, ProcessResult, make_exception_result
from ..diagnostics.root_cause import Round, format_failure_message
from ..job_context import JobContext
from ..log import log
from ..rank import calling_process, environment, importing
from ..report.formatting import format_count
from ..report.publisher import ReportPublisher
from ..repository import attempts
from ..settings import Settings
from ..supervisor.job import Job
from ..supervisor.job_state import get_pod_uid
from .compile_cache import keep_compile_cache
from .entrypoint import Entrypoint
from .external import run_external_rank
from .in_process import run_single_rank
from .job_result import JobResult
from .job_storage import JobStorage
from .launch import Launch, ProcessSetup
from .supervised import run_supervised


def run_job(
    settings: Settings,
    cluster: ClusterEnvironment,
    job_context: JobContext,
    entrypoint: Entrypoint,
    process: ProcessSetup | None = None,
) -> JobResult:
    """Run `entrypoint` in every rank of this process's share of the job, and return the result.

    In a pod, any failure is written to the result files and returned. Outside a pod, an error that occurs before the
    ranks start is raised. A pod that has no result to report, such as a follower, raises `SystemExit`.
    """
    report = ReportPublisher(job_context, entrypoint.name, cluster.in_pod)
    launch = Launch(settings, cluster, job_context, entrypoint, process or ProcessSetup(), report)
    # Without `set_up_pod_process`, as in a mapped task's pod, SIGTERM would end the pod before it writes its error.
    with launch.process.sigterm.record_temporarily() if cluster.in_pod else nullcontext(), launch.cleanups:
        try:
            result = _start_or_verify(launch)
        except BaseException as error:
            failure = make_exception_result(error, FailureRole.ROOT_CAUSE, entrypoint.classify_error)
            if not (cluster.in_pod and isinstance(error, Exception)):
                if report.has_started:
                    report.finish([Round([failure])])
                raise
            result = JobResult([Round([replace(failure, pod=os.environ.get("HOSTNAME") or socket.gethostname())])])
        if cluster.in_pod and (cause := result.rounds[-1].cause):
            _record_failure(job_context, result.rounds, cause)  # First, because the pod may be about to be killed.
        launch.cleanups.close()
        report.finish(result.rounds)
        if not result.succeeded:
            result.upload_partial_outputs()
    return result


def _start_or_verify(launch: Launch) -> JobResult:
    importing.reject_call_during_import()
    env = calling_process.guard.get_env()
    is_outermost_local_call = not (launch.cluster.in_pod or env_vars.IN_RANK in env)
    if not (is_outermost_local_call and (kill_step := env_vars.read_int(env, env_vars.VERIFY_RESUME))):
        return _start_ranks(launch, {})
    from .verification import verify_resume  # Imported here, because it imports NumPy.

    return verify_resume(launch, kill_step, _start_ranks)


def _start_ranks(launch: Launch, trace_env: dict[str, str]) -> JobResult:
    """With `trace_env`, the ranks are always child processes, so that they can be killed."""
    settings, job_context, in_pod = launch.settings, launch.job_context, launch.cluster.in_pod
    env = {name: value for name, value in calling_process.guard.get_env().items() if name != env_vars.TRACE} | trace_env
    topology = launch.cluster.resolve_topology(settings, env)
    env[env_vars.RUN_ID] = job_context.create_run_id()
    if isinstance(topology, ExternalLaunch):
        if trace_env:
            raise ValueError(f"{env_vars.VERIFY_RESUME} must start the ranks itself. Run it without torchrun or srun.")
        return run_external_rank(launch, topology, environment.build_external_job_env(topology, env))

    if topology.pod_index != 0:
        launch.report.disable()
    elif in_pod:
        announcer = attempts.announce_shutdown(
            job_context, launch.process.sigterm, settings.shutdown_grace, get_pod_uid()
        )
        launch.cleanups.enter_context(announcer)
        attempts.pass_on_checkpoint_roots(job_context)
    if in_pod:
        launch.cleanups.enter_context(keep_compile_cache(job_context, env, topology.pod_index))
    if topology.shares_gpus:
        gpus = format_count(len(topology.gpus), "GPU")
        log.warning("%d ranks share %s here, each as its cuda:0.", topology.local_rank_count, gpus)

    attempt_id = job_context.create_attempt_id() if topology.keeps_job_state else uuid.uuid4().hex
    storage = JobStorage(job_context, attempt_id, in_pod)
    job = Job(settings, topology, attempt_id, environment.build_job_env(topology, env), storage)
    # An explicit local shape of 1x1 always runs in the caller, so that a debugger can step into the function.
    has_local_shape = not in_pod and env.get(env_vars.LOCAL_SHAPE, "").strip()
    if (
        topology.local_rank_count == 1
        and not (topology.has_peers or trace_env)
        and (has_local_shape or (launch.process.allows_in_process and not settings.needs_child_process))
    ):
        with calling_process.guard.try_acquire() as is_acquired:
            if is_acquired:
                if launch.process.fork_server:
                    launch.process.fork_server.close()
                return run_single_rank(launch, job, storage)
    return run_supervised(launch, job, storage)


def _record_failure(job_context: JobContext, rounds: list[Round], cause: ProcessResult) -> None:
    message = format_failure_message(rounds)
    print(message, file=sys.stderr)
    seconds_since_cause = max(result.end_time for result in rounds[-1].results) - cause.end_time
    job_context.result_files.write_error(message, cause, time.time() - seconds_since_cause)
