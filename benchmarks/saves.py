"""What a background save costs a training. The arguments are megabytes, "disk" or "S3", and the layout."""

import gc
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from contenders import report_figures
from flytekit import task
from slow_store import URL, run_slow_store
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from flytekitplugins.pytorch import PyTorch
from flytekitplugins.pytorch.checkpoint import Checkpoints

MEGABYTES, STORAGE, LAYOUT = int(sys.argv[1]), sys.argv[2], sys.argv[3]
ON_GPU = torch.cuda.is_available()
RANKS = 1 if torch.cuda.device_count() == 1 else 2  # Ranks that share a GPU would time each other.
DIRECTORY = URL if STORAGE == "S3" else str(Path(os.environ["BENCH_REPORT"]).parent)
WARM_UP_SAVES, SAVES = 2, 5 if MEGABYTES < 1000 else 2


def make_training(device):
    """A model with Adam's state. All of it is random, because the plugin writes equal tensors only once."""
    width = int((MEGABYTES * 1e6 / 12 / 24) ** 0.5)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, device=device) for _ in range(24)))
    if LAYOUT == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh(device.type, (RANKS,)))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def get_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


# Each contender's `begin` starts a save. It returns a future that the next update must wait for, and a function that
# tells whether the save has finished.


def prepare_plugin(model, optimizer, cleanup):
    checkpoints = cleanup.enter_context(Checkpoints(model, optimizer, folder=f"{DIRECTORY}/ours", keep=1))
    return lambda n: checkpoints.save(n, wait=False) or (None, lambda: not checkpoints._manager.saves.is_busy())


def make_async_save_contender(options=None, kind=AsyncCheckpointerType.THREAD):
    def prepare(model, optimizer, cleanup):
        group, stager = dist.new_group(backend="gloo"), options and DefaultStager(options)
        cleanup.callback(stager.close if stager else list)

        def begin(number):
            path = f"{DIRECTORY}/torch-{number % 2}"
            extra_arguments = {"process_group": group, "async_stager": stager, "async_checkpointer_type": kind}
            done = dcp.async_save(get_state(model, optimizer), checkpoint_id=path, **extra_arguments)
            staged, done = getattr(done, "staging_completion", None), getattr(done, "upload_completion", done)
            return staged, lambda: done.done() and bool(done.result())

        return begin

    return prepare


def prepare_dlrover(model, optimizer, _):
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer

    checkpointer, latest = DdpCheckpointer(f"{DIRECTORY}/dlrover"), Path(DIRECTORY, "dlrover", "dlrover_latest.txt")

    def begin(number):
        checkpointer.save_checkpoint(number, get_state(model, optimizer))
        return None, lambda: latest.exists() and latest.read_text() == str(number)

    return begin


def get_local_tensors(model, optimizer):
    tensors = [*model.parameters(), *(value for state in optimizer.state.values() for value in state.values())]
    return [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach() for tensor in tensors]


def prepare_copy(model, optimizer, _):
    pairs = [(torch.empty(t.shape, pin_memory=ON_GPU), t) for t in get_local_tensors(model, optimizer)]
    return lambda _: [buffer.copy_(tensor) for buffer, tensor in pairs] and (None, lambda: True)


CONTENDERS = {
    "this plugin": prepare_plugin,
    "one copy": prepare_copy,
    "async_save": make_async_save_contender(),
    "async_save, stager": make_async_save_contender(StagingOptions(ON_GPU, False, True, ON_GPU)),
    "async_save, process": make_async_save_contender(
        StagingOptions(ON_GPU, True, True, ON_GPU), AsyncCheckpointerType.PROCESS
    ),
    **(
        {"DLRover": prepare_dlrover}
        if (STORAGE, LAYOUT) == ("disk", "DDP") and importlib.util.find_spec("dlrover")
        else {}
    ),
}


def all_reduce_value(value, op):
    dist.all_reduce(result := torch.tensor(float(value)), op)
    return float(result)


def measure_save(begin, number, work, optimizer):
    """The stall, and the time that the steps lose while the save is written. A step keeps its core busy."""

    def step():
        start_time = time.perf_counter()
        for _ in range(100):
            work @ work
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - start_time

    dist.barrier()
    baseline_seconds = statistics.median(step() for _ in range(9))
    start_time = time.perf_counter()
    staged, is_done = begin(number)
    stall, lost, is_first_step = time.perf_counter() - start_time, 0, True
    while True:
        start_time = time.perf_counter()
        computed = step()
        if is_first_step:
            staged.result() if staged else optimizer.step()  # Without gradients, it only waits for the plugin.
            stall, is_first_step = stall + time.perf_counter() - start_time - computed, False
        lost += computed - baseline_seconds
        if all_reduce_value(is_done(), dist.ReduceOp.MIN):
            return all_reduce_value(stall, dist.ReduceOp.MAX), all_reduce_value(lost, dist.ReduceOp.MAX)


def measure_peak_growth(action):
    def read_kilobytes(name):
        return int(Path("/proc/self/status").read_text().split(name)[1].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read_kilobytes("VmRSS:")
    action()
    return all_reduce_value((read_kilobytes("VmHWM:") - before) * 1024, dist.ReduceOp.MAX)


def measure_memory(model, optimizer):
    size = sum(tensor.nbytes for tensor in get_local_tensors(model, optimizer))
    with Checkpoints(model, optimizer, folder=f"{DIRECTORY}/memory") as checkpoints:
        actions = {
            "export": checkpoints.export,
            "save": lambda: checkpoints.save(1),
            "background save": lambda: checkpoints.save(2, wait=False) or checkpoints.wait(),
        }
        return {name: measure_peak_growth(action) / size for name, action in actions.items()}


def run_rank():
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if ON_GPU else "cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if ON_GPU else "gloo")
    model, optimizer = make_training(device)
    work = torch.rand((2048, 2048) if ON_GPU else (192, 192), device=device)
    figures = {"peak, in rank's states": measure_memory(model, optimizer), "stall, ms": {}, "steps lose, ms": {}}
    for name, prepare in CONTENDERS.items():
        with ExitStack() as cleanup:
            begin = prepare(model, optimizer, cleanup)
            stalls, losses = zip(
                *[measure_save(begin, n, work, optimizer) for n in range(1, WARM_UP_SAVES + SAVES + 1)][WARM_UP_SAVES:],
                strict=True,
            )
        figures["stall, ms"][name] = statistics.median(stalls) * 1000
        figures["steps lose, ms"][name] = statistics.median(losses) * 1000
        del begin
        gc.collect()
    report_figures(**figures)


@task(task_config=PyTorch(nproc_per_node=RANKS))
def measure_saves() -> None:
    """All contenders run under the plugin's supervisor, in whose memory its snapshots are."""
    run_rank()


if __name__ == "__main__" and (STORAGE == "disk" or "BENCH_STORE_URL" in os.environ):
    measure_saves()
elif __name__ == "__main__":
    with run_slow_store() as env:
        subprocess.run([sys.executable, *sys.argv], env=os.environ | env | {"BENCH_STORE_URL": URL}, check=True)
