"""`load_weights`: starts a model from the weights of another training."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..log import log
from ..rank_context import get_job_context, get_rank_context
from ..report.metrics import Phase
from ..report.recorder import get_recorder
from ..repository.discovery import parse_step_selector, select_checkpoint
from ..repository.layout import CheckpointRepository, MismatchError
from ..repository.manifest import CorruptionError
from ..storage import redact_url
from . import locations, tensors
from .group import CheckpointGroup
from .safetensors_format import open_safetensors
from .state_entries import ModelEntry, format_names
from .stored_weights import Weights, open_weights


@dataclass(frozen=True)
class SkippedKeys:
    """The keys that `load_weights` has left out.

    Attributes:
        missing_keys: Those of the model that the checkpoint lacks. They keep their values.
        mismatched_keys: Those whose shapes differ. They keep their values too.
        unexpected_keys: Those of the checkpoint that the model lacks.
    """

    missing_keys: list[str]
    mismatched_keys: list[str]
    unexpected_keys: list[str]


def load_weights(
    model: torch.nn.Module, source: str | os.PathLike[str], *, name: str | None = None, step: int | str | None = None
) -> SkippedKeys:
    """Copy each stored weight whose key and shape fit into `model`, and log and return the keys that do not.

    If a process group is open, every rank calls this. Call it before `Checkpoints` loads or starts its loop.

    Args:
        model: A plain, compiled, DDP or FSDP2 module.
        source: A checkpoint, a directory of checkpoints, or the safetensors file of `export()`.
        name: Which training in `source`, if it has several.
        step: The step of a checkpoint that has been kept, or "best". By default the latest.

    Example:
        skipped = load_weights(model, "s3://bucket/pretraining", step="best")
        assert skipped.mismatched_keys == ["head.bias", "head.weight"]
    """
    name = None if name is None else locations.parse_name(name)
    selector, path = parse_step_selector(step), locations.parse_directory(source, "source", " or FlyteFile")
    filesystem, entry = get_job_context().get_filesystem(path), ModelEntry(model)
    repository, is_file = CheckpointRepository(filesystem, []), path.endswith(".safetensors") or filesystem.isfile(path)

    def find_path() -> str:
        return path if is_file else select_checkpoint(filesystem, path, name, selector)[1]

    # A live training may save another checkpoint between two ranks' look-ups.
    path = CheckpointGroup().run_on_rank_zero(find_path) if dist.is_initialized() else find_path()
    with (
        get_recorder().record_duration(Phase.LOADING),
        get_rank_context().pause_stall_detection(),
        tempfile.TemporaryDirectory(prefix="flyte-weights-") as directory,
    ):
        try:
            if is_file:
                weights = open_safetensors(repository, path)
            else:
                weights = open_weights(repository, path, repository.read_manifest(path), Path(directory))
            skipped = _copy_weights(weights, entry)
        except MismatchError as error:
            raise ValueError(f"The checkpoint {redact_url(path)} {error}") from None
        except CorruptionError as error:
            raise RuntimeError(f"The checkpoint {redact_url(path)} is corrupt: {error}") from None
    if not dist.is_initialized() or dist.get_rank() == 0:
        descriptions = ("Not in the checkpoint", "Of another shape", "Not in the model")
        details = [
            f" {text}: {format_names(keys)}."
            for text, keys in zip(descriptions, vars(skipped).values(), strict=True)
            if keys
        ]
        log.warning("Loaded the weights of %s.%s", redact_url(path), "".join(details))
    return skipped


@torch.no_grad()
def _copy_weights(weights: Weights, entry: ModelEntry) -> SkippedKeys:
    state: dict[str, Any] = {key: value for key, value in entry.get_state().items() if isinstance(value, torch.Tensor)}
    common_keys = state.keys() & weights.keys()
    mismatched_keys = {key for key in common_keys if tuple(state[key].shape) != weights[key].shape}
    if common_keys == mismatched_keys:
        raise MismatchError(
            f"has no weight that fits the model. It has {format_names(weights)}, and the model {format_names(state)}. "
            "Pass the submodule that has the same keys."
        )
    if meta_keys := [key for key in common_keys if state[key].is_meta]:
        raise MismatchError(
            f"cannot be loaded into {format_names(meta_keys)} on the meta device. Call `to_empty` first."
        )
    for key in sorted(common_keys - mismatched_keys):
        stored = weights[key].read()
        for offset, shard in tensors.get_local_shards(state[key]):
            shard.copy_(
                stored[tuple(slice(start, start + size) for start, size in zip(offset, shard.shape, strict=True))]
            )
    entry.restore({})  # A module's state may be a copy of its weights.
    return SkippedKeys(
        sorted(state.keys() - common_keys), sorted(mismatched_keys), sorted(weights.keys() - common_keys)
    )
