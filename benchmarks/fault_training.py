"""A DDP training of two ranks, into which `faults.py` injects kills.

A step sleeps, as a host does while its GPU works. The state is 400 tensors, two thirds of them Adam's.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

DIRECTORY, MEGABYTES = Path(os.environ["BENCH_DIRECTORY"]), int(os.environ["BENCH_MEGABYTES"])
STORE_URL, STEP_SECONDS = os.environ["BENCH_STORE_URL"], 0.1
WEIGHT_COUNT, DLROVER_STEPS_PER_SNAPSHOT = 133, 10


def make_training():
    (DIRECTORY / f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
    # The tensors differ, because the plugin stores equal ones once.
    tensors = (torch.full([MEGABYTES * 625], float(value)) for value in range(3 * WEIGHT_COUNT))
    model = torch.nn.Linear(64, 64)
    model.large = torch.nn.ParameterList(next(tensors) for _ in range(WEIGHT_COUNT)).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    model = torch.nn.parallel.DistributedDataParallel(model)
    for parameter in model.parameters():
        moments = (torch.zeros_like(parameter) if parameter.requires_grad else next(tensors) for _ in range(2))
        optimizer.state[parameter] = dict(zip(("exp_avg", "exp_avg_sq"), moments, strict=True), step=torch.tensor(0.0))

    def run_step(step):
        time.sleep(STEP_SECONDS)
        optimizer.zero_grad()
        model(torch.ones(64)).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            with open(DIRECTORY / "steps", "a") as steps:
                print(step, time.time(), file=steps)

    return model, optimizer, run_step


def get_state(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def train_with_async_save():
    """Save back to back in ten threads, and record the step of the latest complete checkpoint in a file."""
    import fsspec
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

    model, optimizer, run_step = make_training()
    group, latest, pending_save = dist.new_group(backend="gloo"), DIRECTORY / "latest", None

    def commit_checkpoint(step):
        previous_step = latest.read_text() if latest.exists() else None
        (DIRECTORY / "latest.tmp").write_text(str(step))
        (DIRECTORY / "latest.tmp").replace(latest)
        if previous_step:
            fsspec.filesystem("s3").rm(f"{STORE_URL}/save-{previous_step}", recursive=True)

    if step := int(latest.read_text()) if latest.exists() else 0:
        dcp.load(get_state(model, optimizer), checkpoint_id=f"{STORE_URL}/save-{step}")
    while True:
        run_step(step := step + 1)
        dist.all_reduce(is_idle := torch.tensor(int(not pending_save or pending_save.done())), dist.ReduceOp.MIN)
        if is_idle:
            writer = FsspecWriter(f"{STORE_URL}/save-{step}", thread_count=10)
            pending_save = dcp.async_save(get_state(model, optimizer), storage_writer=writer, process_group=group)
            if dist.get_rank() == 0:
                pending_save.add_done_callback(lambda future, step=step: future.exception() or commit_checkpoint(step))


def train_with_dlrover():
    """Its agent keeps the snapshot in shared memory. It cannot write to an object store."""
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

    model, optimizer, run_step = make_training()
    checkpointer, step = DdpCheckpointer(str(DIRECTORY / "dlrover")), 0
    if state := checkpointer.load_checkpoint():
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    while True:
        run_step(step := step + 1)
        if step % DLROVER_STEPS_PER_SNAPSHOT == 0:
            state = get_state(model, optimizer) | {"step": step}
            checkpointer.save_checkpoint(step, state, storage_type=StorageType.MEMORY)


def train_with_ray():
    import ray
    from fault_training import train_with_async_save
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
    config = RunConfig(storage_path=str(DIRECTORY / "ray"), failure_config=FailureConfig(max_failures=-1))
    TorchTrainer(train_with_async_save, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        train_with_dlrover() if "dlrover" in sys.argv else train_with_async_save()
    train_with_ray()
