"""Tasks with the inputs and outputs that users commonly write."""

import atexit
import gc
import gzip
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pydantic
import torch
import torch.distributed as dist
from flytekit import FlyteDirectory, FlyteFile, StructuredDataset, current_context, task
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.pytorch import PyTorch, get_world, output_folder

from .common import all_gather_json

LIVE_OBJECTS = {}


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return str(path)


@task(task_config=PyTorch(num_workers=1))
def return_relative_paths(root: str) -> tuple[FlyteFile, FlyteFile, FlyteDirectory]:
    os.chdir(Path(write_file(f"{root}/run{get_world().rank}/model.txt", "trained")).parent)
    return FlyteFile("model.txt"), "model.txt", FlyteDirectory(".")


@task(task_config=PyTorch(num_workers=1))
def return_temporary_files(root: str) -> list[FlyteFile]:
    LIVE_OBJECTS.update(directory=tempfile.TemporaryDirectory(), elsewhere=tempfile.TemporaryDirectory(dir=root))
    LIVE_OBJECTS.update(file=tempfile.NamedTemporaryFile())  # noqa: SIM115
    atexit.register(shutil.rmtree, removed_at_exit := tempfile.mkdtemp())
    paths = [
        f"{LIVE_OBJECTS['directory'].name}/a",
        f"{LIVE_OBJECTS['elsewhere'].name}/b",
        LIVE_OBJECTS["file"].name,
        f"{removed_at_exit}/c",
    ]
    return [FlyteFile(write_file(path, "kept")) for path in paths]


@task(task_config=PyTorch(nproc_per_node=2))
def finish_files_after_return() -> FlyteDirectory:
    """Rank 0 leaves its writer open, and rank 1 is still writing when rank 0 returns."""
    directory = Path(current_context().working_directory, "parts")
    directory.mkdir(exist_ok=True)
    time.sleep(get_world().rank / 2)
    LIVE_OBJECTS["writer"] = gzip.open(directory / f"{get_world().rank}.gz", "wt")  # noqa: SIM115
    LIVE_OBJECTS["writer"].write("rows")
    return FlyteDirectory(directory)


class Model(pydantic.BaseModel):
    directory: FlyteDirectory


@dataclass
class Data:
    directory: FlyteDirectory


class OutputPaths(NamedTuple):
    plain: FlyteDirectory
    data: Data
    model: Model
    listed: list[FlyteDirectory]
    keyed: dict[str, FlyteDirectory]
    table: StructuredDataset
    named: FlyteDirectory
    worker_file: FlyteFile
    worker_directory: FlyteDirectory
    file_count_in_rank_zero: int


@task(task_config=PyTorch(num_workers=1))
def return_output_directory_as_each_type(remote_directory: str) -> OutputPaths:
    import pandas

    dist.init_process_group()
    rank, directory = dist.get_rank(), output_folder()
    for name in "abcdefg":
        (directory / name).mkdir()
        pandas.DataFrame({"rank": [rank]}).to_parquet(directory / name / f"part-{rank}")
    if rank == 1:
        write_file(directory / "only" / "file", "from the worker")
    dist.barrier()
    return OutputPaths(
        FlyteDirectory(directory / "a"),
        Data(FlyteDirectory(str(directory / "b"))),
        Model(directory=FlyteDirectory(str(directory / "c"))),
        [str(directory / "d")],
        {"key": directory / "e"},
        StructuredDataset(uri=str(directory / "f"), file_format="parquet"),
        FlyteDirectory(directory / "g", remote_directory=remote_directory),
        FlyteFile(str(directory / "only" / "file")),
        FlyteDirectory(directory / "only"),
        len(os.listdir(directory / "a")),
    )


@task(task_config=PyTorch(num_workers=1, max_restarts=2))
def return_missing_file(marker_directory: str) -> FlyteFile:
    write_file(f"{marker_directory}/round-{get_world().restart_count}", "")
    return FlyteFile(str(output_folder() / "never-written"))


@task(task_config=PyTorch(num_workers=1, max_restarts=2))
def return_wrong_type(marker_directory: str) -> int:
    write_file(f"{marker_directory}/round-{get_world().restart_count}", "")
    return "seven"


@task(task_config=PyTorch(num_workers=1))
def sum_over_ranks(numbers: Iterator[int]) -> Iterator[int]:
    dist.init_process_group()
    for number in numbers:
        if number < 0:
            raise FlyteRecoverableException("a negative number")
        dist.all_reduce(total := torch.tensor(number))
        yield int(total)


@task(task_config=PyTorch(num_workers=1))
def yield_and_delete_files() -> Iterator[FlyteFile]:
    for text in ("first", "second"):
        yield FlyteFile(path := write_file(f"{current_context().working_directory}/{text}", text))
        os.remove(path)


@task
def accept_tensor(values: torch.Tensor) -> None: ...


@task(task_config=PyTorch(nproc_per_node=2))
def return_given_path(path: str, text: str, as_path: bool) -> FlyteFile:
    if get_world().rank == 0:
        write_file(path, text)
    return Path(path) if as_path else FlyteFile(path)


@task(task_config=PyTorch(nproc_per_node=3))
def write_into_input_directory(directory: FlyteDirectory, weights: torch.Tensor) -> str:
    dist.init_process_group()
    path = Path(directory.download())
    if dist.get_rank() == 0:
        write_file(path / "unpacked", "")
    dist.barrier()
    return all_gather_json([sorted(os.listdir(path)), path.is_symlink(), weights.tolist()])


class WriteOnDelete:
    def __init__(self, path):
        self.file = open(path, "w")  # noqa: SIM115

    def __del__(self):
        self.file.write("closed once")


@task(task_config=PyTorch(nproc_per_node=2))
def leave_writers_open(directory: str) -> None:
    import pyarrow
    import pyarrow.parquet

    stem, table = f"{directory}/{get_world().rank}", pyarrow.table({"a": [1]})
    LIVE_OBJECTS["gzip"] = gzip.open(f"{stem}.gz", "wt")  # noqa: SIM115
    LIVE_OBJECTS["gzip"].write("row")
    torch.kept_archive = zipfile.ZipFile(f"{stem}.zip", "w")  # Held by a preloaded library.
    torch.kept_archive.writestr("a", "row")
    LIVE_OBJECTS["parquet"] = pyarrow.parquet.ParquetWriter(f"{stem}.parquet", table.schema)
    LIVE_OBJECTS["parquet"].write_table(table)
    LIVE_OBJECTS["native"] = pyarrow.output_stream(f"{stem}.bin", buffer_size=1000)  # Only C++ closes this one.
    LIVE_OBJECTS["native"].write(b"row")
    WriteOnDelete.instance = WriteOnDelete(f"{stem}.txt")
    if get_world().rank == 1:
        gc.freeze()
