"""Measures how much memory this process's cgroup and machine have left."""

import math
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_ROOT, CGROUP_MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_RESERVED_FRACTION = 0.1  # Of each limit, for a peak that has not occurred yet.
_UNLIMITED_BYTES = 1 << 60


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    events: str
    statistic_prefix: str


_VERSION_1 = _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_")
_VERSION_2 = _CgroupFiles("memory.max", "memory.current", "memory.events", "")


def measure_free_bytes() -> float:
    """The page cache counts as free. Nothing does under a limit at which the kernel has killed a process."""
    machine = psutil.virtual_memory()
    amounts = [machine.available - _RESERVED_FRACTION * machine.total]
    for directory, files in _iterate_cgroups():
        with suppress(OSError, ValueError):  # It is not visible in this container, or its limit is "max".
            if (limit := int((directory / files.limit).read_text())) < _UNLIMITED_BYTES:
                counts = _read_counts(directory / "memory.stat") | _read_counts(directory / files.events)
                cached = sum(counts.get(f"{files.statistic_prefix}{state}_file", 0) for state in ("active", "inactive"))
                used = int((directory / files.usage).read_text()) - cached
                amounts.append(-math.inf if counts.get("oom_kill") else (1 - _RESERVED_FRACTION) * limit - used)
    return min(amounts)


def measure_peak_excess() -> int:
    """Return by how many bytes this process's peak exceeds what it uses now."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(0, peak - psutil.Process().memory_info().rss)


def _iterate_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yield this process's cgroups and their ancestors."""
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in CGROUP_MEMBERSHIPS.read_text().splitlines()):
            if not controllers or "memory" in controllers.split(","):
                root, files = (CGROUP_ROOT / "memory", _VERSION_1) if controllers else (CGROUP_ROOT, _VERSION_2)
                relative_path = Path(path.lstrip("/"))
                yield from ((root / ancestor, files) for ancestor in (relative_path, *relative_path.parents))


def _read_counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, path.read_text().splitlines())}
