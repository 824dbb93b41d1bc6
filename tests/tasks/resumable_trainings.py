"""Trainings with `steps`, Lightning and transformers, with shuffling and dropout.

`plan` is JSON that overrides `DEFAULTS`.
"""

import itertools
import json
import os
import signal
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from flytekitplugins.pytorch import get_world, lightning_args, output_folder, process_group, resumable
from flytekitplugins.pytorch.checkpoint import Checkpoints, FolderCheckpoints
from flytekitplugins.pytorch.repository.layout import CheckpointRepository

from .common import all_gather_json, kill_self, wait_for_file, write_marker
from .sdk import PyTorch, task
from .trainings import compute_digest

DEFAULTS = {
    "loader": "distributed",
    "workers": 0,
    "start_method": None,  # Of the loader's workers.
    "samples": 48,
    "epochs": 3,
    "accumulate": 1,
    "save_every": 2,
    "fault": None,  # In the first round of the first attempt: "kill", "kill in save", "sigterm" or "pause".
    "at": 0,
    "log": None,
    "directory": None,
    "variant": None,
    "rate_factor": 1,
    "accept_changes": (),
}


def parse_options(plan):
    plan = SimpleNamespace(**DEFAULTS | json.loads(plan))
    plan.save_every = timedelta(seconds=plan.save_every) if isinstance(plan.save_every, float) else plan.save_every
    return plan


def append_log(plan, kind, *values):
    if plan.log:
        with Path(plan.log, kind).open("a") as file:
            file.write("".join(f"{value}\n" for value in values))


def read_log(directory, kind):
    path = Path(directory, kind)
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def save_and_digest(plan, model):
    """Return a digest of the weights. With a log directory, rank 0 also saves them there."""
    if plan.log and plan.variant != "fsdp" and get_world().rank == 0:
        torch.save(model.state_dict(), Path(plan.log, "weights.pt"))
    return compute_digest(model.state_dict())


def finish_step(plan, step):
    """Log the step, and inject the fault if it is due."""
    world = get_world()
    if world.rank == 0:
        append_log(plan, "steps", step)
    is_first_round = not world.restart_count and os.environ.get("FLYTE_ATTEMPT_NUMBER", "0") == "0"
    if not (is_first_round and step == plan.at and world.rank == world.world_size - 1):
        return
    if plan.fault == "kill":
        kill_self()
    elif plan.fault == "kill in save":
        write_file = CheckpointRepository.write_file
        CheckpointRepository.write_file = lambda self, path, pieces: (
            write_file(self, path, list(pieces)[:1]) or kill_self()
        )
    elif plan.fault == "sigterm":
        os.kill(os.getpid(), signal.SIGTERM)
    elif plan.fault == "pause":
        write_marker(plan.log, "paused")
        wait_for_file(f"{plan.log}/go")


class Samples(Dataset):
    """Without loader workers, each sample gets random noise."""

    def __init__(self, plan):
        self.plan, self.rows = plan, torch.randn(plan.samples, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        append_log(self.plan, "read", index)
        return {"id": index, "row": self.rows[index] + (0 if self.plan.workers else torch.rand(4) / 10)}


class SampleStream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        world = get_world()
        return (self.samples[i] for i in torch.randperm(len(self.samples) // world.world_size).add(world.rank).tolist())


def make_loader(plan):
    world, samples = get_world(), Samples(plan)
    options = {"batch_size": 2, "num_workers": plan.workers, "persistent_workers": plan.variant == "persistent"}
    options["multiprocessing_context"] = plan.start_method if plan.workers else None
    if plan.loader in ("subset", "subset with generator"):
        samples = torch.utils.data.Subset(samples, range(world.rank, plan.samples, world.world_size))
        return DataLoader(
            samples, shuffle=True, generator=torch.Generator() if "generator" in plan.loader else None, **options
        )
    if plan.loader == "stream":
        return DataLoader(SampleStream(samples), **options)
    if plan.loader == "same":
        return DataLoader(samples, shuffle=True, **options)
    if plan.loader == "same list":
        return [{"id": torch.tensor([0]), "row": torch.ones(1, 4)}] * 3
    loader_class = DataLoader
    if plan.loader == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader as loader_class
    return loader_class(samples, sampler=DistributedSampler(samples, world.world_size, world.rank), **options)


def make_network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    torch.manual_seed(1 + get_world().rank)
    return model


@task(task_config=PyTorch())
def train_with_steps(plan: str) -> str:
    plan = parse_options(plan)
    with process_group():
        model = nn.parallel.DistributedDataParallel(make_network())
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        schedule, loader = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), make_loader(plan)
        with Checkpoints(model, optimizer, extras={"schedule": schedule}, folder=plan.directory) as checkpoints:
            steps = checkpoints.steps(loader, plan.epochs, plan.save_every)
            if plan.variant == "plain":
                epochs = (loader.sampler.set_epoch(epoch) or loader for epoch in range(plan.epochs))
                steps = enumerate(itertools.chain.from_iterable(epochs), 1)
            for step, batch in steps:
                model(batch["row"]).sub(1).square().mean().backward()
                if step % plan.accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
                append_log(plan, "trained", *batch["id"].tolist())
                finish_step(plan, step)
        append_log(plan, "after", 1)
        return save_and_digest(plan, model)


@task(task_config=PyTorch())
def train_with_lightning(plan: str) -> str:
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from lightning.pytorch.strategies import ModelParallelStrategy

    plan = parse_options(plan)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_network()

        def configure_model(self):
            if plan.variant == "fsdp":
                torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            append_log(plan, "trained", *batch["id"].tolist())
            return self.net(batch["row"]).sub(1).square().mean()

        def on_train_batch_end(self, _, __, index):
            append_log(plan, "rates", round(1e6 * self.trainer.optimizers[0].param_groups[0]["lr"]))
            if (index + 1) % plan.accumulate == 0:
                finish_step(plan, self.global_step)

        def validation_step(self, _):
            self.log(
                "score", float(abs(self.current_epoch - 1) + self.current_epoch / 10), batch_size=1, sync_dist=True
            )

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05 * plan.rate_factor)
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "score"}}

    best, model = ModelCheckpoint(output_folder(), monitor="score"), Model()
    trainer = lightning.Trainer(
        **lightning_args(),
        strategy=ModelParallelStrategy(get_world().world_size, 1) if plan.variant == "fsdp" else "ddp",
        callbacks=[best, EarlyStopping("score", patience=1)],
        max_epochs=plan.epochs,
        accumulate_grad_batches=plan.accumulate,
        val_check_interval=4 if plan.variant == "frequent validation" else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if plan.variant != "plain":
        assert resumable(trainer, plan.save_every, folder=plan.directory, accept_changes=plan.accept_changes) is trainer
    trainer.fit(model, make_loader(plan), DataLoader(range(4)))
    append_log(plan, "after", 1)
    best_name = os.path.basename(best.best_model_path) if os.path.exists(best.best_model_path) else None
    return f"{save_and_digest(plan, model)} {trainer.global_step} {best_name}"


def collate(variant, samples):
    """Mask tokens at random, as a collator for masked language models does."""
    tokens = torch.tensor([sample["input_ids"] for sample in samples])
    tokens[:, 1:] *= torch.rand(len(samples), 3) > 0.3 if variant == "masks" else 1
    return {"input_ids": tokens, "labels": tokens}


@task(task_config=PyTorch())
def train_with_transformers(plan: str) -> str:
    import transformers
    from peft import LoraConfig, get_peft_model

    plan = parse_options(plan)
    transformers.set_seed(0)
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, **sizes))
    if plan.variant == "lora":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.5))

    class Trainer(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            append_log(plan, "trained", *inputs["input_ids"][:, 0].tolist())
            append_log(plan, "rates", round(1e6 * self.optimizer.param_groups[0]["lr"]))
            return super().training_step(model, inputs, *args)

    class FaultCallback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            finish_step(plan, state.global_step)

    samples = [{"input_ids": [i, i * 7 % 64, i * 11 % 64, 5]} for i in range(plan.samples)]
    best_model_options = {
        "eval_strategy": "steps",
        "eval_steps": 5,
        "load_best_model_at_end": True,
        "greater_is_better": True,
    }
    arguments = transformers.TrainingArguments(
        str(output_folder()),
        per_device_train_batch_size=2,
        num_train_epochs=plan.epochs,
        max_steps=17 if plan.variant == "max_steps" else -1,
        gradient_accumulation_steps=plan.accumulate,
        dataloader_num_workers=plan.workers,
        learning_rate=0.02 * plan.rate_factor,
        save_steps=5,
        report_to="none",
        disable_tqdm=True,
        **best_model_options if plan.variant == "best" else {},
    )
    trainer = Trainer(
        model, arguments, partial(collate, plan.variant), samples, samples[:4], callbacks=[FaultCallback()]
    )
    if plan.variant != "plain":
        assert resumable(trainer, plan.save_every, folder=plan.directory, accept_changes=plan.accept_changes) is trainer
    trainer.train()
    append_log(plan, "after", 1)
    return f"{save_and_digest(plan, model)} {trainer.state.global_step} {trainer.state.epoch}"


@task(task_config=PyTorch(max_restarts=1))
def save_custom_format() -> str:
    with process_group() as world:
        checkpoints = FolderCheckpoints()
        # Only rank 0 is guaranteed to see a framework's best checkpoint.
        assert checkpoints._owns_local_directory or world.rank > 0
        if path := checkpoints.load():
            return all_gather_json(
                {str(f.relative_to(path)): f.read_text() for f in sorted(path.rglob("*")) if f.is_file()}
            )
        for step in (1, 2):
            with checkpoints.saving(step) as path:
                (path / f"rank [{world.rank}]").mkdir()
                (path / f"rank [{world.rank}]" / "step").write_text(str(step))
                (path / "empty").touch()
        with checkpoints.saving(3) as path:
            (path / "incomplete").touch()
            time.sleep(1000) if world.rank else sys.exit(1)
