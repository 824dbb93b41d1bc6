"""Opens the model weights in a checkpoint of any kind, without the model's class."""

import re
from pathlib import Path
from typing import Any

import fsspec
import torch

from ..repository.file_index import OnProgress
from ..repository.files import download_folder, has_folder, list_folder_sizes
from ..repository.layout import CheckpointRepository, MismatchError
from ..repository.manifest import Manifest
from .format_1 import Format1Reader
from .reader import CheckpointReader
from .safetensors_format import open_safetensors
from .state_entries import ModelEntry, ValueEntry
from .tensors import StoredTensor, get_leaves

type Weights = dict[str, StoredTensor]

_LIGHTNING_PATH = "lightning.ckpt"  # A file, or a directory in the format of `torch.distributed.checkpoint`.
_WEIGHT_FILE = re.compile(
    rf"{_LIGHTNING_PATH}(/.*)?|(checkpoint-\d+/)?(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)"
)


def open_weights(
    repository: CheckpointRepository,
    path: str,
    manifest: Manifest,
    scratch_directory: Path,
    rank: int | None = None,
    on_download: OnProgress = lambda _: None,
) -> Weights:
    """Without `rank`, return what all ranks have in common. A framework's files are put in `scratch_directory`."""
    has_entries = "entries" in manifest
    if (
        not has_entries
        and has_folder(manifest)
        and any(map(_WEIGHT_FILE.fullmatch, list_folder_sizes(repository, path, manifest)))
    ):
        directory = scratch_directory / "files"
        download_folder(
            repository, path, manifest, directory, lambda name: bool(_WEIGHT_FILE.fullmatch(name)), on_download
        )
        return _open_framework_files(directory)
    if not has_entries and (has_folder(manifest) or "mirror" in manifest):
        raise MismatchError("has files, but no weights in a known format. Export the files instead.")
    entry = ValueEntry(ModelEntry.key, None)
    if manifest["format"] == 1:
        return Format1Reader(path, manifest, repository).read_lazily(entry)
    reader = CheckpointReader(path, manifest, repository, rank or 0, 0 if rank is None else None)
    return _collect_tensors(reader.read_lazily(entry))


def _collect_tensors(state: Any) -> Weights:
    weights = {}
    for path, leaf in get_leaves(state).items():
        if isinstance(leaf, torch.Tensor):
            leaf = StoredTensor(tuple(leaf.shape), leaf.dtype, leaf.detach)
        if isinstance(leaf, StoredTensor):
            weights[".".join(map(str, path))] = leaf
    return weights


def _open_framework_files(directory: Path) -> Weights:
    repository, lightning_path = CheckpointRepository(fsspec.filesystem("file"), []), directory / _LIGHTNING_PATH
    if lightning_path.is_dir():
        reader = Format1Reader(str(lightning_path), {"extras": [], "optimizers": 0}, repository)
        return reader.read_lazily(ValueEntry("state_dict", None)) or reader.read_lazily(ValueEntry("model", None))
    if lightning_path.exists():
        return _collect_tensors(_map_torch_file(lightning_path)["state_dict"])
    weights: Weights = {}
    for file in sorted(directory.rglob("*.safetensors")) or sorted(directory.rglob("*.bin")):
        is_torch_file = file.suffix == ".bin"
        weights |= _collect_tensors(_map_torch_file(file)) if is_torch_file else open_safetensors(repository, str(file))
    return weights


class _IgnoredObject:
    """Stands in for an object beside the weights, such as a hyperparameter, so that no stored code runs."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _map_torch_file(path: Path) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_IgnoredObject, name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
