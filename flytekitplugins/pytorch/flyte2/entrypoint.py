"""Calls a Flyte 2 task's function in a rank, on the main thread, inside the SDK's task context.

`tests/flyte2/test_flyte2_registration.py` lists the SDK's private names that this package uses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from flyte import storage
from flyte._context import internal_ctx
from flyte._internal.runtime import io
from flyte.extend import AsyncFunctionTaskTemplate
from flyte.models import CheckpointPaths

from ..job_context import ReportTabs
from ..launcher import returned_values
from ..launcher.entrypoint import ChildEntrypoint, Entrypoint, call_task_function, wait_for_background_work
from ..launcher.output_directories import NodeDirectories, Upload
from ..launcher.returned_files import ReturnedFiles
from ..launcher.task_source import TaskSource, load_task
from ..node_paths import NodePaths
from ..rank_context import get_rank_context
from ..report.recorder import get_recorder
from ..world import World
from . import errors, files, report
from .job_context import Flyte2JobContext

# `import flyte` starts a thread, so the fork server can import only what the SDK depends on.
SDK_MODULES = (
    "pydantic.main",
    "obstore.fsspec",
    "flyteidl2.task.common_pb2",
    "rich.logging",
    "httpx",
    "kubernetes.client",
)


class TaskCall(ABC):
    """How the values of one call reach a rank and leave it. It is pickled for the child ranks."""

    @abstractmethod
    def initialize_sdk(self) -> None: ...

    @abstractmethod
    def decode_inputs(self, task: AsyncFunctionTaskTemplate, paths: NodePaths) -> dict[str, Any]: ...

    @abstractmethod
    def encode_outputs(self, task: AsyncFunctionTaskTemplate, value: Any) -> bytes: ...


@contextmanager
def enter_task_context(job_context: Flyte2JobContext, world: World) -> Iterator[None]:
    task, paths = job_context.task, job_context.task.checkpoint_paths
    if world.restart_count and paths and paths.checkpoint_path and storage.exists_sync(paths.checkpoint_path):
        paths = CheckpointPaths(paths.checkpoint_path, paths.checkpoint_path)  # An earlier round has written it.
    raw_data_path = files.UniqueRawDataPath(**vars(task.raw_data_path))
    with internal_ctx().replace_task_context(replace(task, raw_data_path=raw_data_path, checkpoint_paths=paths)):
        yield


def call_function(task: AsyncFunctionTaskTemplate, arguments: dict[str, Any], world: World) -> Any:
    get_recorder().record_call_start()
    value = call_task_function(task.func, arguments, world.rank == 0, [])
    wait_for_background_work()  # A save may be writing the returned files.
    return returned_values.unwrap_ddp(value)


def run_call(
    call: TaskCall,
    task: AsyncFunctionTaskTemplate,
    world: World,
    job_context: Flyte2JobContext,
    paths: NodePaths,
    merged_directory: str,
    on_inputs: Callable[[set[str], ReturnedFiles], None] = lambda *_: None,
) -> tuple[bytes | None, Sequence[Upload]]:
    """Return rank 0's encoded value, and the uploads that it refers to."""
    with get_rank_context().pause_stall_detection():
        arguments = call.decode_inputs(task, paths)
    input_paths = {item.path.rstrip("/") for item in files.list_paths(arguments)}
    on_inputs(input_paths, returned_files := ReturnedFiles(paths, merged_directory))
    value = call_function(task, arguments, world)
    if world.rank != 0:
        return None, []
    with get_rank_context().pause_stall_detection(), returned_values.pickle_portable_tensors():
        raw_data = internal_ctx().raw_data if job_context.in_pod else None
        files.relocate_local_paths(value, input_paths, returned_files, raw_data)
        return call.encode_outputs(task, value), returned_files.uploads


class Flyte2Entrypoint(Entrypoint):
    """What a pod's entrypoint and a local one share."""

    job_context: Flyte2JobContext
    classify_error = staticmethod(errors.classify_error)

    def add_report_tabs(self, tabs: ReportTabs) -> None:
        report.add_tabs(self.job_context.task.report, tabs)


@dataclass
class Flyte2ChildEntrypoint(ChildEntrypoint):
    source: TaskSource
    task_call: TaskCall
    job_context: Flyte2JobContext

    @contextmanager
    def enter_rank(self, world: World, directories: NodeDirectories) -> Iterator[None]:
        self._paths = paths = directories.get_node_paths(world.node_rank)
        self._merged_directory = directories.get_merged_directory(world.restart_count)
        if self.job_context.has_report:  # `flyte.report.flush()` would replace the page, which the leader publishes.
            io.report_path = lambda base_path: str(paths.root / f"report-{world.rank}.html")
            paths.root.mkdir(parents=True, exist_ok=True)
        self.task_call.initialize_sdk()
        with enter_task_context(self.job_context, world):
            yield

    def call(self, world: World) -> tuple[bytes | None, Sequence[Upload]]:
        def patch_transfers(input_paths: set[str], returned_files: ReturnedFiles) -> None:
            files.share_downloads(input_paths, self._paths.inputs, world.restart_count)
            files.defer_uploads_of_output_directory(returned_files)

        task = load_task(self.source, AsyncFunctionTaskTemplate)
        return run_call(
            self.task_call, task, world, self.job_context, self._paths, self._merged_directory, patch_transfers
        )

    def get_report_tabs(self) -> ReportTabs:
        return report.list_tabs(self.job_context.task.report)
