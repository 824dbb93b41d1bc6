"""Runs transfers concurrently, because one connection to an object store gets only a fraction of its bandwidth."""

import contextvars
import math
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial

from ..storage import start_in_daemon_thread

MAX_CONCURRENT_TRANSFERS = 10  # The size of botocore's connection pool.
MIN_PART_BYTES, MAX_PART_BYTES = 1 << 20, 16 << 20


def map_concurrently[Item, Result](transfer: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """After an error, no further transfer starts. Unlike a thread pool, this does not delay a failed rank's exit."""
    queue, results = deque(enumerate(items)), {}

    def run_transfers() -> None:
        while True:
            try:
                index, item = queue.popleft()
            except IndexError:
                return
            try:
                results[index] = transfer(item)
            except BaseException:
                queue.clear()
                raise

    workers = [
        start_in_daemon_thread(partial(contextvars.copy_context().run, run_transfers), "flyte-pytorch-transfer")
        for _ in range(min(len(queue), MAX_CONCURRENT_TRANSFERS))
    ]
    try:
        wait(workers)
    finally:
        queue.clear()
    for worker in workers:
        worker.result()
    return [results[index] for index in range(len(results))]


def choose_part_size(file_size: int) -> int:
    """Return a size at which each connection uploads equally many parts."""
    parts_per_connection = math.ceil(file_size / (MAX_CONCURRENT_TRANSFERS * MAX_PART_BYTES)) or 1
    return max(MIN_PART_BYTES, math.ceil(file_size / (MAX_CONCURRENT_TRANSFERS * parts_per_connection)))
