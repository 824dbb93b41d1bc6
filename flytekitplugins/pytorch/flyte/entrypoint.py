"""The `Entrypoint` of a flytekit task."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from flyteidl.core import literals_pb2
from flytekit import Deck, FlyteContext, FlyteContextManager, PythonFunctionTask
from flytekit.core.type_engine import TypeEngine
from flytekit.interfaces import random as flytekit_random
from flytekit.models.interface import TypedInterface
from flytekit.models.literals import LiteralMap

from ..job_context import ReportTabs
from ..launcher.entrypoint import ChildEntrypoint, Entrypoint
from ..launcher.output_directories import NodeDirectories, Upload
from ..launcher.returned_files import ReturnedFiles
from ..launcher.task_source import TaskSource, load_task
from ..rank import importing
from ..rank.preload import PreloadPlan
from ..world import World
from . import downloads, errors
from .call import dispatch_task
from .context import ContextSnapshot
from .literals import from_protobuf, to_protobuf
from .task_source import ResolverSource, find_task_source
from .uploads import RankFileAccess

_IGNORED_OUTPUTS = b"ignored"  # Not a valid serialized `LiteralMap`.


@dataclass(frozen=True)
class TaskOutputs:
    literals: LiteralMap | None  # None after `IgnoreOutputs`.
    interface: TypedInterface | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        literals = None if self.literals is None else to_protobuf(self.literals)
        return _load_task_outputs, (literals, None if self.interface is None else self.interface.to_flyte_idl())


def _load_task_outputs(literals: Any, interface: Any) -> TaskOutputs:
    return TaskOutputs(
        None if literals is None else from_protobuf(literals),
        None if interface is None else TypedInterface.from_flyte_idl(interface),
    )


class FlyteEntrypoint(Entrypoint):
    classify_error = staticmethod(errors.classify_error)

    def __init__(
        self, name: str, task: PythonFunctionTask | ResolverSource, inputs: LiteralMap, context: FlyteContext
    ) -> None:
        self.name, self.context, self._task, self._inputs = name, context, task, inputs

    def prepare_children(self) -> tuple[ChildEntrypoint, PreloadPlan]:
        source, plan = find_task_source(self._task)
        return _FlyteChildEntrypoint(source, self._inputs, self.context), replace(plan, sdk_modules=(__name__,))

    def call_in_process(self, world: World, wait_for_peers: Callable[[], None]) -> TaskOutputs:
        def wait_before_conversion(_: Any) -> AbstractContextManager[None]:
            wait_for_peers()
            return nullcontext()

        task = self._task.load() if isinstance(self._task, ResolverSource) else self._task
        importing.add_to_sys_path(importing.find_import_root(task.task_function.__module__))
        literals = dispatch_task(task, self._inputs, world.rank == 0, output_conversion=wait_before_conversion)
        return TaskOutputs(literals, task.interface)

    def encode_value(self, value: TaskOutputs) -> bytes:
        return _IGNORED_OUTPUTS if value.literals is None else to_protobuf(value.literals).SerializeToString()

    def decode_value(self, data: bytes, world: World) -> TaskOutputs:
        if data == _IGNORED_OUTPUTS:
            return TaskOutputs(None)
        literals = from_protobuf(literals_pb2.LiteralMap.FromString(data))
        if world.num_nodes > 1 and not isinstance(self._task, ResolverSource):
            try:
                TypeEngine.literal_map_to_kwargs(self.context, literals, self._task.python_interface.outputs)
            except Exception as error:
                raise errors.JobFailedError(
                    f"The task succeeded and rank 0 has its value, but this process cannot load it: {error}\nTensors, "
                    "tables and files are passed through a temporary directory. "
                    "Set TMPDIR to one that all machines share."
                ) from error
        return TaskOutputs(literals)

    def add_report_tabs(self, tabs: ReportTabs) -> None:
        for title, html in tabs:
            Deck(title, html)  # The constructor adds the deck to the current context.


class _FlyteChildEntrypoint(ChildEntrypoint):
    def __init__(self, source: TaskSource, inputs: LiteralMap, context: FlyteContext) -> None:
        self._source, self._inputs, self._context = source, to_protobuf(inputs), ContextSnapshot(context)

    @contextmanager
    def enter_rank(self, world: World, directories: NodeDirectories) -> Iterator[None]:
        flytekit_random.random.seed()  # flytekit names uploads from this generator, whose state all forks inherit.
        paths = directories.get_node_paths(world.node_rank)
        self._file_access = RankFileAccess(
            *self._context.get_file_access_arguments(paths.scratch),
            node_directory=str(paths.inputs),
            returned_files=ReturnedFiles(paths, directories.get_merged_directory(world.restart_count)),
        )
        with self._context.enter(world, self._file_access):
            self._params = FlyteContextManager.current_context().user_space_params
            yield

    def call(self, world: World) -> tuple[TaskOutputs, Sequence[Upload]]:
        access = self._file_access
        task = load_task(self._source, PythonFunctionTask)
        self._context.set_root_log_level()
        downloads.install_tensor_loaders()
        inputs = from_protobuf(self._inputs)
        literals = dispatch_task(task, inputs, world.rank == 0, access.convert_inputs, access.convert_outputs)
        return TaskOutputs(literals, task.interface), access.returned_files.uploads

    def get_report_tabs(self) -> ReportTabs:
        return [(deck.name, deck.html) for deck in self._params.decks]
