"""How long a save stalls a Trainer of two ranks: by `resumable`, and the framework's own to a local disk."""

import itertools
import os
import statistics
import sys
import tempfile
import time

import torch
from contenders import report_figures
from flytekit import task
from torch.optim.optimizer import register_optimizer_step_post_hook

from flytekitplugins.pytorch import PyTorch, lightning_args, process_group, resumable

EVERY, SAVES = 8, 7


def add_weights(model, megabytes):
    """Most are frozen, so that all steps take the same time."""
    model.net, model.frozen = torch.nn.Linear(8, 1), torch.nn.ParameterList()
    model.frozen.extend(torch.nn.Parameter(torch.rand(megabytes * 250_000 // 24), False) for _ in range(24))
    return model


def compute_loss(model, batch):
    # Time for an upload to end before the next.
    time.sleep(0.02 + sum(parameter.nbytes for parameter in model.frozen) / 2e9)
    return model.net(batch).square().mean()


def train_with_lightning(megabytes, directory, uses_plugin):
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return compute_loss(self, batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.net.parameters())

    callbacks = (
        [] if uses_plugin else [lightning.pytorch.callbacks.ModelCheckpoint(directory, every_n_train_steps=EVERY)]
    )
    options = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": not uses_plugin,
        "callbacks": callbacks,
    }
    trainer = lightning.Trainer(**lightning_args(), max_steps=EVERY * SAVES + 1, **options)
    loader = torch.utils.data.DataLoader(torch.ones(999, 8))
    (resumable(trainer, EVERY) if uses_plugin else trainer).fit(add_weights(Model(), megabytes), loader)


def train_with_transformers(megabytes, directory, uses_plugin):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def forward(self, x):
            return {"loss": compute_loss(self, x)}

    saves = {"save_strategy": "no"} if uses_plugin else {"save_steps": EVERY, "save_total_limit": 2}
    args = TrainingArguments(directory, max_steps=EVERY * SAVES + 1, report_to=[], disable_tqdm=True, **saves)
    trainer = Trainer(add_weights(Model(), megabytes), args, train_dataset=[{"x": torch.ones(8)}] * 999)
    (resumable(trainer, EVERY) if uses_plugin else trainer).train()


@task(task_config=PyTorch(nproc_per_node=2))
def measure(framework: str, megabytes: int, directory: str) -> None:
    times = []
    with process_group(), register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter())):
        globals()[f"train_with_{framework}"](megabytes, directory, os.environ["BENCH_CONTENDER"] == "this plugin")
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    report_figures(**{"stall, ms": (statistics.median(gaps[EVERY - 1 :: EVERY]) - statistics.median(gaps)) * 1000})


if __name__ == "__main__":
    measure(framework=sys.argv[1], megabytes=int(sys.argv[2]), directory=tempfile.mkdtemp())
