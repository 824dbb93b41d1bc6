"""Tasks for Flyte 2. This module does not import flytekit."""

import asyncio
import enum
import os
import random
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import flyte
import flyte.report
import pydantic
import torch
import torch.distributed as dist
from flyte.io import DataFrame, Dir, File

from flytekitplugins.pytorch import get_persistent_directory, get_world, output_folder, process_group, run_script
from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.flyte2 import PyTorch

from .common import wait_for_file, write_marker
from .shared import faults, training

options = {"image": os.environ.get("CLUSTER_IMAGE", "registry.example/train:1")}
environment = flyte.TaskEnvironment(
    "tests", plugin_config=PyTorch(num_workers=1), resources=flyte.Resources(memory="2Gi"), **options
)
drivers = flyte.TaskEnvironment("drivers", depends_on=[environment], **options)

faults.FAULTS["final"] = lambda: faults.raise_error(flyte.errors.NonRecoverableError("the root cause"))


class FlakyDiskError(Exception):
    pass


def resize(task, shape, **fields):
    node_count, nproc_per_node = map(int, shape.split("x"))
    return task.override(plugin_config=PyTorch(num_workers=node_count - 1, nproc_per_node=nproc_per_node, **fields))


def count_group():
    dist.init_process_group()
    dist.all_reduce(count := torch.ones(1))
    assert threading.current_thread() is threading.main_thread()
    assert flyte.ctx().rank == dist.get_rank()
    return int(count)


@environment.task
def count_ranks() -> int:
    assert flyte.ctx().mode == "local" or "flytekit" not in sys.modules
    return count_group()


@environment.task
async def count_ranks_async() -> int:
    await asyncio.sleep(0)
    return count_group()


@drivers.task
async def drive() -> list[int]:
    calls = [count_ranks.aio(), resize(count_ranks_async, "1x3")(), resize(count_ranks, "1x1").aio()]
    return list(await asyncio.gather(*calls))


@environment.task
def inject_fault(fault: str, rank: int = 1, peers: str = "collective", rounds: int = 99) -> int:
    return faults.inject_fault(fault, rank, peers, 0, rounds, 0, FlakyDiskError)


@environment.task
def train_until_released(directory: str) -> None:
    training.train_until_released(directory)


@environment.task(report=True)
def train_model(folder: str = "", max_steps: int = 12, kill_step: int = 0) -> tuple[File, int, Dir]:
    weights, first_step = training.train_model(folder, max_steps, kill_step)
    flyte.report.log(f"<p>the tab of rank {get_world().rank}</p>", do_flush=True)
    return weights, first_step, Dir.from_local_sync(output_folder())


@environment.task
def fail_first_launch(directory: str, is_system_error: bool) -> int:
    """Return the step that the second launch has loaded."""
    with process_group() as world, Checkpoints(torch.nn.Linear(1, 1)) as checkpoints:
        if step := checkpoints.load():
            return step
        checkpoints.save(7)
        if world.rank == 0:
            raise flyte.errors.RuntimeSystemError("Flaky", "once") if is_system_error else ValueError("once")
        time.sleep(1000)


@environment.task
def wait_for_release(directory: str) -> None:
    write_marker(directory, "pid", os.getpid())
    wait_for_file(f"{directory}/go")


class Color(enum.Enum):
    RED = "red"


@dataclass
class Sample:
    color: Color
    file: File


class Limits(pydantic.BaseModel):
    start: datetime
    duration: timedelta


@environment.task
async def pass_values(
    sample: Sample,
    limits: Limits,
    data: Dir,
    table: DataFrame,
    weights: dict[str, torch.Tensor],
    note: str | None = None,
) -> tuple[Sample, Limits, list[str], DataFrame, torch.nn.Module, list[File]]:
    import pandas

    with process_group() as world:
        random.seed(0)
        texts = [Path(await sample.file.download()).read_text(), Path(data.download_sync(), "a", "b.txt").read_text()]
        copy_path = Path(tempfile.gettempdir(), "copy.txt")
        texts.append(Path(sample.file.download_sync(copy_path)).read_text() if flyte.ctx().is_in_cluster() else "file")
        frame = await table.open(pandas.DataFrame).all()
        model = torch.nn.Linear(1000, 1000)
        model.load_state_dict(weights)
        (path := Path(tempfile.mkdtemp(), "part.txt")).write_text(f"rank {world.rank}")
        (output_folder() / f"{world.rank}.txt").write_text("in the output directory")
        dist.all_gather_object(parts := [None] * world.world_size, await File.from_local(path))
        last = await File.from_local(output_folder() / f"{world.world_size - 1}.txt") if world.rank == 0 else None
        directory = tempfile.TemporaryDirectory()
        Path(directory.name, "temporary.txt").write_text("temporary")
        pass_values.directory = directory
        files = [*parts, last, File(path=f"{directory.name}/temporary.txt")]
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        return sample, limits, [*texts, str(note)], DataFrame.from_df(frame * 2), wrapped, files


@environment.task
def return_missing_file() -> File:
    return File(path="missing.txt")


@environment.task
def run_resuming_script(script: File, settings: File) -> str:
    run_script(script.download_sync(), settings, get_persistent_directory())
    return (get_persistent_directory() / "count").read_text()
