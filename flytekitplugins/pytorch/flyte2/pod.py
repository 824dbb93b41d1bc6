"""Runs one pod's share of a job, and ends so that Flyte 2 records the job's true result.

Flyte reads the result files once every pod has exited with status 0. Any other status restarts a JobSet.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import click
from flyte._bin.runtime import _action_options
from flyte._internal.image_cache import ImageCache
from flyte._internal.resolvers.default import DefaultTaskResolver
from flyte._internal.runtime import convert, entrypoints, io
from flyte.extend import AsyncFunctionTaskTemplate, download_code_bundle
from flyte.models import ActionID, CheckpointPaths, CodeBundle, RawDataPath, TaskContext
from flyte.report import Report
from flyte.syncify import syncify

from ..cluster.job_set import JobSetEnvironment
from ..cluster.pytorch_job import PyTorchJobEnvironment
from ..diagnostics.process_result import FailureRole, ResultKind, make_exception_result
from ..launcher import task_source
from ..launcher.entrypoint import ChildEntrypoint
from ..launcher.launch import ProcessSetup
from ..launcher.output_directories import upload_path
from ..launcher.run import run_job
from ..node_paths import get_rank_node_paths
from ..rank.preload import PreloadPlan
from ..settings import Settings
from ..storage import call_with_retries, read_json, write_json
from ..supervisor import preload_plan
from ..world import World
from .entrypoint import SDK_MODULES, Flyte2ChildEntrypoint, Flyte2Entrypoint, enter_task_context, run_call
from .job_context import Flyte2JobContext
from .literals import LiteralCall

# The fourth in an attempt is final. The third is kept spare, because the backend may miss an evicted pod's files.
SYSTEM_FAILURES_BEFORE_RETRY = 2
_MAX_BUNDLE_BYTES = 100 << 20  # For the timeout of its download.


@dataclass(frozen=True)
class _RegisteredSource:
    """A task that is known by its resolver and that resolver's arguments, or by the pickle of a notebook."""

    resolver: str | None
    arguments: tuple[str, ...]
    bundle: CodeBundle | None

    def load(self) -> Any:
        if self.bundle and self.bundle.pkl:
            return entrypoints.load_pkl_task(self.bundle)
        return entrypoints.load_class(self.resolver)().load_task(self.arguments)

    def plan_preloading(self) -> PreloadPlan:
        if self.resolver != DefaultTaskResolver().import_path:
            return preload_plan.plan_for_copied_task(None)
        return task_source.plan_for_pod(self.arguments[1], self.arguments[3])


@dataclass
class _PodEntrypoint(Flyte2Entrypoint):
    source: _RegisteredSource
    job_context: Flyte2JobContext
    name: str

    def _download(self) -> LiteralCall:
        """Download the code and the inputs. `run_job` records a failure of this."""
        task = self.job_context.task
        sys.path.insert(0, ".")
        if bundle := task.code_bundle:
            download = partial(syncify(download_code_bundle), bundle)
            description = f"download {bundle.tgz or bundle.pkl}"
            bundle = call_with_retries(download, description, byte_count=_MAX_BUNDLE_BYTES, is_denial_final=True)
            self.source = replace(self.source, bundle=bundle)
        read = partial(syncify(io.load_inputs), task.input_path)
        inputs: convert.Inputs = call_with_retries(read, f"read {task.input_path}", is_denial_final=True)
        self.job_context.task = replace(task, code_bundle=bundle, custom_context=inputs.context)
        return LiteralCall(inputs.proto_inputs.SerializeToString())

    def prepare_children(self) -> tuple[ChildEntrypoint, PreloadPlan]:
        call = self._download()
        plan = replace(self.source.plan_preloading(), sdk_modules=SDK_MODULES)
        return Flyte2ChildEntrypoint(self.source, call, self.job_context), plan

    def call_in_process(self, world: World, wait_for_peers: Callable[[], None]) -> bytes | None:
        call, paths = self._download(), get_rank_node_paths()
        assert paths is not None
        call.initialize_sdk()
        with enter_task_context(self.job_context, world):
            task = task_source.unwrap_task(self.source.load(), AsyncFunctionTaskTemplate)
            merged_directory = f"{self.job_context.remote_prefix}output-{self.job_context.launch_index}"
            outputs, uploads = run_call(call, task, world, self.job_context, paths, merged_directory)
        for upload in uploads:
            upload_path(self.job_context, upload, has_written=bool(paths.read_checkpoint()))
        return outputs


@click.command()
@click.option("--task", "task_name", required=True)
@click.option("--retries", "retry_count", type=int, required=True)
@click.option("--report", "has_report", is_flag=True)
@_action_options
@click.pass_obj
def run_pod(
    setup: tuple[Settings | Exception, ProcessSetup], task_name: str, retry_count: int, has_report: bool, **options: Any
) -> None:
    """Run a pod of a task that flytekitplugins-pytorch has registered with Flyte 2."""
    settings, process = setup
    job_context = Flyte2JobContext(_create_task_context(options), has_report, is_job=True)
    if isinstance(settings, Exception):
        print(settings, file=sys.stderr)
        return job_context.result_files.write_error(
            str(settings), make_exception_result(settings, FailureRole.ROOT_CAUSE)
        )
    if is_job_set := settings.pods_are_restarted:
        job_context.sigterm_spends_retry = True  # Its leader reports SIGTERM only after many without progress.
    elif not _prepare_plain_pod(job_context, retry_count):
        return
    source = _RegisteredSource(options["resolver"], options["resolver_args"], None)
    cluster = JobSetEnvironment() if is_job_set else PyTorchJobEnvironment()
    result = run_job(settings, cluster, job_context, _PodEntrypoint(source, job_context, task_name), process)
    if (cause := result.rounds[-1].cause) is None:
        return job_context.result_files.write_outputs(result.value)
    # Pods that have not joined would take a system error for that of an earlier launch, and keep waiting.
    has_started = result.rounds[-1].world_shape or cause.kind is ResultKind.TERMINATED
    if is_job_set and cause.is_system_error and cause.retryable and not has_started:
        raise SystemExit(cluster.get_replacement_exit_status())


def _prepare_plain_pod(job_context: Flyte2JobContext, retry_count: int) -> bool:
    """Each pod of an attempt after the first follows a system failure. Return whether the task has yet to succeed."""
    job_context.result_files.delete_errors()
    path = f"{job_context.task.output_path}/launches.json"
    filesystem = job_context.get_filesystem(path)
    job_context.launch_index = index = call_with_retries(partial(read_json, filesystem, path), f"read {path}") or 0
    call_with_retries(partial(write_json, filesystem, path, index + 1), f"write {path}", is_denial_final=True)
    has_retries_left = job_context.task.attempt_number < retry_count
    job_context.sigterm_spends_retry = has_retries_left and index >= SYSTEM_FAILURES_BEFORE_RETRY
    return not (index and job_context.result_files.has_result())


def _create_task_context(options: dict[str, Any]) -> TaskContext:
    def get_option(name: str, variable: str = "") -> str:
        """A backend leaves the placeholders that it does not know."""
        return os.environ.get(variable, "") if (value := options[name] or "{{").startswith("{{") else value

    action = ActionID(
        name=get_option("name", "ACTION_NAME"),
        run_name=get_option("run_name", "RUN_NAME"),
        **{name: options[name] for name in ("project", "domain", "org")},
    )
    bundle_paths = {name: options[name] for name in ("tgz", "pkl") if options[name]}
    start_time = datetime.fromisoformat(get_option("run_start_time").strip() or "1970-01-01")
    return TaskContext(
        action=action,
        version=options["version"],
        raw_data_path=RawDataPath(path=options["raw_data_path"]),
        input_path=options["inputs"],
        output_path=options["outputs_path"],
        run_base_dir=options["run_base_dir"],
        report=Report(action.name),
        checkpoint_paths=CheckpointPaths(options["prev_checkpoint"], options["checkpoint_path"]),
        code_bundle=CodeBundle(computed_version=options["version"], destination=options["dest"], **bundle_paths)
        if bundle_paths
        else None,
        compiled_image_cache=ImageCache.from_transport(options["image_cache"]) if options["image_cache"] else None,
        run_start_time=start_time.replace(tzinfo=start_time.tzinfo or UTC),
    )
