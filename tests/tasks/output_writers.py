"""Loops that write to `output_folder()` in the ways that people do. `plan` is JSON that overrides `DEFAULTS`."""

import csv
import gc
import gzip
import json
import logging
import os
import sqlite3
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from flytekit import FlyteDirectory, task
from torch.utils.data import DataLoader, DistributedSampler

from flytekitplugins.pytorch import PyTorch, get_world, lightning_args, output_folder, process_group, resumable
from flytekitplugins.pytorch.checkpoint import Checkpoints, FolderCheckpoints
from flytekitplugins.pytorch.checkpoint import output_files as output_files_module

from .common import kill_self, wait_for_file, write_marker

SAMPLE_COUNT = 24
DEFAULTS = {
    "form": "steps",
    "fault": "kill",
    "at": None,
    "folder": None,
    "save_every": 2,
    "markers": None,
    "step_seconds": 0,
}


def parse_plan(plan):
    return SimpleNamespace(**DEFAULTS | json.loads(plan))


def inject_fault(plan, point):
    world = get_world()
    is_first_round = not world.restart_count and os.environ.get("FLYTE_ATTEMPT_NUMBER", "0") == "0"
    if point != plan.at or not is_first_round or world.rank != world.world_size - 1:
        return
    if plan.fault == "kill":
        kill_self()
    elif plan.fault == "raise":
        raise RuntimeError("injected failure")
    else:
        write_marker(plan.markers, "paused")
        wait_for_file(f"{plan.markers}/go")


def read_directory(directory):
    root = Path(directory.download() if isinstance(directory, FlyteDirectory) else directory)
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


class Writers:
    """Each rank writes its own files. None is flushed or closed before the end."""

    def __init__(self, rank):
        self.rank, self.directory = rank, output_folder()
        self.appended = (self.directory / f"appended-{rank}.txt").open("a")
        self.appended.write("header\n")
        self.table_file = (self.directory / f"table-{rank}.csv").open("w", newline="", encoding="utf-8-sig")
        self.table = csv.writer(self.table_file)
        self.table.writerow(["step", "sample"])
        self.records = (self.directory / f"records-{rank}.bin").open("w+b")
        self.records.write(bytes(64))
        gc.freeze() if rank == 1 else None
        self.array = np.lib.format.open_memmap(self.directory / f"array-{rank}.npy", "w+", np.int64, (64,))
        self.logger = logging.Logger("training")
        self.logger.addHandler(logging.FileHandler(self.directory / f"log-{rank}.log", "w"))
        (self.directory / f"waiting-{rank}").touch()

    def write_step(self, step, samples):
        directory, rank = self.directory, self.rank
        self.appended.write(f"{step}\n")
        self.table.writerows([step, sample] for sample in samples)
        self.records.seek(0) if step == 1 else None
        self.records.write(bytes([step]))
        self.array[step] = sum(samples) + 1
        self.logger.warning("step %d", step)
        (directory / f"waiting-{rank}").unlink(missing_ok=step > 1)
        (directory / "parts [new]").mkdir(exist_ok=True)
        (directory / "parts [new]" / f"{rank}-{step}").write_text(str(samples))
        with (directory / f"reopened-{rank}.jsonl").open("a") as file:
            print(step, file=file)
        (directory / f"last-{rank}-{step}").write_text(str(step))
        if step > 1:
            (directory / f"last-{rank}-{step - 1}").unlink()
        (directory / "same name").write_text(f"node {get_world().node_rank}") if not get_world().local_rank else None

    def close(self):
        for file in (self.appended, self.table_file, self.records, self.logger.handlers[0]):
            file.close()


def make_loader(batch_size=2):
    samples = list(range(SAMPLE_COUNT))
    return DataLoader(samples, batch_size, sampler=DistributedSampler(samples, shuffle=False))


@task(task_config=PyTorch())
def write_outputs(plan: str) -> FlyteDirectory:
    plan = parse_plan(plan)
    with process_group() as world:
        model, loader, writers = torch.nn.Linear(1, 1), make_loader(), Writers(world.rank)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def take_step(step, samples):
            model(torch.ones(1)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            writers.write_step(step, samples)
            print(f"step {step};")
            time.sleep(plan.step_seconds)
            inject_fault(plan, step)

        if plan.form == "own format":
            checkpoints = FolderCheckpoints()
            path = checkpoints.load()
            for step in range(int((path / "step").read_text()) + 1 if path else 1, 7):
                take_step(step, [step])
                with checkpoints.saving(step, wait=True) as path:
                    (path / "step").write_text(str(step)) if world.rank == 0 else None
        else:
            with Checkpoints(model, optimizer) as checkpoints:
                _run_loop(plan, checkpoints, loader, writers, take_step)
        writers.appended.write("end\n")
        inject_fault(plan, "end")
        writers.close()
    return FlyteDirectory(output_folder())


def _run_loop(plan, checkpoints, loader, writers, take_step):
    rank = writers.rank
    if plan.form == "manual":
        for step in range(checkpoints.load() + 1, 7):
            take_step(step, [step])
            checkpoints.save(step, wait=False) if step % 2 == 0 else None
    elif plan.form == "steps":
        for step, batch in checkpoints.steps(loader, epochs=2, save_every=plan.save_every):
            take_step(step, batch.tolist())
    elif plan.form == "epochs":
        for epoch in checkpoints.epochs(3):
            writers.appended.write(f"epoch {epoch} starts\n")
            with (output_folder() / f"epoch-{epoch}-{rank}").open("w") as file:
                for step, batch in checkpoints.steps(loader, save_every=plan.save_every):
                    print(step, file=file)
                    take_step(step, batch.tolist())
            writers.appended.write(f"epoch {epoch} ends\n")
            inject_fault(plan, f"epoch {epoch}")
    else:
        is_uneven = plan.form == "uneven break"
        output_files_module.LOOP_EXIT_TIMEOUT_SECONDS = 0 if is_uneven else 100
        for step, batch in checkpoints.steps(loader, epochs=2, save_every=plan.save_every):
            take_step(step, batch.tolist())
            if step == 3 + rank * is_uneven:
                break
        writers.appended.write("stopped early\n")
        if not is_uneven:
            (output_folder() / f"last-{rank}-3").rename(output_folder() / f"final-{rank}")


@task(task_config=PyTorch())
def predict(plan: str) -> FlyteDirectory:
    """Each sample must be in the output once, whatever the world size."""
    plan = parse_plan(plan)
    with process_group() as world, (output_folder() / f"rank-{world.rank}.txt").open("a") as own_file:
        with Checkpoints(torch.nn.Identity(), folder=plan.folder) as checkpoints:
            for step, batch in checkpoints.steps(make_loader(1), save_every=1):
                print(batch.item(), file=own_file)
                with (output_folder() / f"reopened-{world.rank}.txt").open("a") as file:
                    print(batch.item(), file=file)
                (output_folder() / f"sample-{batch.item()}").write_text("done")
                if world.rank == 1:
                    (output_folder() / f"marker-{step - 1}").unlink(missing_ok=True)
                    (output_folder() / f"marker-{step}").touch()
                checkpoints.wait()
                inject_fault(plan, step)
        with (output_folder() / f"closing-{world.rank}.txt").open("a") as file:
            print("end", file=file)
        with (output_folder() / f"reopened-{world.rank}.txt").open("a") as file:
            print(-1, file=file)
        inject_fault(plan, "end")
    return FlyteDirectory(output_folder())


@task(task_config=PyTorch())
def keep_writer_open(kind: str) -> None:
    path, steps = output_folder() / "data", []
    with Checkpoints(torch.nn.Identity()) as checkpoints:
        if kind == "after load":
            checkpoints.load()
            writer = path.open("w")
            checkpoints.save(1)
        elif kind == "parquet":
            import pyarrow.parquet

            writer = pyarrow.parquet.ParquetWriter(path, pyarrow.schema([("x", pyarrow.int64())]))
        elif kind == "sqlite":
            (writer := sqlite3.connect(path)).execute("create table t (x)")
        elif kind != "in the loop":
            writer = gzip.open(path, "at") if kind == "gzip" else zipfile.ZipFile(path, "w")  # noqa: SIM115
        try:
            for step, _ in checkpoints.steps(range(9), save_every=1):
                writer = path.open("w") if kind == "in the loop" else writer
                steps.append(step)
        finally:
            assert steps == [1]


@task(task_config=PyTorch(max_restarts=1))
def train_folds() -> FlyteDirectory:
    for fold in range(3):
        with Checkpoints(torch.nn.Identity(), name=f"fold-{fold}") as checkpoints:
            for step, _ in checkpoints.steps(range(3), save_every=1):
                with (output_folder() / "log").open("a") as file:
                    print(fold, step, file=file)
                if (fold, step, get_world().restart_count) == (1, 3, 0):
                    checkpoints.wait()
                    kill_self()
        with (output_folder() / "log").open("a") as file:
            print(fold, "end", file=file)
        Checkpoints(torch.nn.Identity(), name=f"fold-{fold}").load(required=True)
    return FlyteDirectory(output_folder())


@task(task_config=PyTorch(max_restarts=1))
def keep_best_by_hand(loads_first: bool, has_optimizer: bool, kill_step: int) -> FlyteDirectory:
    """Step 7 stands for the code after the loop."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    best = Checkpoints(model, optimizer if has_optimizer else (), name="best")
    if loads_first:
        best.load()
    checkpoints = Checkpoints(model, optimizer)
    for step in range(checkpoints.load() + 1, 8):
        if (step, get_world().restart_count) == (kill_step, 0):
            kill_self()
        for name in ("log", f"step-{step}"):
            with (output_folder() / name).open("a") as file:
                print(step, file=file)
        best.save(step) if step in (1, 3) else None
        checkpoints.save(step) if step % 2 == 0 else None
    best.load()
    return FlyteDirectory(output_folder())


@task(task_config=PyTorch(max_restarts=1))
def fail_before_first_save() -> list[str]:
    names = os.listdir(output_folder())
    with Checkpoints(torch.nn.Identity()) as checkpoints:
        for _ in checkpoints.steps(range(3), save_every=100):
            names += os.listdir(output_folder())
            (output_folder() / f"round-{get_world().restart_count}").touch()
            if not get_world().restart_count:
                kill_self()
    return sorted(set(names))


@task(task_config=PyTorch())
def evaluate(folder: str) -> list[str]:
    Checkpoints(torch.nn.Identity(), folder=folder).load(required=True)
    return os.listdir(output_folder())


@task(task_config=PyTorch(max_restarts=1))
def log_to_tensorboard() -> FlyteDirectory:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(output_folder()) as writer, Checkpoints(torch.nn.Identity()) as checkpoints:
        for step, _ in checkpoints.steps(range(9), save_every=3):
            writer.add_scalar("loss", 1 / step, step)
            if (step, get_world().restart_count) == (5, 0):
                checkpoints.wait()
                kill_self()
    return FlyteDirectory(output_folder())


@task(task_config=PyTorch())
def fit_lightning(plan: str) -> FlyteDirectory:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    plan = parse_plan(plan)

    def append(text):
        with (output_folder() / f"hooks-{get_world().rank}").open("a") as file:
            print(text, file=file)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, rows, _):
            self.log("loss", loss := self.layer(rows).square().mean())
            inject_fault(plan, self.global_step)
            return loss

        def validation_step(self, rows, _):
            self.log("score", self.layer(rows).square().mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    for hook in ("on_fit_start", "on_train_start", "on_train_epoch_end", "on_train_end", "on_fit_end"):
        setattr(Model, hook, lambda _, hook=hook: append(hook))
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        **lightning_args(),
        max_epochs=4,
        logger=CSVLogger(output_folder()),
        callbacks=[ModelCheckpoint(monitor="score", save_top_k=2, save_last=True)],
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(torch.randn(4 * get_world().world_size, 4), batch_size=1)
    resumable(trainer, save_every=2).fit(Model(), loader, loader)
    inject_fault(plan, "end")
    trainer.validate(dataloaders=loader, ckpt_path="best", verbose=False) if get_world().num_nodes == 1 else None
    return FlyteDirectory(output_folder())


@task(task_config=PyTorch())
def fail_with_files(names: list[str]) -> None:
    for name in names:
        (output_folder() / name).write_text(name)
    raise ValueError("injected failure")


@task(task_config=PyTorch(max_restarts=5))
def measure_disk_use() -> int:
    checkpoints = FolderCheckpoints()
    if not checkpoints.load():
        with checkpoints.saving(1, wait=True) as directory:
            (directory / "state").write_bytes(os.urandom(10**6))
    if get_world().restart_count < 5:
        kill_self()
    return sum(path.stat().st_size for path in output_folder().parents[1].rglob("*") if path.is_file())


@task(task_config=PyTorch(), enable_deck=True)
def save_once() -> None:
    Checkpoints(torch.nn.Identity(), name="a (b)").save(3)


@task(task_config=PyTorch())
def fail_after_save(fault: str) -> None:
    with process_group() as world, Checkpoints(torch.nn.Linear(2, 1)) as checkpoints:
        checkpoints.save(7)
        if world.rank == 0:
            kill_self() if fault == "kill" else int(fault)
        time.sleep(100)


@task(task_config=PyTorch(nproc_per_node=2, stall_timeout=2))
def stall_during_save() -> None:
    with process_group() as world:
        checkpoints = Checkpoints(torch.nn.Identity())
        checkpoints.save(1)
        if world.rank == 1:
            time.sleep(1000)
        checkpoints.save(2)
