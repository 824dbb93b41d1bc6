"""A child rank's inputs. Each is downloaded once per node, and tensors are memory-mapped."""

import copy
import mmap
import os
import shutil
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flytekit import FlyteContext
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import Literal

from ..api.world import get_world
from ..launcher.shared_downloads import download_once


class SharedDownloads(FileAccessProvider):
    """Downloads each input once for each node.

    flytekit chooses an input's local path before it names the source. So the path's directory is a placeholder, which
    is replaced by a symlink to the node's copy when the download is requested.
    """

    def __init__(self, *args: Any, node_directory: str) -> None:
        super().__init__(*args)
        self._node_directory = Path(node_directory)
        self._placeholder_directories: set[Path] = set()
        self._is_converting_inputs = False

    @contextmanager
    def convert_inputs(self) -> Iterator[None]:
        """Only inputs are shared. Other remote files, such as a checkpoint, may change."""
        self._is_converting_inputs = True
        try:
            yield
        finally:
            self._is_converting_inputs = False

    def get_random_local_path(self, file_path_or_file_name: str | None = None) -> str:
        if not self._is_converting_inputs:
            return super().get_random_local_path(file_path_or_file_name)
        path = super().get_random_local_path(os.path.basename(file_path_or_file_name or "") or "input")
        self._placeholder_directories.add(Path(path).parent)
        return path

    async def get(self, from_path: str, to_path: str, recursive: bool = False, **kwargs: Any) -> Any:
        placeholder, name = Path(to_path).parent, Path(to_path).name
        if placeholder not in self._placeholder_directories:
            return await super().get(from_path, to_path, recursive, **kwargs)

        async def download(directory: Path) -> str:
            (directory / name if recursive else directory).mkdir(exist_ok=True)
            await FileAccessProvider.get(self, from_path, str(directory / name), recursive, **kwargs)
            return str(directory / name)

        shared_directory = Path(await download_once(self._node_directory, f"{from_path}/{name}", download)).parent
        if not placeholder.is_symlink():
            shutil.rmtree(placeholder, ignore_errors=True)
            placeholder.symlink_to(shared_directory)
        return to_path


def install_tensor_loaders() -> None:
    """Replace flytekit's loaders, which copy the file in every rank and put all tensors on the first GPU."""
    if (torch := sys.modules.get("torch")) is None:  # No input can have a torch type.
        return
    from flytekit.extras.pytorch import PyTorchCheckpoint

    for python_type in (torch.Tensor, torch.nn.Module, PyTorchCheckpoint):
        transformer = copy.copy(TypeEngine.get_transformer(python_type))
        # A user's own transformer is kept.
        if type(transformer).__module__.startswith("flytekit.extras.pytorch"):
            transformer.to_python_value = _load_tensors
            TypeEngine.register_additional_type(transformer, python_type, override=True)


def _load_tensors(context: FlyteContext, literal: Literal, _: type) -> Any:
    """Map the file copy-on-write, so the tensors are private to this process but copied only when written."""
    import torch

    file_access, path = context.file_access, context.file_access.strip_file_header(literal.scalar.blob.uri)
    if file_access.is_remote(path):
        file_access.get_data(path, path := file_access.get_random_local_path())
    with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
        return torch.load(path, map_location=get_world().device, mmap=zipfile.is_zipfile(path))
