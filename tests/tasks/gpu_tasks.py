"""Tasks that run on NCCL if there is a GPU, and on gloo otherwise."""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins.pytorch import PyTorch, get_world, log_metrics, process_group, should_stop
from flytekitplugins.pytorch.checkpoint.save_scheduler import SaveScheduler

from .common import all_gather_json, kill_self, wait_for_file, write_marker
from .long_jobs import run_before_call


def load_batch():
    time.sleep(1000)


def index_out_of_bounds(device):
    return torch.ones(3, device=device)[torch.tensor([7], device=device)].item()


FAULTS = {
    "raise": lambda _: int("the root cause"),
    "sigkill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda _: load_batch(),
    "out of memory": lambda device: torch.empty(1 << 45, device=device),
    "assert": index_out_of_bounds,
}


@task(task_config=PyTorch())
def run_steps(fault: str = "", rounds: int = 99, timeout: int = 600) -> int:
    """Inject `fault` in the last rank in the first `rounds` rounds, and return the restart count."""
    with process_group() as world:
        group = dist.new_group(timeout=timedelta(seconds=timeout))
        value = torch.ones(1, device=world.device)
        dist.all_reduce(value)
        for step in range(5):
            if fault and step == 3 and world.rank == world.world_size - 1 and world.restart_count < rounds:
                FAULTS[fault](world.device)
            dist.all_reduce(value, group=group)
            value.item()
        return world.restart_count


@task(task_config=PyTorch())
def train_on_local_rank() -> str:
    """Select the device by `LOCAL_RANK`, as most scripts do."""
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl", device_id=torch.device(f"cuda:{local_rank}"))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(local_rank), device_ids=[local_rank])
    model(torch.full((1, 1), float(dist.get_rank()), device=f"cuda:{local_rank}")).sum().backward()
    dist.barrier(device_ids=[local_rank])
    return all_gather_json([get_world().shape, model.module.weight.grad.item()])


@task(task_config=PyTorch())
def stop_on_sigterm(directory: str) -> None:
    with process_group() as world:
        value, step = torch.ones(1, device=world.device), 0
        while not should_stop():
            step += 1
            dist.all_reduce(value)
            value.item()
            if step == 3 and world.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
        write_marker(directory, "stopped", step)


@task(task_config=PyTorch())
def return_with_pending_collective(directory: str) -> float:
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    value = torch.ones(1 << 22, device=get_world().device)
    dist.all_reduce(value)
    if dist.get_rank() == 0:
        wait_for_file(f"{directory}/returning-1")
        time.sleep(2)  # Longer than the other ranks take to exit, and than the test's exit timeout.
        dist.reduce(value, 0)
    else:
        dist.reduce(value, 0, async_op=True)
        write_marker(directory, "returning")
    return value[-1].item()


@task(task_config=PyTorch())
def train_with_accelerate() -> float:
    from accelerate import Accelerator

    accelerator = Accelerator()
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    accelerator.backward(model(torch.full((1, 1), float(accelerator.process_index), device=accelerator.device)).sum())
    accelerator.wait_for_everyone()
    return model.module.weight.grad.item()


@task(task_config=PyTorch())
def train_with_transformers(directory: str) -> int:
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    model = BertForSequenceClassification(BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1))
    arguments = TrainingArguments(directory, per_device_train_batch_size=2, num_train_epochs=1, report_to="none")
    return Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "label": 0}] * 16).train().global_step


@task(task_config=PyTorch(num_workers=1, nproc_per_node=2, max_restarts=1))
def train_fsdp_with_one_kill() -> torch.Tensor:
    import fsdp_resume

    if (get_world().rank, get_world().restart_count) == (3, 0):
        run_before_call(SaveScheduler, "should_save", 25, kill_self)
    return fsdp_resume.train.task_function()


def abort_like_nccl_watchdog(output):
    """Print `output` and abort, in a thread that Python did not create."""
    libc = ctypes.CDLL(None)
    sys.stderr.write(output)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
    threading.Event().wait()


def item():
    """Block outside `torch.distributed`, as a rank on NCCL does in `Tensor.item`."""
    time.sleep(1000)


@task(task_config=PyTorch())
def simulate_nccl_hang(output: str, directory: str) -> None:
    """Rank 3 hangs, rank 2 waits for it in a subgroup, and ranks 0 and 1 wait for both.

    If `output` is given, rank 0 prints it and aborts.
    """
    dist.init_process_group("gloo")
    rank, subgroup = dist.get_rank(), dist.new_group([2, 3])
    dist.barrier()
    if rank == 3:
        write_marker(directory, "hanging")
        load_batch()
    dist.all_reduce(torch.ones(1), group=subgroup if rank == 2 else None, async_op=True)
    if rank == 0 and output:
        wait_for_file(Path(directory, "hanging-3"))
        time.sleep(1.2)  # Each rank records its count of collectives twice a second.
        abort_like_nccl_watchdog(output)
    item()


@task(task_config=PyTorch())
def raise_in_rank_one(stderr: str, error: str) -> None:
    if get_world().rank == 1:
        sys.stderr.write(stderr)
        raise RuntimeError(error)


@task(task_config=PyTorch())
def get_gpu_env() -> str:
    dist.init_process_group("gloo")
    names = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "NCCL_HOSTID")
    return all_gather_json([get_world().shape, *map(os.environ.get, names)])


@task(task_config=PyTorch())
def record_device_indexes() -> str:
    """Return the device index that each way of naming `cuda:<local_rank>` resolves to, with CUDA mocked."""
    local_rank, indexes = get_world().local_rank, []
    dist.init_process_group("gloo")
    torch._C._cuda_setDevice = indexes.append
    torch.cuda.set_device(local_rank)
    indexes.append(torch.device("cuda", local_rank).index)
    indexes.append(torch._C._nn._parse_to(f"cuda:{local_rank}")[0].index)
    with torch._subclasses.FakeTensorMode():
        indexes.append(torch.empty(1, device=f"cuda:{local_rank}").device.index)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.compile(model, backend="eager")(torch.full((1, 1), float(local_rank))).sum().backward()
    return all_gather_json([indexes, model.module.weight.grad.item()])


@task(task_config=PyTorch())
def get_lightning_device() -> str:
    import lightning
    from lightning.fabric.accelerators import cuda

    torch.cuda.device_count = cuda.num_cuda_devices = lambda: 1
    dist.init_process_group("gloo")
    return all_gather_json(str(lightning.Fabric(accelerator="cuda", devices=2).device))


@task(task_config=PyTorch(), enable_deck=True, deck_fields=())
def train_with_report_and_save() -> bool:
    """Rank 1 loads data slowly. Return whether a background save stored the weights as of its start."""
    from flytekitplugins.pytorch.checkpoint import Checkpoints

    with process_group() as world:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).to(world.device))
        optimizer, rows = torch.optim.Adam(model.parameters()), torch.ones(512, device=world.device)
        checkpoints = Checkpoints(model, optimizer)
        for step in range(1, 31):
            time.sleep(0.05 * world.rank)
            optimizer.zero_grad()
            (loss := model(rows).square().mean()).backward()
            optimizer.step()
            if world.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            log_metrics({"loss": loss}, step)
            if world.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")
            if step == 20:
                checkpoints.save(step, wait=False)
                saved = model.module.weight.detach().clone()
        assert checkpoints._manager.stager._upload[0].immediate_buffer._memory.bytes.is_pinned() == (
            world.device.type == "cuda"
        )
        checkpoints.load()
        return torch.equal(model.module.weight, saved)
