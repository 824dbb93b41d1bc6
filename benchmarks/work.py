"""The work that every contender does. As a script it is torchrun's and torchrunx's entry point."""

import os
import statistics
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import RANKS, WORK, report_figures
from torch.nn.parallel import DistributedDataParallel


def make_step(model, compute_loss):
    if "RANK" in os.environ:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        compute_loss(model).backward()
        optimizer.step()

    return step


def run_bare():
    make_step(torch.nn.Linear(8, 8), lambda model: model(torch.ones(8)).sum())()


def run_transformers():
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=100, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    make_step(BertModel(config), lambda model: model(torch.ones(1, 4, dtype=torch.long)).pooler_output.sum())()


def run_lightning():
    import lightning
    from lightning.pytorch.plugins.environments import KubeflowEnvironment

    class Tiny(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(8, 8)

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    nodes = int(os.environ.get("WORLD_SIZE", 1)) // devices
    # kfpytorch's pods have only the operator's variables.
    plugins = [KubeflowEnvironment()] * (nodes > 1 and "LOCAL_RANK" not in os.environ)
    trainer = lightning.Trainer(devices=devices, num_nodes=nodes, plugins=plugins, max_steps=1, barebones=True)
    trainer.fit(Tiny(), torch.utils.data.DataLoader(torch.ones(16, 8)))


def run_restart():
    run_bare()
    failed = Path(os.environ["BENCH_REPORT"]).with_suffix(".failed")
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        return report_figures(seconds=time.time() - float(failed.read_text()))
    if dist.get_rank() == 1:
        failed.write_text(str(time.time()))
        raise RuntimeError("a planned failure")
    dist.barrier()


def read_supervision_seconds():
    """Return the CPU time of this rank's launcher processes and of its Python threads other than the main one."""
    import psutil

    launchers = [p for p in psutil.Process().parents() if p.pid != 1 and "BENCH_REPORT" in p.environ()]
    helpers = {thread.native_id for thread in threading.enumerate() if thread is not threading.main_thread()}
    tasks = [task for p in launchers for task in Path(f"/proc/{p.pid}/task").iterdir()]
    tasks += [Path(f"/proc/self/task/{helper}") for helper in helpers]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def run_steady():
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    step, durations = make_step(model, lambda model: model(torch.ones(512, 256)).mean()), []
    extra = instrument_step(durations)
    for _ in range(300):
        step(), extra()
    durations.clear()
    supervision_start, start_time = read_supervision_seconds(), time.perf_counter()
    for _ in range(1500):
        step(), extra()
    seconds = time.perf_counter() - start_time
    figures = {
        "ms a step": seconds / 1.5,
        "watching, % of a core": (read_supervision_seconds() - supervision_start) / seconds * 100,
    }
    report_figures(**figures, **({"ms added to a step": sum(durations) / 1.5} if durations else {}))


def instrument_step(durations):
    """Time the plugin's work within a step directly, because steps vary by more than that."""

    def add_timer(function):
        def call(*args):
            start_time = time.perf_counter()
            function(*args)
            durations.append(time.perf_counter() - start_time)

        return call

    if WORK == "steady":
        return lambda: None
    from flytekitplugins.pytorch import log_metrics, should_stop
    from flytekitplugins.pytorch.report.step_hooks import StepTimer

    StepTimer.record_optimizer_step = add_timer(StepTimer.record_optimizer_step)
    StepTimer.record_forward = add_timer(StepTimer.record_forward)
    loss = torch.rand(())
    return add_timer(should_stop if "should_stop" in WORK else lambda: log_metrics({"loss": loss, "rate": 0.1}))


def run_checkpoints():
    """Bare torch and the plugin alternately save and load a sharded model with Adam's state, 400 MB in all."""
    import shutil

    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from flytekitplugins.pytorch.checkpoint import Checkpoints

    dist.init_process_group("gloo")
    layers = (torch.nn.Linear(2048, 2048) for _ in range(8))
    model = fully_shard(torch.nn.Sequential(*layers), mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2048)).sum().backward()
    optimizer.step()
    directory = Path(os.environ["BENCH_REPORT"]).parent
    checkpoints = Checkpoints(model, optimizer, folder=directory / "ours", keep=1)

    def get_state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def bare_save(step):
        dcp.save(get_state(), checkpoint_id=directory / f"bare{step}")
        if dist.get_rank() == 0 and step:
            shutil.rmtree(directory / f"bare{step - 1}")

    def bare_load(step):
        optimizer.state.clear()  # As at a real resume.
        optimizer.zero_grad()
        dcp.load(loaded := get_state(), checkpoint_id=directory / f"bare{step}")
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

    actions = {
        "bare save": bare_save,
        "our save": checkpoints.save,
        "bare load": bare_load,
        "our load": lambda _: checkpoints.load(),
    }
    times = {name: [] for name in actions}
    for step in range(7):
        for name, action in actions.items():
            dist.barrier()
            start_time = time.perf_counter()
            action(step)
            dist.barrier()
            times[name].append(time.perf_counter() - start_time)
    report_figures(**{name: statistics.median(seconds) for name, seconds in times.items()})


def run_work():
    globals()[f"run_{WORK.split()[0]}"]()
    if dist.is_initialized():
        dist.barrier()
    if "memory" in os.environ.get("BENCH_COMMAND", ""):
        time.sleep(1)  # So that the sampling cannot miss the peak.


if __name__ == "__main__":
    if os.environ.get("BENCH_CONTENDER") == "torchrunx":
        import torchrunx
        import work as importable

        torchrunx.Launcher(["localhost"], RANKS, backend="gloo").run(importable.run_work)
    else:
        run_work()
