"""Converts a `LiteralMap` to and from protobuf. flytekit reads a `FlyteError` in a form that it cannot write again."""

from collections.abc import Iterable
from typing import Any

from flyteidl.core import literals_pb2, types_pb2
from flytekit.models.literals import Literal, LiteralMap
from flytekit.models.types import Error


def to_protobuf(literals: LiteralMap) -> literals_pb2.LiteralMap:
    _convert_errors(literals.literals.values())
    return literals.to_flyte_idl()


def from_protobuf(message: literals_pb2.LiteralMap) -> LiteralMap:
    literals = LiteralMap.from_flyte_idl(message)
    _convert_errors(literals.literals.values())
    return literals


def _convert_errors(literals: Iterable[Literal]) -> None:
    for literal in literals:
        scalar: Any = literal.scalar
        if literal.collection:
            _convert_errors(literal.collection.literals)
        elif literal.map:
            _convert_errors(literal.map.literals.values())
        elif scalar and scalar.union:
            _convert_errors([scalar.union.value])
        elif scalar and isinstance(scalar.error, types_pb2.Error):
            scalar._error = Error.from_flyte_idl(scalar.error)
