"""Parses config values as users type them. Each error names the field and the values that it accepts."""

import math
import operator
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from typing import Any, Literal

INT32_MAX = 2**31 - 1  # The job spec's numbers are int32.
MAX_RANKS_PER_NODE = 256


def make_value_error(field_name: str, value: object, expected: str) -> ValueError:
    return ValueError(f"`{field_name}` must be {expected}, but is {value!r}.")


def parse_int(field_name: str, value: Any, minimum: int = 0, maximum: int = INT32_MAX, alternatives: str = "") -> int:
    """Accept an int, an integral float or a numeric string. `alternatives` is appended to the error message."""
    with suppress(TypeError, ValueError):
        is_convertible = isinstance(value, str) or (isinstance(value, float) and value.is_integer())
        number = int(value) if is_convertible else operator.index(value)
        if minimum <= number <= maximum and not isinstance(value, bool):
            return number
    raise make_value_error(field_name, value, f"an integer from {minimum} to {maximum}{alternatives}")


def parse_optional_int(field_name: str, value: Any, minimum: int = 0) -> int | None:
    return None if value is None else parse_int(field_name, value, minimum)


def parse_nproc_per_node(value: Any) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return parse_int("nproc_per_node", value, 1, MAX_RANKS_PER_NODE, ', or "auto" for one rank per GPU')


def parse_node_range(value: Any) -> tuple[int, int]:
    with suppress(ValueError):
        bounds = [parse_int("nnodes", item, 1) for item in (value.split(":") if isinstance(value, str) else [value])]
        if len(bounds) <= 2 and bounds[0] <= bounds[-1]:
            return bounds[0], bounds[-1]
    raise make_value_error("nnodes", value, 'an integer from 1 up, or a range "min:max" with 1 <= min <= max')


def parse_seconds(field_name: str, value: Any, allow_zero: bool = False) -> float:
    with suppress(TypeError, ValueError):
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
        if math.isfinite(number) and (number >= 0 if allow_zero else number > 0) and not isinstance(value, bool):
            return number
    raise make_value_error(
        field_name, value, f"a number of seconds or a timedelta, {'0 or more' if allow_zero else 'above 0'}"
    )


def parse_bool(field_name: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise make_value_error(field_name, value, "True or False")
    return text in ("true", "1")


def parse_enum[E: Enum](field_name: str, value: Any, enum_class: type[E]) -> E | None:
    """Match by name, because all members of a kfpytorch enum compare equal."""
    if value is None:
        return None
    name = value.name if type(value).__name__ == enum_class.__name__ else str(value).strip().upper()
    if name not in enum_class.__members__:
        raise make_value_error(
            field_name,
            value,
            "one of " + ", ".join(f"{enum_class.__name__}.{member_name}" for member_name in enum_class.__members__),
        )
    return enum_class[name]


def parse_ranks(field_name: str, value: Any) -> list[int] | None:
    if value is None:
        return None
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    return sorted({parse_int(field_name, item, alternatives=", or a list of them") for item in items})
