"""Writes a model's weights as one safetensors file. The safetensors library would need them all in memory at once."""

import os
from typing import Any

import torch
import xxhash
from torch.distributed.tensor import DTensor

from ..digests import to_bytes_array
from ..rank_context import get_job_context
from . import safetensors_format, tensors
from .group import CheckpointGroup
from .state_entries import get_buffer_paths, get_model_state


def export_safetensors(model: torch.nn.Module, group: CheckpointGroup) -> str:
    """All ranks call this. Return the path of the file on rank 0's node."""
    state: dict[str, Any] = get_model_state(model)
    if len(set(group.run_on_all_ranks(lambda: _hash_model(model, state)))) > 1:
        raise ValueError(
            "`export()` writes one model, but the ranks hold different ones. Save each rank's to `output_folder()`."
        )
    state = safetensors_format.sort_for_alignment(state)
    path = group.run_on_rank_zero(
        lambda: os.path.join(get_job_context().make_temporary_directory(), "model.safetensors")
    )
    with open(path if group.rank == 0 else os.devnull, "wb") as file:
        file.write(safetensors_format.build_header(state))
        for value in state.values():
            full_tensor = value.full_tensor() if isinstance(value, DTensor) else value
            if group.rank == 0:
                file.write(to_bytes_array(full_tensor.detach()).data)
    group.barrier()  # Other ranks on rank 0's node may open the file next.
    return path


def _hash_model(model: torch.nn.Module, state: dict[str, Any]) -> str:
    """Return a digest that is equal in all ranks if they hold the same model. Its buffers may differ, as under DDP."""
    digest, buffer_paths = (
        xxhash.xxh3_128(),
        get_buffer_paths(model, state) if any(True for _ in model.parameters()) else (),
    )
    for name, value in state.items():
        is_replicated = tensors.is_dense(value) and not tensors.is_sharded(value)
        if not (is_replicated or isinstance(value, DTensor)) or not safetensors_format.is_supported(value.dtype):
            raise TypeError(f"`export()` cannot write {name}: safetensors holds only dense tensors of standard dtypes.")
        digest.update(f"{name}{value.shape}".encode())
        if is_replicated and (name,) not in buffer_paths:
            digest.update(to_bytes_array(value.detach()).data)
    return digest.hexdigest()
