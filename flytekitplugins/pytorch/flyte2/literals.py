"""A pod's inputs and outputs, which the SDK converts in the process that runs the function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flyte import storage
from flyte._initialize import init_in_cluster
from flyte._internal.runtime import convert
from flyte.extend import AsyncFunctionTaskTemplate
from flyte.syncify import syncify
from flyteidl2.core.literals_pb2 import Literal, Scalar
from flyteidl2.task.common_pb2 import Inputs

from ..launcher.shared_downloads import download_once
from ..node_paths import NodePaths
from .entrypoint import TaskCall

_PICKLE_FORMAT = "PythonPickle"
_MAX_INLINE_PICKLE_BYTES = 100 << 10


@dataclass
class LiteralCall(TaskCall):
    inputs: bytes

    def initialize_sdk(self) -> None:
        init_in_cluster()

    def decode_inputs(self, task: AsyncFunctionTaskTemplate, paths: NodePaths) -> dict[str, Any]:
        return syncify(self._decode_inputs)(task, paths.inputs)

    async def _decode_inputs(self, task: AsyncFunctionTaskTemplate, node_directory: Path) -> dict[str, Any]:
        inputs = Inputs.FromString(self.inputs)
        for blob in (scalar.blob for scalar in _iterate_scalars(named.value for named in inputs.literals)):
            if blob.metadata.type.format == _PICKLE_FORMAT and storage.is_remote(uri := blob.uri):
                blob.uri = await download_once(node_directory, uri, partial(_download, uri))
        return await convert.convert_inputs_to_native(convert.Inputs(inputs), task.native_interface)

    def encode_outputs(self, task: AsyncFunctionTaskTemplate, value: Any) -> bytes:
        return syncify(self._encode_outputs)(task, value)

    async def _encode_outputs(self, task: AsyncFunctionTaskTemplate, value: Any) -> bytes:
        declared = convert.Inputs(Inputs.FromString(self.inputs)).declared_artifacts
        converted = await convert.convert_from_native_to_outputs(value, task.native_interface, task.name, declared)
        # The SDK inlines a pickle by `sys.getsizeof`, which is small for any model, and limits an output to 10 MB.
        for scalar in _iterate_scalars(named.value for named in converted.proto_outputs.literals):
            if not scalar.binary.tag and len(data := scalar.binary.value) > _MAX_INLINE_PICKLE_BYTES:
                scalar.blob.uri = await storage.put_stream(data, size_hint=len(data))
                scalar.blob.metadata.type.format = _PICKLE_FORMAT
        return converted.proto_outputs.SerializeToString()


async def _download(uri: str, directory: Path) -> str:
    return await storage.get(uri, directory / "pickle")


def _iterate_scalars(literals: Iterable[Literal]) -> Iterator[Scalar]:
    for literal in literals:
        if literal.scalar.HasField("union"):
            yield from _iterate_scalars([literal.scalar.union.value])
        elif literal.HasField("scalar"):
            yield literal.scalar
        yield from _iterate_scalars([*literal.collection.literals, *literal.map.literals.values()])
