from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from flytekit import current_context, task
from lightning.pytorch.plugins.environments import KubeflowEnvironment
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, TensorDataset

from flytekitplugins.pytorch import PyTorch, get_world, lightning_args, one_model_per_rank, process_group

from .common import all_gather_json, write_marker

IS_RANK_ZERO_AT_IMPORT = rank_zero_only(lambda: True)()
SAMPLES, GLOBAL_BATCH = 32, 8
TRAINER_OPTIONS = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "max_epochs": 1}


def make_loader():
    torch.manual_seed(0)
    data = TensorDataset(torch.arange(SAMPLES), torch.randn(SAMPLES, 3), torch.randn(SAMPLES, 1))
    # Each rank gets an unshuffled slice of one global batch, so every topology takes the same steps.
    world = get_world()
    sampler = torch.utils.data.DistributedSampler(data, world.world_size, world.rank, shuffle=False)
    return DataLoader(data, GLOBAL_BATCH // world.world_size, sampler=sampler)


class Model(lightning.LightningModule):
    def __init__(self, directory=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.seen_samples, self.directory = torch.nn.Linear(3, 1), [], directory

    def forward(self, batch):
        if self.directory:
            write_marker(self.directory, "stepped")
        self.seen_samples += batch[0].tolist()
        return torch.nn.functional.mse_loss(self.net(batch[1]), batch[2])

    def training_step(self, batch):
        return self(batch)

    def test_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@task(task_config=PyTorch())
def train_with_lightning() -> str:
    """Train three models: with a Trainer, with a Trainer that adds its own sampler, and with Fabric."""
    trainer_model, fabric_model, sampled_model = Model(), Model(), Model()
    lightning.Trainer(**lightning_args(), **TRAINER_OPTIONS).fit(trainer_model, make_loader())
    lightning.Trainer(**lightning_args(), **TRAINER_OPTIONS).fit(sampled_model, DataLoader(make_loader().dataset, 2))

    fabric = lightning.Fabric(**lightning_args())
    fabric.launch()
    model, optimizer = fabric.setup(fabric_model, fabric_model.configure_optimizers())
    for batch in make_loader():
        optimizer.zero_grad()
        fabric.backward(model(batch))
        optimizer.step()

    report = {
        "seen_samples": sampled_model.seen_samples,
        "trainer": trainer_model.net.weight.flatten().tolist(),
        "fabric": fabric_model.net.weight.flatten().tolist(),
        "zero": [IS_RANK_ZERO_AT_IMPORT, rank_zero_only(lambda: True)()],
    }
    with process_group():
        gathered_json = all_gather_json(report)
    if get_world().rank == 0:
        lightning.Trainer(devices=1, **TRAINER_OPTIONS).test(trainer_model, make_loader(), verbose=False)
    return gathered_json


@task(task_config=PyTorch())
def fit_with_setup(style: str, directory: str) -> int:
    model = Model(directory)
    options = {
        "bare": {},
        "one node": {"devices": 2},
        "flat": {"devices": 1, "num_nodes": 4},
        "spawn": {**lightning_args(), "strategy": "ddp_spawn"},
        "kubeflow": {**lightning_args(), "plugins": [KubeflowEnvironment()]},
    }
    if style == "bare fabric":
        lightning.Fabric()
    elif style == "wrong fabric":
        lightning.Fabric(devices=2)
    elif style == "old package":
        import pytorch_lightning

        pytorch_lightning.Trainer(**TRAINER_OPTIONS).fit(
            type("Old", (pytorch_lightning.LightningModule,), MINIMAL_MODULE_METHODS)(), make_loader()
        )
    elif style.startswith("unreadable"):
        constructor = lightning.Trainer.__init__.__wrapped__
        constructor.__code__ = constructor.__code__.replace(co_name="build")
        lightning.Trainer(**({} if "bare" in style else lightning_args()), **TRAINER_OPTIONS).fit(model, make_loader())
    elif style == "one model per rank":
        with one_model_per_rank():
            lightning.Trainer(**TRAINER_OPTIONS).fit(model, make_loader())
    else:
        lightning.Trainer(**options[style], **TRAINER_OPTIONS).fit(model, make_loader())
    return dist.get_world_size() if dist.is_initialized() else 0


@task(task_config=PyTorch())
def fit_until_stopped(directory: str) -> None:
    class MarkerCallback(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 6:
                write_marker(directory, "training")

        def on_exception(self, trainer, module, exception):
            write_marker(directory, "stopped", type(exception).__name__)

    for epochs in (1, -1):  # Lightning installs its SIGTERM handler again in each `fit`.
        options = TRAINER_OPTIONS | {"max_epochs": epochs, "enable_progress_bar": False}
        lightning.Trainer(**lightning_args(), **options, callbacks=[MarkerCallback()]).fit(Model(), make_loader())


@task(task_config=PyTorch())
def resume_from_local_disk() -> None:
    for epochs in (1, 2):
        checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
            current_context().working_directory, save_last=True
        )
        options = TRAINER_OPTIONS | {
            "max_epochs": epochs,
            "enable_checkpointing": True,
            "callbacks": [checkpoint_callback],
        }
        checkpoint_path = Path(current_context().working_directory, "last.ckpt")
        trainer = lightning.Trainer(**lightning_args(), **options)
        trainer.fit(Model(), make_loader(), ckpt_path=checkpoint_path if checkpoint_path.exists() else None)


MINIMAL_MODULE_METHODS = {"training_step": lambda self, batch: None, "configure_optimizers": lambda self: None}
