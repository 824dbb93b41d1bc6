"""Host memory for a copy of the state, which a background save writes while training continues."""

import mmap
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..repository.node_memory import BUFFER_BYTES, NodeMemory
from .snapshot import StagedBlock

_ALIGNMENT = 64
_MADV_WIPEONFORK = 18  # Otherwise a fork, such as a DataLoader worker, would keep a second copy alive.
_CUDA_HOST_REGISTER_PORTABLE = 1  # The memory is pinned for every device.


class StagingBuffer:
    """The buffer is reused between saves, because page faults on new memory take longer than the copy."""

    def __init__(self, node_memory: NodeMemory | None = None, offset: int = 0) -> None:
        """Without `node_memory`, the buffer is private to this process."""
        self._node_memory, self._offset = node_memory, offset
        self._memory: _HostMemory | None = None
        self._layout: list[tuple[torch.Size, torch.dtype]] = []
        self._destinations: list[torch.Tensor] = []
        self._extents: list[tuple[np.ndarray, int | None]] = []

    def copy(self, tensors: list[torch.Tensor]) -> list[StagedBlock]:
        if not tensors:
            self.free()
            return []
        gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._allocate(tensors, next(iter(gpus), None))
        for tensor, destination in zip(tensors, self._destinations, strict=True):
            destination.copy_(tensor, non_blocking=tensor.is_cuda)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return [StagedBlock(len(data), data, offset, is_copy=True) for data, offset in self._extents]

    def free(self) -> None:
        if self._memory:
            self._memory.unpin()  # A GPU would go on writing to the pages that were pinned.
        self._memory, self._layout, self._destinations, self._extents = None, [], [], []
        if self._node_memory:
            self._node_memory.free(self._offset, BUFFER_BYTES)

    @torch.inference_mode(False)  # The destinations are also used outside that mode.
    def _allocate(self, tensors: list[torch.Tensor], gpu: torch.device | None) -> None:
        if (layout := [(tensor.shape, tensor.dtype) for tensor in tensors]) == self._layout:
            return
        offsets = np.cumsum([0, *(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)]).tolist()
        if offsets[-1] > BUFFER_BYTES:
            raise ValueError(f"A rank's state exceeds {BUFFER_BYTES >> 30} GiB. Shard it over more ranks.")
        if self._memory is None or len(self._memory.bytes) < offsets[-1]:
            if self._memory:
                self.free()  # First, so that two buffers never exist at once.
            self._memory = _HostMemory(self._map_pages(offsets[-1]), gpu)
        memory, array = self._memory.bytes, self._memory.bytes.numpy()
        ranges = [slice(offset, offset + tensor.nbytes) for offset, tensor in zip(offsets, tensors, strict=False)]
        self._destinations = [
            memory[span].view(dtype).view(shape) for span, (shape, dtype) in zip(ranges, layout, strict=True)
        ]
        self._extents = [(array[span], self._offset + span.start if self._node_memory else None) for span in ranges]
        self._layout = layout

    def _map_pages(self, size: int) -> Any:
        if self._node_memory:
            return self._node_memory.map(self._offset, size, is_writable=True)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            with suppress(OSError):
                pages.madvise(_MADV_WIPEONFORK)
        return pages


class _HostMemory:
    def __init__(self, pages: Any, gpu: torch.device | None) -> None:
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
        self.unpin: Any = lambda: None
        if gpu is None:
            return
        # If pinning fails, the copy is only slower. It runs in another thread, because CUDA would report the failure
        # again at this thread's next kernel launch.
        with ThreadPoolExecutor(1) as executor:
            if executor.submit(_pin, self.bytes, gpu).result():
                self.unpin = weakref.finalize(self, _unpin, self.bytes)
                self.unpin.atexit = False


def _pin(memory: torch.Tensor, gpu: torch.device) -> bool:
    """`pin_memory=True` would round the size up to a power of two, and never release the memory."""
    torch.cuda.set_device(gpu)
    return (
        int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _CUDA_HOST_REGISTER_PORTABLE)) == 0
    )


def _unpin(memory: torch.Tensor) -> None:
    with suppress(RuntimeError):  # A fork cannot use CUDA.
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
