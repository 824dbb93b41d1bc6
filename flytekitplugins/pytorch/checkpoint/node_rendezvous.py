"""Lets the ranks of one node meet without a collective, for a rank that cannot know whether the others will come."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..node_paths import replace_text

_POLL_SECONDS = 0.002


def run_if_all_arrive(
    directory: Path, rank: int, ranks: Sequence[int], report: Any, timeout: float, function: Callable[[list[Any]], None]
) -> bool:
    """If all `ranks` arrive within `timeout`, the first calls `function` with their reports while the others wait.

    Return whether it has. All ranks get the same result. `directory` is unique to this rendezvous.
    """
    decision, completion = directory / "decision", directory / "completion"
    replace_text(directory / str(rank), json.dumps(report))
    deadline = time.monotonic() + timeout
    while not decision.is_symlink():
        is_complete = all((directory / str(other_rank)).exists() for other_rank in ranks)
        if is_complete or time.monotonic() >= deadline:
            with suppress(FileExistsError):  # The first decision counts.
                decision.symlink_to(str(is_complete))
        else:
            time.sleep(_POLL_SECONDS)
    if decision.readlink().name != str(True):
        return False
    if rank == ranks[0]:
        has_succeeded = False
        with suppress(Exception):  # The caller repeats the work in a collective, where all ranks get the error.
            function([json.loads((directory / str(other_rank)).read_text()) for other_rank in ranks])
            has_succeeded = True
        replace_text(completion, str(has_succeeded))
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    while not completion.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {ranks[0]} did not copy the output files within {dist.default_pg_timeout}.")
        time.sleep(_POLL_SECONDS)
    return completion.read_text() == str(True)
