"""Writes stored weights in a standard format, with one tensor in memory at a time."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ..digests import to_bytes_array
from ..repository.file_index import OnProgress
from . import safetensors_format, tensors
from .stored_weights import Weights


def write_safetensors(weights: Weights, path: Path, on_progress: OnProgress) -> None:
    weights = safetensors_format.sort_for_alignment(weights)
    with path.open("wb") as file:
        file.write(safetensors_format.build_header(weights))
        for name in weights:
            on_progress(file.write(to_bytes_array(_read_dense(weights, name)).data))


def write_distributed_checkpoint(weights: Weights, path: Path, on_progress: OnProgress) -> None:
    class Planner(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item: Any) -> torch.Tensor:
            on_progress(weights[write_item.index.fqn].nbytes)
            return _read_dense(weights, write_item.index.fqn)

    placeholders = {
        name: torch.empty((), dtype=stored.dtype, device="cpu").expand(stored.shape) for name, stored in weights.items()
    }
    # torch keeps each tensor until it has written the whole file, and would prefetch others.
    writer = dcp.FileSystemWriter(path, single_file_per_rank=False, per_thread_copy_ahead=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            dcp.save(placeholders, storage_writer=writer, planner=Planner(), no_dist=True)
        except dcp.CheckpointException as failed:
            [(error, _)] = failed.failures.values()
            raise error from None


def _read_dense(weights: Weights, name: str) -> torch.Tensor:
    if not tensors.is_dense(tensor := weights[name].read()):
        raise ValueError(f"{name} is sparse or quantized, so only the model's own class can load it.")
    return tensor
