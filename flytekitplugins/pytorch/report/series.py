"""`Series`: any number of points in a fixed amount of memory."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ..serialization import JsonModel, json_field

_MAX_FINITE = 1e150  # Larger values count as infinite, so that no sum or axis scale overflows.


class Bucket(NamedTuple):
    """Adjacent points. `mean`, `minimum` and `maximum` cover the finite ones, and are undefined if there are none."""

    x: float
    mean: float
    minimum: float
    maximum: float
    finite_count: int
    non_finite_count: int


@dataclass
class Series(JsonModel):
    """Points are aggregated into buckets, whose width doubles whenever there are more than `capacity`."""

    capacity: int = json_field("capacity")
    bucket_width: int = json_field("width", default=1)
    # For each bucket index: [sum of x, sum of y, minimum y, maximum y, finite count, non-finite count].
    totals: dict[int, list[float]] = json_field("buckets", default_factory=dict)
    last_value: float = json_field("last", default=0)

    def add(self, x: float, y: float) -> None:
        self.last_value = y
        self._insert(x, [x, y, y, y, 1, 0] if abs(y) < _MAX_FINITE else [x, 0, _MAX_FINITE, -_MAX_FINITE, 0, 1])

    def merge(self, later: Self, x_offset: float = 0) -> None:
        self.last_value = later.last_value
        while self.bucket_width < later.bucket_width:
            self._double_bucket_width()
        for x_sum, y_sum, minimum, maximum, finite_count, non_finite_count in later.totals.values():
            count = finite_count + non_finite_count
            totals = [x_sum + x_offset * count, y_sum, minimum, maximum, finite_count, non_finite_count]
            self._insert(x_sum / count + x_offset, totals)

    def get_buckets(self) -> list[Bucket]:
        return [
            Bucket(x_sum / (finite + non_finite), y_sum / (finite or 1), minimum, maximum, int(finite), int(non_finite))
            for _, (x_sum, y_sum, minimum, maximum, finite, non_finite) in sorted(self.totals.items())
        ]

    def _insert(self, x: float, totals: list[float]) -> None:
        self._add_to_bucket(int(x // self.bucket_width), totals)
        while len(self.totals) > self.capacity:
            self._double_bucket_width()

    def _add_to_bucket(self, index: int, new: list[float]) -> None:
        if (old := self.totals.setdefault(index, new)) is not new:
            minimum, maximum = min(old[2], new[2]), max(old[3], new[3])
            old[:] = old[0] + new[0], old[1] + new[1], minimum, maximum, old[4] + new[4], old[5] + new[5]

    def _double_bucket_width(self) -> None:
        previous_totals, self.totals = self.totals, {}
        self.bucket_width *= 2
        for index, totals in previous_totals.items():
            self._add_to_bucket(index // 2, totals)
