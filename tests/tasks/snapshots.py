"""A DDP training on the default save interval, which is killed at a chosen point of a snapshot's life."""

import itertools
import json
import os
import threading
from dataclasses import dataclass

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from flytekitplugins.pytorch import get_world, output_folder, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints, memory_limit, save_costs
from flytekitplugins.pytorch.checkpoint.slots import Slot
from flytekitplugins.pytorch.checkpoint.staging import StagingBuffer
from flytekitplugins.pytorch.digests import hash_value
from flytekitplugins.pytorch.repository.blocks import BlockReader
from flytekitplugins.pytorch.repository.layout import CheckpointRepository

from .common import kill_self, wait_for_file, write_marker
from .sdk import PyTorch, task

WIDTH, STEP_COUNT = 256, 24
WEIGHT_BYTES = 4 * WIDTH * WIDTH
KILL_POINTS = ["step", "copy", "background copy", "publication", "upload", "load"]


@dataclass
class Plan:
    markers: str = ""
    folder: str | None = None
    fault: str = ""  # One of `KILL_POINTS`, "raise" or "pause". It occurs in the last rank, from step `at` on.
    at: int = 0
    uploads_all: bool = False  # Otherwise each round uploads only its first snapshot.
    has_room: bool = True
    waits_for_saves: bool = True  # If so, each second step has a snapshot, whatever the timing.


def kill_after_call(owner, name, condition=lambda *_: True):
    original = getattr(owner, name)

    def wrapper(*arguments):
        result = original(*arguments)
        return kill_self() if condition(*arguments) else result

    setattr(owner, name, wrapper)


def inject_fault(plan):
    def is_main_thread():
        return threading.current_thread() is threading.main_thread()

    match plan.fault:
        case "step" | "load":
            kill_self()
        case "raise":
            raise RuntimeError("injected failure")
        case "pause":
            write_marker(plan.markers, "paused")
            wait_for_file(f"{plan.markers}/go")
        case "copy" | "background copy":
            kill_after_call(StagingBuffer, "copy", lambda *_: is_main_thread() == (plan.fault == "copy"))
        case "publication":
            kill_after_call(Slot, "store_blocks")
        case "upload":
            kill_after_call(CheckpointRepository, "write_file", lambda _, path, __: "/rank-" in path)


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=2))
def train(plan: str) -> str:
    """Return the final state and output file, with this round's first step and what it has read from the store."""
    plan, world, read_sizes = Plan(**json.loads(plan)), get_world(), []
    is_faulty = world.rank == world.world_size - 1 and os.environ.get("FLYTE_ATTEMPT_NUMBER", "0") == "0"
    save_costs._INTERVAL_PER_COST = save_costs._INTERVAL_PER_STAGING = 0
    save_costs.SaveCosts.is_upload_due = lambda self, _: plan.uploads_all or not self.upload_seconds
    if not plan.has_room:
        memory_limit.measure_free_bytes = lambda: 0
    if is_faulty and plan.fault == "load" and world.restart_count == 1:
        calls = itertools.count()
        kill_after_call(BlockReader, "_read_from_memory", lambda *_: next(calls) == 40)
    read_bytes = CheckpointRepository.read_bytes

    def record_read(self, path, *span):
        data = read_bytes(self, path, *span)
        read_sizes.append(len(data) * ("/rank-" in path))
        return data

    CheckpointRepository.read_bytes = record_read
    with process_group(), (output_folder() / f"losses-{world.rank}").open("a+") as losses:
        torch.manual_seed(0)
        data = torch.randn(STEP_COUNT * 2 * world.world_size, WIDTH)
        layers = (layer for _ in range(4) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Dropout(0.1)))
        model = DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer, first_step = torch.optim.Adam(model.parameters()), None
        with Checkpoints(model, optimizer, folder=plan.folder) as checkpoints:
            for step, batch in checkpoints.steps(DataLoader(data, 2, sampler=DistributedSampler(data))):
                first_step = first_step or step
                optimizer.zero_grad()
                (loss := model(batch).square().mean()).backward()
                optimizer.step()
                print(step, loss.item(), file=losses)
                if plan.waits_for_saves:
                    checkpoints.wait()
                torch.distributed.barrier()
                if is_faulty and step == plan.at and not world.restart_count:
                    inject_fault(plan)
            memory_bytes = os.stat((output_folder().parent / "snapshots" / "memory-path").read_text()).st_blocks * 512
        torch.distributed.all_reduce(store_bytes := torch.tensor(sum(read_sizes)))
        losses.seek(0)
        state = [hash_value([model.state_dict(), optimizer.state_dict()]), losses.read()]
        figures = {"first_step": first_step, "store_bytes": int(store_bytes), "memory_bytes": memory_bytes}
        return json.dumps({"state": state, "round": world.restart_count, **figures})


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=1))
def save_differing_replicas() -> bool:
    """One element of the last rank's replica differs. It must come back after a restart."""
    with process_group() as world:
        torch.manual_seed(0)
        model = DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))))
        checkpoints = Checkpoints(model)
        if checkpoints.load():
            results = [None] * world.world_size
            torch.distributed.all_gather_object(results, [layer.weight[-1, -1].item() for layer in model.module])
            return results == [[rank] * 4 for rank in range(world.world_size)]
        for layer in model.module:
            layer.weight.data[-1, -1] = world.rank
        checkpoints.save(1, wait=False)
        checkpoints.wait()
        torch.distributed.barrier()
        kill_self()


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=1))
def kill_in_last_save(folder: str) -> int:
    with process_group() as world:
        torch.manual_seed(0)
        with Checkpoints(torch.nn.Linear(WIDTH, WIDTH), folder=folder) as checkpoints:
            if not (step := checkpoints.load()):
                inject_fault(Plan(fault="upload" * world.rank))
                checkpoints.save(7)
        return step


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=1))
def kill_after_best_checkpoints() -> list[int]:
    """Return the best checkpoint's step after the restart, the resumed step, and the output file's length."""
    save_costs._INTERVAL_PER_COST = save_costs._INTERVAL_PER_STAGING = 0
    save_costs.SaveCosts.is_upload_due = lambda self, _: not self.upload_seconds
    with process_group() as world, Checkpoints(torch.nn.Linear(2, 2), keep=1) as checkpoints:
        for step, _ in checkpoints.steps(range(99), same_samples=True):
            if world.restart_count:
                length = len((output_folder() / "0").read_text())
                return [checkpoints.load(step="best"), step - 1, length]
            with (output_folder() / str(world.rank)).open("a") as file:
                file.write("x")
            if step in (5, 12):
                checkpoints.save_best(-step)
            checkpoints.wait()
            torch.distributed.barrier()
            if step == 12:
                kill_self()


@task(task_config=PyTorch(nproc_per_node=1))
def compile_and_fail() -> int:
    """Return how many graphs the second attempt has found in the cache."""
    from torch._dynamo.utils import counters

    assert torch.compile(lambda x: x.sin() + 1)(torch.zeros(8)).tolist() == [1] * 8
    if os.environ["FLYTE_ATTEMPT_NUMBER"] == "0":
        raise RuntimeError("injected failure")
    return counters["inductor"]["fxgraph_cache_hit"]
