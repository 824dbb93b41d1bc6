"""Formats numbers and durations for the report."""

from collections.abc import Collection
from itertools import pairwise

_TIME_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_number(value: float, significant_digits: int | None = None) -> str:
    if significant_digits:
        value = float(f"{value:.{significant_digits}g}")
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e8 else f"{value:.4g}".replace("nan", "NaN")


def format_duration(seconds: float) -> str:
    """Return the two largest units, such as "2 min 30 s"."""
    whole_seconds = round(seconds)
    for (unit_seconds, unit), (subunit_seconds, subunit) in pairwise(_TIME_UNITS):
        if whole_seconds >= unit_seconds:
            remainder = whole_seconds % unit_seconds // subunit_seconds
            return f"{whole_seconds // unit_seconds} {unit}" + (f" {remainder} {subunit}" if remainder else "")
    return f"{whole_seconds} s" if seconds >= 10 else f"{round(seconds, 1):g} s"


def format_clauses(clauses: Collection[str], max_count: int) -> str:
    """Join the first `max_count` with semicolons, and count the others."""
    omitted_count = len(clauses) - max_count
    return "; ".join(list(clauses)[:max_count]) + (f"; and {omitted_count} more" if omitted_count > 0 else "")
