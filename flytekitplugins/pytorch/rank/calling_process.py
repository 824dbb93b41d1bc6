"""Runs a rank in the calling process: a world of size 1, or one rank that torchrun or SLURM started."""

import os
import resource
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ..api.process_group import close_default_group, is_group_open
from ..api.world import get_world
from ..diagnostics.process_result import RUSAGE_UNIT_BYTES, ProcessResult, ResultKind
from ..rank_context import RankContext, use_rank_context
from ..world import World
from . import library_patches
from .main import run_and_capture_result


class _ProcessGuard:
    """Lets one thread at a time run a rank, because the environment and the default process group are global."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # The thread's ID, and the environment before its call.
        self._owner: tuple[int, dict[str, str]] | None = None

    @contextmanager
    def try_acquire(self) -> Iterator[bool]:
        """Acquire the guard for the block without blocking, and yield whether that succeeded."""
        is_acquired = self._lock.acquire(blocking=False)
        try:
            yield is_acquired
        finally:
            if is_acquired:
                self._lock.release()

    def get_env(self) -> dict[str, str]:
        """Return the environment without the variables of a rank that another thread is running."""
        owner = self._owner
        return dict(owner[1] if owner and owner[0] != threading.get_ident() else os.environ)

    @contextmanager
    def override_env(self, env: Mapping[str, str]) -> Iterator[None]:
        original_env, outer_owner = dict(os.environ), self._owner
        self._owner = outer_owner or (threading.get_ident(), original_env)
        os.environ.update({name: value for name, value in env.items() if original_env.get(name) != value})
        try:
            yield
        finally:
            for name in set(os.environ) - set(original_env):
                del os.environ[name]
            os.environ.update({name: value for name, value in original_env.items() if os.environ.get(name) != value})
            self._owner = outer_owner


guard = _ProcessGuard()


def run_in_calling_process(
    world: World, env: Mapping[str, str], call: Callable[[], object], pod: str, context: RankContext
) -> tuple[ProcessResult, BaseException | None]:
    start_time, had_group = time.monotonic(), is_group_open()
    library_patches.patch_rendezvous()
    with guard.override_env(env), use_rank_context(context):
        library_patches.set_imported_rank(world)
        result, error = run_and_capture_result(call, unwind_on_sigterm=bool(pod))
    library_patches.set_imported_rank(get_world())
    if not had_group:
        close_default_group(after_error=result.kind is not ResultKind.RETURNED)
        library_patches.reset_accelerate_state()
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RUSAGE_UNIT_BYTES
    result_with_rank = replace(result, rank=world.rank, node=world.node_rank, pod=pod)
    return replace(
        result_with_rank, start_time=0, end_time=time.monotonic() - start_time, peak_memory=peak_memory
    ), error
