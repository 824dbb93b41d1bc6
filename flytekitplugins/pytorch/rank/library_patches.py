"""The patches to other libraries that a rank needs. `tests/unit/test_private_names.py` covers the private API."""

import functools
import os
import sys
import weakref
from typing import Any

from ..env_vars import SHARES_GPU, STORE_PORT
from ..import_hooks import call_after_torch_import
from ..rank_context import get_rank_context
from ..world import World
from . import shared_gpu

# These read the rank on import. `set_imported_rank` corrects the value that they have cached.
PACKAGES_READING_RANK = ("lightning", "lightning_fabric", "pytorch_lightning", "lightning_utilities", "torchmetrics")
_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


def reinitialize_after_fork(world: World) -> None:
    """Give a new rank its own random state, and update the libraries that the fork server has loaded."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    reset_fsspec_thread()
    set_imported_rank(world)
    patch_rendezvous()
    if SHARES_GPU in os.environ and world.nproc_per_node > 1:
        call_after_torch_import(shared_gpu.remap_cuda_indices)


def reset_fsspec_thread() -> None:
    """Call this in a fork, which would otherwise wait forever for the parent's event loop thread."""
    if module := sys.modules.get("fsspec.asyn"):
        module.reset_lock()
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            if (info := finalizer.peek()) and info[1] is module.sync:  # adlfs closes its clients in that loop at exit.
                finalizer.detach()


def set_imported_rank(world: World) -> None:
    for name, rank in (
        ("lightning_utilities.core.rank_zero", world.rank),
        ("torchmetrics.utilities.prints", world.local_rank),
    ):
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = rank


def reset_accelerate_state() -> None:
    """accelerate caches its state for the life of the process, and would keep using a destroyed group."""
    if module := sys.modules.get("accelerate.state"):
        module.AcceleratorState._reset_state(reset_partial_state=True)


def has_ever_initialized_group() -> bool:
    """Return whether this process has ever initialized a default group, with any `init_method` or store."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module is not None and module._backend not in (None, "undefined")


@functools.cache
def patch_rendezvous() -> None:
    """Fix two problems with a store that is hosted outside the ranks. torch has no extension point for either."""

    def patch() -> None:
        module: Any = sys.modules["torch.distributed.rendezvous"]
        module._create_c10d_store = functools.partial(_create_store, module._create_c10d_store)

    call_after_torch_import(patch)


def _create_store(
    original_function: Any, host: str, port: int, rank: int, world_size: int, *args: Any, **kwargs: Any
) -> Any:
    from torch.distributed import PrefixStore

    connect = functools.partial(original_function, host, port, rank, world_size, *args, **kwargs)
    if STORE_PORT not in os.environ:
        return connect()
    get_rank_context().has_rendezvoused = True
    if str(port) == os.environ[STORE_PORT]:
        # Without a prefix, a second group would find the first group's addresses in the store, and fail to connect.
        counts = get_rank_context().rendezvous_counts
        earlier_count, counts[world_size] = counts[world_size], counts[world_size] + 1
        return PrefixStore(f"flyte/again/{earlier_count}", connect()) if earlier_count else connect()
    # At a port of the user's own, torch would also make every rank a client, and no rank would start the server.
    use_agent_store = os.environ.pop(_USE_AGENT_STORE, "False")
    try:
        return connect()
    finally:
        os.environ[_USE_AGENT_STORE] = use_agent_store
