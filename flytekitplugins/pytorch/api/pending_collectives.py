"""Counts a rank's collectives and waits for pending ones. `tests/unit/test_private_names.py` covers the private API."""

import json
import sys
import time
from contextlib import suppress
from typing import Any

from ..diagnostics.classification import PeerError


def count_collectives() -> dict[tuple[str, int], int]:
    """Return the number of collectives that this rank has started in each group, by group name and lowest rank."""
    counts = {}
    # This runs in another thread, so a group may be half created or destroyed, and torch may be half imported.
    with suppress(AttributeError, KeyError, RuntimeError):
        for group, ranks in list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_group_ranks.items()):
            with suppress(AttributeError, RuntimeError, ValueError):  # The backend keeps no sequence number.
                counts[group.group_name, min(ranks)] = group._get_sequence_number_for_group()
    return counts


def wait_for_pending_collectives() -> None:
    """Wait for collectives that were only enqueued, by NCCL or with `async_op`. A peer may join them much later."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            # Synchronizing an unused device would create a CUDA context on it.
            if torch.cuda.memory_reserved(device):
                torch.cuda.synchronize(device)
    raise_if_collective_failed()
    delay, used_groups = 0.005, {name for (name, _), count in count_collectives().items() if count}
    while used_groups and _has_pending_gloo_collectives(torch, used_groups):
        time.sleep(delay := min(2 * delay, 1))


def raise_if_collective_failed() -> None:
    """Call this after a synchronization. An aborted NCCL collective ends without an exception, and without a result."""
    dist = sys.modules.get("torch.distributed.distributed_c10d")
    for group in list(dist._world.pg_map) if dist else ():
        if (error := _get_gpu_error(group)) != "SUCCESS":
            raise PeerError(
                f"A collective of the group {group.group_name} has failed with {error}, so the state is invalid."
            )


def _get_gpu_error(group: Any) -> str:
    with suppress(AttributeError, RuntimeError):  # The group has no backend for GPUs, or one that keeps no error.
        return group._get_backend(sys.modules["torch"].device("cuda")).get_error().name
    return "SUCCESS"


def _has_pending_gloo_collectives(torch: Any, group_names: set[str]) -> bool:
    """Read torch's flight recorder, which retires a collective when it completes, fails or times out.

    It may never retire the collectives of a destroyed group, whose name a later group can reuse, so only the latest
    group of each name counts.
    """
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries", [])
    latest_group_ids = {
        entry["process_group"][0]: entry["pg_id"] for entry in entries if entry["process_group"][0] in group_names
    }
    return any(
        entry["profiling_name"].startswith("gloo:")
        and not (entry["retired"] or entry["is_p2p"])
        and entry["pg_id"] == latest_group_ids.get(entry["process_group"][0])
        and time.time_ns() < entry["time_created_ns"] + entry["timeout_ms"] * 10**6
        for entry in entries
    )
