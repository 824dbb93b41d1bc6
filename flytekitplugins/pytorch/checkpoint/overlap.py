"""Lets the next forward and backward pass run while the optimizers' state is copied.

A snapshot holds copy-on-write clones of that state, so no change can reach it. `optimizer.step()` waits until they are
copied and released, because otherwise its writes would allocate a second state.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..report.metrics import Phase
from ..report.recorder import get_recorder
from ..repository.blocks import SMALL_BLOCK_BYTES

_WAIT_TIMEOUT_SECONDS = 60.0  # A step that starts earlier only takes more memory.
_active_clones: list["LazyClones"] = []
_cloned_storages = weakref.WeakSet[torch.UntypedStorage]()


def clone_lazily(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return None for a small tensor, and for one that something could change without torch's knowledge."""
    # A CUDA graph writes to fixed addresses. A storage that NumPy may refer to is not resizable.
    if tensor.is_cpu and tensor.nbytes >= SMALL_BLOCK_BYTES and (storage := tensor.untyped_storage()).resizable():
        _install_step_hook()
        with suppress(RuntimeError):  # The memory is shared, pinned or another library's.
            clone = torch._lazy_clone(tensor)
            _cloned_storages.add(storage)
            return clone
    return None


class LazyClones:
    """Until `release`, `optimizer.step()` waits."""

    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        clones = {position: clone_lazily(tensor) for position, tensor in tensors.items()}
        self.clones = {position: clone for position, clone in clones.items() if clone is not None}
        self.wait_seconds, self._is_released = 0.0, threading.Event()
        if self.clones:
            _active_clones.append(self)

    def release(self) -> None:
        self.clones.clear()
        self._is_released.set()
        if self in _active_clones:
            _active_clones.remove(self)

    def wait(self) -> None:
        start_time = time.monotonic()
        with get_recorder().record_duration(Phase.SAVING):
            self._is_released.wait(_WAIT_TIMEOUT_SECONDS)
        self.wait_seconds += time.monotonic() - start_time


@functools.cache
def _install_step_hook() -> None:
    def wait_for_copies(*_: object) -> None:
        for clones in list(_active_clones):
            clones.wait()
        # The first request for the address ends copy-on-write. An extension might make it in several threads at once.
        with suppress(KeyError):
            while _cloned_storages:
                _cloned_storages.pop().data_ptr()

    os.register_at_fork(after_in_child=_active_clones.clear)
    register_optimizer_step_pre_hook(torch.compiler.disable(wait_for_copies))
