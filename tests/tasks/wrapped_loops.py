"""Loops as the tutorials of accelerate and Fabric write them. Each runs twice, and only the first run is killed."""

import json

import torch
from flytekit import task
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from flytekitplugins.pytorch import PyTorch, get_world, lightning_args, output_folder, resumable
from flytekitplugins.pytorch.checkpoint import Checkpoints

from .common import all_gather_json, kill_self
from .trainings import compute_digest

SAMPLE_COUNT = 38  # The last batch is padded, and ends an incomplete accumulation.


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(SAMPLE_COUNT + 2))


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(SAMPLE_COUNT + 2, 4), nn.Dropout(0.5))
    torch.manual_seed(get_world().rank)
    return model


def make_language_model(embedding_size):
    import transformers

    sizes = {"n_layer": 1, "n_head": 1, "n_embd": embedding_size, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, **sizes))


def make_scaler():
    """It grows until the gradients overflow, so some steps are skipped."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**115, growth_factor=16, growth_interval=2)


def run_loop(model, optimizer, loader, take_step, name, kill_steps):
    """Return what each step has seen, and the weights."""
    history, world = [], get_world()
    with Checkpoints(model, optimizer, extras={"history": history}, name=name) as checkpoints:
        for epoch in checkpoints.epochs(3):
            for step, batch in checkpoints.steps(loader, save_every=1):
                history.append([epoch, batch.tolist(), take_step(batch), optimizer.param_groups[0]["lr"]])
                if [step] == kill_steps[world.restart_count :][:1] and world.rank == world.world_size - 1:
                    checkpoints.wait()
                    kill_self()
        checkpoints.export()
    return [history, compute_digest(model.state_dict())]


def compare_runs(run, kill_steps):
    """A restart after the first run would repeat its setup only, so the second run is never interrupted."""
    return all_gather_json([run("interrupted", kill_steps), run("baseline", [])])


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=3))
def train_with_accelerate(options: str, kill_steps: list[int]) -> str:
    from accelerate import Accelerator, DataLoaderConfiguration

    def run(name, kill_steps):
        loader_options = json.loads(options)
        is_stream, has_scaler = loader_options.pop("stream", False), loader_options.pop("scaler", False)
        config = DataLoaderConfiguration(**loader_options)
        accelerator = Accelerator(gradient_accumulation_steps=2, dataloader_config=config)
        accelerator.scaler = make_scaler() if has_scaler else None
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        loader = DataLoader(Stream(), 4) if is_stream else DataLoader(torch.arange(SAMPLE_COUNT), 4, shuffle=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

        def take_step(batch):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            scale = accelerator.scaler and accelerator.scaler.get_scale()
            return [accelerator.sync_gradients, accelerator.gather_for_metrics(batch).tolist(), scale]

        return run_loop(model, optimizer, loader, take_step, name, kill_steps)

    return compare_runs(run, kill_steps)


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=3))
def train_with_fabric(variant: str, kill_steps: list[int]) -> str:
    import lightning
    from lightning.fabric.plugins import MixedPrecision
    from lightning.fabric.strategies import ModelParallelStrategy

    def shard(model, mesh):
        return torch.distributed.fsdp.fully_shard(model, mesh=mesh["data_parallel"])

    def run(name, kill_steps):
        scaler = make_scaler() if variant == "scaler" else None
        fabric = lightning.Fabric(
            **lightning_args(),
            strategy=ModelParallelStrategy(shard, get_world().world_size, 1) if variant == "fsdp" else "ddp",
            plugins=scaler and MixedPrecision("16-mixed", "cpu", scaler),
        )
        fabric.launch()
        model = fabric.setup_module(make_model())
        optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), 0.1))
        loader = fabric.setup_dataloaders(DataLoader(torch.arange(SAMPLE_COUNT), 4, shuffle=True))

        def take_step(batch):
            optimizer.zero_grad()
            fabric.backward(model(batch).square().mean())
            optimizer.step()
            return scaler and scaler.get_scale()

        saved_model = nn.ModuleDict({"generator": model}) if variant == "nested" else model
        return run_loop(saved_model, optimizer, loader, take_step, name, kill_steps)

    return compare_runs(run, kill_steps)


@task(task_config=PyTorch(max_restarts=1))
def train_on_stream(dispatch_batches: bool, kill_step: int) -> str:
    import datasets
    import transformers

    class FaultCallback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if (state.global_step, get_world().restart_count, get_world().rank) == (kill_step, 0, 0):
                kill_self()

    transformers.set_seed(0)
    rows = [[index, index + 1] for index in range(24)]
    stream = (
        datasets.Dataset.from_dict({"input_ids": rows, "labels": rows}).to_iterable_dataset(2).shuffle(0, buffer_size=5)
    )
    model = make_language_model(4)
    arguments = transformers.TrainingArguments(
        str(output_folder()),
        max_steps=16,
        per_device_train_batch_size=2,
        report_to="none",
        disable_tqdm=True,
        accelerator_config={"dispatch_batches": dispatch_batches},
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=stream, callbacks=[FaultCallback()])
    return f"{resumable(trainer, save_every=1).train().global_step} {compute_digest(model.state_dict())}"


@task(task_config=PyTorch(num_workers=1))
def load_best_model() -> str:
    import transformers

    transformers.set_seed(0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
    model = make_language_model(16)
    arguments = transformers.TrainingArguments(
        str(output_folder()),
        max_steps=8,
        learning_rate=0.05,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = resumable(transformers.Trainer(model, arguments, train_dataset=rows[:16], eval_dataset=rows[16:]))
    trainer.train()
    return all_gather_json([trainer.state.best_global_step, compute_digest(model.state_dict())])
