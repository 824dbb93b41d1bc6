"""Tasks with decks, for the tests of the run report."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from flytekit import Deck, task
from torch.nn.parallel import DistributedDataParallel

from flytekitplugins.pytorch import PyTorch, get_world, log_metrics, output_folder, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints
from tasks.common import all_gather_json, wait_for_file, write_marker

with_deck = task(task_config=PyTorch(), enable_deck=True, deck_fields=())


def make_ddp_training(optimizer_class=torch.optim.SGD):
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = optimizer_class(model.parameters(), lr=0.01)

    def step(seconds=0.0):
        optimizer.zero_grad()
        loss = model(torch.ones(4)).square().sum()
        time.sleep(seconds)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


@with_deck
def train_with_pause(directory: str) -> int:
    """Wait for the file `go` after 40 of 100 steps."""
    with process_group() as world:
        model, optimizer, step = make_ddp_training()
        Deck(f"Notes of {world.rank}", f"<p>from rank {world.rank}</p>")
        for number, _ in Checkpoints(model, optimizer).steps(range(50), 2, save_every=30, same_samples=True):
            if number == 41:
                Deck.publish()
                write_marker(directory, "paused")
                wait_for_file(f"{directory}/go")
            log_metrics({"loss": step(0.03), f"<b>rank {world.rank}</b>": number}, step=number)
    return number


@with_deck
def train_with_one_kill(directory: str) -> str:
    """Run 40 steps of 0.05 s, with a checkpoint at step 10 and one kill after step 30."""
    with process_group() as world:
        model, optimizer, step = make_ddp_training()
        checkpoints = Checkpoints(model, optimizer)
        for epoch in range(checkpoints.load(), 4):
            for _ in range(10):
                log_metrics({"loss": step(0.05)})
            if epoch == 0:
                checkpoints.save(1)
            if epoch == 2 and world.rank == 0 and not Path(directory, "died").exists():
                Path(directory, "died").write_text(world.run_id)
                time.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
        return all_gather_json(world.run_id)


@with_deck
def train_with_slow_rank(slow_rank: int) -> None:
    with process_group() as world:
        _, _, step = make_ddp_training()
        for _ in range(30):
            time.sleep(0.02 + 0.02 * (world.rank == slow_rank))
            step(0.08)


@with_deck
def take_optimizer_steps(style: str) -> None:
    """Each style ends at step 7."""
    models = [torch.nn.Linear(1, 1) for _ in range(2)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models][: 1 + (style == "two optimizers")]
    if style == "manual resume":
        moments = {name: torch.zeros(1, 1) for name in ("exp_avg", "exp_avg_sq")}
        optimizers[0].state[models[0].weight] = {"step": torch.tensor(4.0), **moments}
    if style == "after a break":
        for step, _ in Checkpoints(models[1]).steps(range(9)):
            if step == 5:
                break
    for _ in range(3 if style in ("manual resume", "after a break") else 7):
        for model, optimizer in zip(models, optimizers, strict=False):
            for _ in range(3 if style == "accumulation" else 1):
                model(torch.ones(1)).backward()
            optimizer.step()


@with_deck
def train_compiled() -> None:
    with process_group():
        model, optimizer, _ = make_ddp_training()
        compiled, update = torch.compile(model, backend="eager"), torch.compile(optimizer.step, backend="eager")
        for _ in range(3):
            compiled(torch.ones(4)).sum().backward()
            update()
            log_metrics({"loss": 1})


@with_deck
def log_million_points() -> None:
    for step in range(1_000_000):
        log_metrics({"loss": 5000 if step == 123_456 else float("nan") if step == 900_000 else 1}, step)


@with_deck
def train_with_lightning(directory: str) -> None:
    import lightning

    from flytekitplugins.pytorch import lightning_args

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("next step", self.global_step + 1.0)
            if self.global_step == 2:
                self.log("once", 7.0)
            return self.net(batch).sum()

        def validation_step(self, batch):
            self.log("validated at", float(self.global_step))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    loader = torch.utils.data.DataLoader(torch.ones(8, 1))
    trainer = lightning.Trainer(**lightning_args(), max_epochs=2, default_root_dir=directory, enable_progress_bar=False)
    trainer.fit(Model(), loader, loader)


@with_deck
def train_with_transformers(directory: str) -> None:
    from transformers import Trainer, TrainingArguments

    from flytekitplugins.pytorch import resumable

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    args = TrainingArguments(directory, max_steps=6, logging_steps=2, report_to=[], disable_tqdm=True, use_cpu=True)
    resumable(Trainer(Model(1, 1), args, train_dataset=[{"x": torch.ones(1)}] * 64)).train()


@task(task_config=PyTorch())
def write_traces(directory: str = "") -> None:
    dist.init_process_group("gloo")
    (traces := output_folder() / "traces").mkdir(exist_ok=True)
    (traces / f"{get_world().rank}.json").write_text("a trace")
    dist.barrier()
    if directory:
        write_marker(directory, "written")
        time.sleep(1000)
    if get_world().rank == get_world().world_size - 1:
        raise ValueError("the root cause")
    dist.barrier()


@task(task_config=PyTorch())
def get_run_ids() -> str:
    with process_group() as world:
        return all_gather_json(world.run_id)
