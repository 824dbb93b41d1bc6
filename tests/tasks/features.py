"""Tasks that use Flyte's own features inside ranks."""

import functools
import json
import multiprocessing
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import flytekit
import pandas
import torch
import torch.distributed as dist
from flytekit import Artifact, Deck, FlyteContextManager, FlyteDirectory, FlyteFile, dynamic, map_task, task, workflow
from flytekit.types.file import CSVFile

from flytekitplugins.pytorch import PyTorch, get_world, output_folder

from .basics import count_ranks
from .common import all_gather_json
from .datasets import Squares

Score = Artifact(name="score", partition_keys=["split"])


class Card:
    def serialize_to_string(self, ctx, variable_name):
        return "card", f"about {variable_name}"


def describe_context():
    params, flyte_context = flytekit.current_context(), FlyteContextManager.current_context()
    params.stats.incr("calls")
    params.logging.info("logged through Flyte")
    return {
        "execution": [params.execution_id.project, params.execution_id.name, str(params.execution_id)],
        "task": [params.task_id.project, params.task_id.version],
        "local": flyte_context.execution_state.is_local_execution(),
        "secret": params.secrets.get("group", "key"),
        "color": os.environ.get("COLOR"),
        "previous": params.checkpoint.read(),
        "decks": params.enable_deck,
    }


OPTIONS = {"environment": {"COLOR": "red", "_FSEC_GROUP_KEY": "dummy"}, "enable_deck": True, "deck_fields": ()}


@task(**OPTIONS)
def get_plain_context() -> str:
    return json.dumps(describe_context())


@task(task_config=PyTorch(num_workers=1, nproc_per_node=2), **OPTIONS)
def get_rank_contexts() -> tuple[str, Annotated[float, Score]]:
    dist.init_process_group()
    Deck("Losses", f"<p>from rank {dist.get_rank()}</p>")
    directory = flytekit.current_context().working_directory
    assert os.path.isdir(directory)
    return all_gather_json([describe_context(), directory]), Score.create_from(
        0.5 + dist.get_rank(), Card(), split="test"
    )


@dataclass
class Bundle:
    file: FlyteFile
    name: str


@task(task_config=PyTorch(num_workers=1, nproc_per_node=2))
def transfer_files(
    bundle: Bundle,
    directory: FlyteDirectory,
    unused: CSVFile,
    frame: pandas.DataFrame,
) -> tuple[str, Bundle, pandas.DataFrame, FlyteFile, FlyteDirectory]:
    dist.init_process_group()
    dist.barrier()
    sizes = [os.path.getsize(bundle.file), len(Path(directory.download(), "inner", "part").read_bytes())]
    (output_folder() / f"rank{dist.get_rank()}").write_text("done")
    created = FlyteFile.new(f"made{dist.get_rank()}.txt")
    Path(created.path).write_text("made by a rank")
    return all_gather_json(sizes), Bundle(created, "out"), frame * 2, unused, output_folder()


@task(task_config=PyTorch(num_workers=1))
def write_only_in_worker() -> FlyteDirectory:
    if get_world().rank == 1:
        (output_folder() / "inner").mkdir()
        (output_folder() / "inner" / "part").write_text("from the worker")
    return FlyteDirectory(str(output_folder()))


def double_result(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@task(task_config=PyTorch(nproc_per_node=2))
@double_result
def sum_loader_batches(n: int) -> int:
    dist.init_process_group()
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    batches = torch.utils.data.DataLoader(range(n), 2, collate_fn=lambda batch: sum(batch), **options)
    return sum(batches) + get_world().world_size


@task(task_config=PyTorch(nproc_per_node=2))
def load_with_default_start_method() -> tuple[str, int]:
    batches = torch.utils.data.DataLoader(Squares(), sampler=range(4), num_workers=1, collate_fn=sum)
    return multiprocessing.get_start_method(), sum(batches)


@task(task_config=PyTorch(nproc_per_node=2), cache=True, cache_version="1")
def touch_file_cached(directory: str) -> int:
    Path(directory, str(os.getpid())).touch()
    return 1


@task(task_config=PyTorch(nproc_per_node=2))
def use_process_pool() -> int:
    import multiprocessing

    from flytekitplugins.pytorch import should_stop

    dist.init_process_group()
    should_stop()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(os.system, ("sleep 0.2",))
        return pool.apply(abs, (-1,))


mapped_sum = map_task(sum_loader_batches)


@workflow
def resize_in_workflow() -> tuple[int, int, int]:
    return (
        count_ranks().with_overrides(task_config=PyTorch(num_workers=1)),
        count_ranks(),
        count_ranks().with_overrides(task_config=PyTorch(num_workers=2)),
    )


@dynamic
def resize_in_dynamic(workers: int) -> int:
    return count_ranks().with_overrides(task_config=PyTorch(num_workers=workers))
