"""`should_stop`: all ranks agree on the step at which they stop."""

from typing import Any

from ..rank_context import get_rank_context
from .process_group import create_cpu_group
from .world import get_world


class FlagReducer:
    """All-reduces bit flags on a gloo group.

    Each call of `reduce_flags` starts a reduction and reads the previous one, so no step waits for the network.
    """

    def __init__(self, group: Any) -> None:
        """`group` is None for a single rank."""
        import torch

        self.group, self.is_released = group, False
        self._flag_tensor = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._pending_reduce: Any = None

    def reduce_flags(self, flags: int) -> int:
        """Return the bitwise OR of the `flags` that all ranks passed to the previous call. One rank gets its own."""
        if self.group is None:
            self._flag_tensor.fill_(flags)
            return flags
        reduced_flags = self.wait_for_flags()
        self._pending_reduce = self._start_reduce(self._flag_tensor.fill_(flags), "BOR")
        return reduced_flags

    def wait_for_flags(self) -> int:
        """Return the bitwise OR of the `flags` that all ranks passed to the latest call."""
        if self._pending_reduce is not None:
            self._pending_reduce.wait()
        return int(self._flag_tensor)

    def reduce_now(self, value: int, operation: str = "BOR") -> int:
        """Return the reduction of all ranks' `value`. Unlike `reduce_flags`, this blocks."""
        if self.group is None:
            return value
        self._start_reduce(value_tensor := self._flag_tensor.new_full([1], value), operation).wait()
        return int(value_tensor)

    def _start_reduce(self, tensor: Any, operation: str) -> Any:
        import torch.distributed as dist

        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, operation)
        return self.group.allreduce([tensor], options)


def should_stop() -> bool:
    """Return whether the job is being stopped, as on a preemption. All ranks get True at the same call.

    All ranks must call it equally often, with the process group open. From the first call on, SIGTERM no longer
    terminates this rank, which has `shutdown_grace` to save and return.

    Example:
        for step, batch in enumerate(loader, 1):
            ...
            if should_stop():
                checkpoints.save(step)
                break
    """
    context = get_rank_context()
    received_sigterm = context.sigterm.defer()
    if get_world().world_size == 1:
        context.is_stop_agreed = received_sigterm
        return received_sigterm
    import torch.distributed as dist

    if dist.group.WORLD not in context.stop_flag_reducers:  # The user may have replaced the default group.
        context.stop_flag_reducers = {dist.group.WORLD: FlagReducer(create_cpu_group("`should_stop()`"))}
    reducer = context.stop_flag_reducers[dist.group.WORLD]
    context.is_stop_agreed = context.is_stop_agreed or bool(reducer.reduce_flags(received_sigterm))
    return context.is_stop_agreed
