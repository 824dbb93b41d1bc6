"""Lightning trainings for `differential`: one for each callback and argument, and the hooks that people write."""

import collections
import copy
import itertools
import time

import lightning
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

from flytekitplugins.pytorch import get_world, lightning_args, output_folder

from .differential import drop_volatile_values, hash_weights, record_event

SETTINGS = {"scale": 1.0}


class Rows(Dataset):
    def __init__(self, row_count):
        self.rows = torch.randn(row_count * get_world().world_size, 4, generator=torch.Generator().manual_seed(1))
        self.scale, self.transform = 1.0, torch.clone

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index, self.transform(self.rows[index]) * self.scale


class Stream(IterableDataset):
    def __iter__(self):
        return itertools.islice(Rows(16), get_world().rank, None, get_world().world_size)


class Model(lightning.LightningModule):
    def __init__(self, lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2))
        self.head, self.criterion = torch.nn.Linear(8, 1), torch.nn.MSELoss()
        self.error, self.weight, self.batch_size = torchmetrics.MeanAbsoluteError(), 1.0, 4

    def train_dataloader(self):
        return DataLoader(Rows(16), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(8), 4)

    def forward(self, rows):
        return self.head(self.backbone(rows))[:, 0]

    def compute_loss(self, rows):
        self.error(predictions := self(rows), rows[:, 0])
        return self.criterion(predictions, rows[:, 0]) * self.weight * SETTINGS["scale"]

    def training_step(self, batch, index):
        loss = self.compute_loss(batch[1])
        rates = [group["lr"] for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        record_event("step", self.current_epoch, self.global_step, index, batch[0], rates, loss)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=4)
        if index == 0:
            self.log("first", loss, on_step=False, on_epoch=True, reduce_fx=max)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        score = (self(batch[1]) - batch[1][:, 0]).abs().mean()
        record_event("validation", self.global_step, index, score)
        self.log("score", score, batch_size=4, sync_dist=True)

    def make_optimizer(self):
        return torch.optim.Adam([item for item in self.parameters() if item.requires_grad], self.hparams.lr)

    def configure_optimizers(self):
        optimizer = self.make_optimizer()
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.8)]


def extend_model(**methods):
    return {"model": type("Model", (Model,), methods)}


def use_callbacks(*items, **options):
    return {"callbacks": list(items), **options}


def at_epoch_start(hook):
    return use_callbacks(callbacks.LambdaCallback(on_train_epoch_start=hook))


def use_plateau_scheduler(monitor):
    def configure_optimizers(self):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer := self.make_optimizer(), patience=0, threshold=0.3)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor}}

    return extend_model(configure_optimizers=configure_optimizers)


class SlowCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.01)
        super().save_checkpoint(*args, **kwargs)


class GradualUnfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone, train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch in (1, 2):
            self.unfreeze_and_add_param_group(pl_module.backbone[2 - epoch], optimizer)


class PredictionWriter(callbacks.BasePredictionWriter):
    pass


def make_pruning(**options):
    return callbacks.ModelPruning("l1_unstructured", amount=0.2, **options)


# By class name. Text after a colon names a variant.
CALLBACKS = {
    "BackboneFinetuning": lambda: use_callbacks(callbacks.BackboneFinetuning(1)),
    "BaseFinetuning": lambda: use_callbacks(GradualUnfreezing(), strategy="auto"),
    "BasePredictionWriter": lambda: use_callbacks(PredictionWriter()),
    "Callback": lambda: use_callbacks(callbacks.Callback()),
    "Checkpoint": lambda: use_callbacks(callbacks.Checkpoint(), enable_checkpointing=True),
    "DeviceStatsMonitor": lambda: use_callbacks(callbacks.DeviceStatsMonitor()),
    "EMAWeightAveraging": lambda: use_callbacks(callbacks.EMAWeightAveraging(decay=0.5)),
    "EarlyStopping": lambda: use_callbacks(callbacks.EarlyStopping("score", 10.0, patience=2), max_epochs=5),
    "GradientAccumulationScheduler": lambda: use_callbacks(callbacks.GradientAccumulationScheduler({0: 2, 2: 3})),
    "LambdaCallback": lambda: at_epoch_start(lambda trainer, _: record_event("epoch", trainer.current_epoch)),
    "LearningRateMonitor": lambda: use_callbacks(callbacks.LearningRateMonitor(log_momentum=True)),
    "ModelCheckpoint": lambda: use_callbacks(
        callbacks.ModelCheckpoint(monitor="score", save_top_k=2, save_last=True), enable_checkpointing=True
    ),
    "ModelCheckpoint: steps": lambda: use_callbacks(
        callbacks.ModelCheckpoint(every_n_train_steps=3), enable_checkpointing=True
    ),
    "ModelPruning": lambda: use_callbacks(make_pruning()),
    "ModelPruning: masks stay": lambda: use_callbacks(
        make_pruning(make_pruning_permanent=False, use_lottery_ticket_hypothesis=False, use_global_unstructured=False)
    ),
    "ModelSummary": lambda: use_callbacks(callbacks.ModelSummary()),
    "OnExceptionCheckpoint": lambda: use_callbacks(
        callbacks.OnExceptionCheckpoint(output_folder()), enable_checkpointing=True
    ),
    "ProgressBar": lambda: use_callbacks(
        type("Bar", (callbacks.ProgressBar,), {"enable": id, "disable": lambda _: None})(), enable_progress_bar=True
    ),
    "RichModelSummary": lambda: use_callbacks(callbacks.RichModelSummary()),
    "RichProgressBar": lambda: use_callbacks(callbacks.RichProgressBar(), enable_progress_bar=True),
    "SpikeDetection": lambda: use_callbacks(callbacks.SpikeDetection(rtol=100, exclude_batches_path="unused.json")),
    "StochasticWeightAveraging": lambda: use_callbacks(callbacks.StochasticWeightAveraging(0.01, 2, 2)),
    "TQDMProgressBar": lambda: use_callbacks(callbacks.TQDMProgressBar(), enable_progress_bar=True),
    "ThroughputMonitor": lambda: use_callbacks(callbacks.ThroughputMonitor(lambda batch: len(batch[0]))),
    "Timer": lambda: use_callbacks(callbacks.Timer("01:00:00:00")),
    "WeightAveraging": lambda: use_callbacks(callbacks.WeightAveraging()),
}
REFUSED_CALLBACKS = {"BatchSizeFinder": callbacks.BatchSizeFinder, "LearningRateFinder": callbacks.LearningRateFinder}

# By the name of the Trainer's argument.
ARGUMENTS = {
    "accumulate_grad_batches": lambda: {"accumulate_grad_batches": 3, "max_epochs": 5},
    "barebones": lambda: {"barebones": True, "logger": False, "log_every_n_steps": 0},
    "benchmark": lambda: {"benchmark": True},
    "check_val_every_n_epoch": lambda: {"check_val_every_n_epoch": 2},
    "check_val_every_n_epoch: steps": lambda: {"check_val_every_n_epoch": None, "val_check_interval": 3},
    "detect_anomaly": lambda: {"detect_anomaly": True},
    "deterministic": lambda: {"deterministic": "warn"},
    "enable_autolog_hparams": lambda: {"enable_autolog_hparams": False},
    "enable_checkpointing": lambda: {"enable_checkpointing": True},
    "enable_model_summary": lambda: {"enable_model_summary": True},
    "enable_progress_bar": lambda: {"enable_progress_bar": True},
    "fast_dev_run": lambda: {"fast_dev_run": 3},
    "gradient_clip_algorithm": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "gradient_clip_val": lambda: {"gradient_clip_val": 0.1},
    "inference_mode": lambda: {"inference_mode": False},
    "limit_train_batches": lambda: {"limit_train_batches": 3},
    "limit_train_batches: fraction": lambda: {"limit_train_batches": 0.5, "max_epochs": 5},
    "limit_val_batches": lambda: {"limit_val_batches": 1},
    "limit_val_batches: none": lambda: {"limit_val_batches": 0},
    "log_every_n_steps": lambda: {"log_every_n_steps": 3},
    "logger": lambda: {"logger": False},
    "max_epochs": lambda: {"max_epochs": 2},
    "max_steps": lambda: {"max_steps": 10, "max_epochs": None},
    "max_steps: whole epochs": lambda: {"max_steps": 12, "max_epochs": -1},
    "max_time": lambda: {"max_time": {"hours": 1}},
    "min_epochs": lambda: use_callbacks(callbacks.EarlyStopping("score", 10.0, patience=0), min_epochs=3, max_epochs=5),
    "min_steps": lambda: use_callbacks(callbacks.EarlyStopping("score", 10.0, patience=0), min_steps=11, max_epochs=5),
    "num_sanity_val_steps": lambda: {"num_sanity_val_steps": -1},
    "overfit_batches": lambda: {"overfit_batches": 3},
    "plugins": lambda: {"plugins": [AsyncCheckpointIO(SlowCheckpointIO())], "enable_checkpointing": True},
    "precision": lambda: {"precision": "bf16-mixed"},
    "precision: double": lambda: {"precision": "64-true"},
    "precision: half": lambda: {"precision": "bf16-true"},
    "profiler": lambda: {"profiler": "simple"},
    "reload_dataloaders_every_n_epochs": lambda: (
        extend_model(train_dataloader=lambda self: DataLoader(Rows(16 + 4 * self.current_epoch), 4, shuffle=True))
        | {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}
    ),
    "strategy": lambda: {"strategy": "ddp_find_unused_parameters_true"},
    "use_distributed_sampler": lambda: {"use_distributed_sampler": False, "same_samples": True},
    "val_check_interval": lambda: {"val_check_interval": 2},
    "val_check_interval: fraction": lambda: {"val_check_interval": 0.75},
}
UNVARIED_ARGUMENTS = {
    *("accelerator", "devices", "num_nodes"),  # `lightning_args` sets them.
    *("callbacks", "default_root_dir"),  # Other entries set them.
    *("limit_predict_batches", "limit_test_batches", "model_registry"),  # They do not affect `fit`.
    "sync_batchnorm",  # It needs a GPU.
}


class Meter:
    def __init__(self):
        self.total, self.recent = 0.0, collections.deque(maxlen=3)


class ModelWithAttributes(Model):
    """It collects outputs as Lightning's documentation shows, and keeps other state without a `state_dict`."""

    def __init__(self):
        super().__init__()
        self.outputs, self.meter, self.generator = [], Meter(), np.random.default_rng(0)
        self.counts, self.bank = collections.defaultdict(lambda: collections.defaultdict(int)), torch.zeros(20_000)
        self.recurrent = torch.nn.LSTM(4, 4)

    def compute_loss(self, rows):
        loss = super().compute_loss(self.recurrent(rows)[0]) * self.generator.random()
        self.outputs.append(loss)
        self.meter.total += loss.item()
        self.meter.recent.append(loss.item())
        self.counts[self.current_epoch][self.global_step % 3] += 1
        self.bank.data[self.global_step + 1] = loss.item()
        record_event("state", self.meter.total, list(self.meter.recent), self.counts, self.bank.sum())
        return loss

    def on_train_epoch_end(self):
        self.weight *= 1 + torch.stack(self.outputs).mean().item()
        self.outputs.clear()


class ModelWithAnchor(Model):
    def on_train_start(self):
        self.anchor = self.head.weight.detach().clone()
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def compute_loss(self, rows):
        distance = 2 * self.head.weight - self.anchor - self.teacher.weight
        return super().compute_loss(rows) + distance.square().sum()


class MovingAverage(callbacks.Callback):
    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.head)

    def on_train_batch_end(self, trainer, module, *_):
        self.average.weight.data.lerp_(module.head.weight.data, 0.3)

    def on_train_end(self, trainer, module):
        module.head.load_state_dict(self.average.state_dict())


class LazyResource(callbacks.Callback):
    is_ready = False

    def on_train_batch_start(self, *_):
        if not self.is_ready:
            self.is_ready, self.numbers = True, itertools.repeat(1)
        record_event("number", next(self.numbers))


class ManualModel(Model):
    """The second optimizer accumulates its gradients over two batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers()[: 1 + index % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.02) for part in (self.backbone, self.head)]


class ModelWithoutStoredBackbone(Model):
    def __init__(self):
        super().__init__()
        self.backbone[0].requires_grad_(False)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["backbone.0.weight"]


def decay_everything(trainer, model):
    trainer.optimizers[0].param_groups[0]["lr"] *= 0.7
    model.backbone[2].p *= 1.2
    model.head.weight.data += torch.randn(8) / 10
    model.backbone[1].train(trainer.current_epoch != 1)
    model.weight += trainer.callback_metrics["score"].item() if trainer.current_epoch else 0


def switch_objects(trainer, model):
    if trainer.current_epoch == 1:
        model.criterion, model.head = torch.nn.L1Loss(), torch.nn.Linear(8, 3)
        trainer.optimizers = [torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)]
        trainer.lr_scheduler_configs[0].scheduler = lr_scheduler.StepLR(trainer.optimizers[0], 1, 0.5)


def change_data(trainer, _):
    dataset = trainer.train_dataloader.dataset
    dataset.scale += 0.5
    dataset.rows[:, 1] = trainer.lightning_module.head.weight.detach().mean()
    if trainer.current_epoch == 1:
        dataset.transform = torch.tanh


def add_backbone(trainer, model, is_due):
    if is_due:
        trainer.optimizers[0].add_param_group({"params": model.backbone.parameters(), "lr": 0.001})


TRAINS_HEAD = extend_model(configure_optimizers=lambda self: torch.optim.Adam(self.head.parameters()))

HOOKS = {
    "attributes": lambda: {"model": ModelWithAttributes},
    "anchor": lambda: {"model": ModelWithAnchor},
    "moving average": lambda: use_callbacks(MovingAverage()),
    "lazy resource": lambda: use_callbacks(LazyResource()),
    "cumulative changes": lambda: at_epoch_start(decay_everything),
    "replaced objects": lambda: at_epoch_start(switch_objects),
    "global variable": lambda: at_epoch_start(lambda trainer, _: SETTINGS.update(scale=1 + trainer.current_epoch)),
    "curriculum": lambda: at_epoch_start(change_data),
    "curriculum at the end": lambda: extend_model(
        on_train_epoch_end=lambda self: setattr(self.trainer.train_dataloader.dataset, "scale", self.current_epoch + 2)
    ),
    "growing batches": lambda: (
        extend_model(on_train_epoch_end=lambda self: setattr(self, "batch_size", self.batch_size + 2))
        | {"reload_dataloaders_every_n_epochs": 1}
    ),
    "added group": lambda: (
        TRAINS_HEAD | at_epoch_start(lambda trainer, model: add_backbone(trainer, model, trainer.current_epoch == 1))
    ),
    "group added in an epoch": lambda: (
        TRAINS_HEAD
        | use_callbacks(
            callbacks.LambdaCallback(
                on_train_batch_end=lambda trainer, model, *_: add_backbone(trainer, model, trainer.global_step == 3)
            )
        )
    ),
    "skipped batches": lambda: extend_model(on_train_batch_start=lambda self, _, index: -1 if index == 3 else None),
    "manual optimization": lambda: {"model": ManualModel},
    "stripped checkpoint": lambda: {"model": ModelWithoutStoredBackbone},
    "partitioned optimizer": lambda: extend_model(
        make_optimizer=lambda self: ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.02)
    ),
    "logged metric": lambda: use_plateau_scheduler("loss_epoch"),
    "metric module": lambda: use_plateau_scheduler("error"),
    "validation metric": lambda: use_plateau_scheduler("score"),
    "stream": lambda: extend_model(train_dataloader=lambda _: DataLoader(Stream(), 4)),
    "validation workers": lambda: extend_model(
        val_dataloader=lambda _: DataLoader(
            Rows(8), 4, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )
    ),
    "tuner": lambda: {"tunes": True},
}
CONFIGURATIONS = CALLBACKS | ARGUMENTS | HOOKS


def train(name, wrap):
    lightning.seed_everything(0, verbose=False)
    SETTINGS["scale"] = 1.0
    flags = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_epochs": 3, "log_every_n_steps": 1, "logger": CSVLogger(output_folder()), **flags}
    options |= CONFIGURATIONS[name]() if name in CONFIGURATIONS else use_callbacks(REFUSED_CALLBACKS[name]())
    model, tunes, same_samples = options.pop("model", Model)(), options.pop("tunes", 0), options.pop("same_samples", 0)
    trainer = lightning.Trainer(**lightning_args(), default_root_dir=output_folder(), **options)
    wrap(trainer, same_samples=bool(same_samples))
    try:
        if tunes:
            Tuner(trainer).lr_find(model, num_training=20, early_stop_threshold=None)
        trainer.fit(model)
    finally:
        torch.use_deterministic_algorithms(False)
    return {
        "progress": [trainer.global_step, trainer.current_epoch],
        "rates": [group["lr"] for group in trainer.optimizers[0].param_groups],
        "metrics": drop_volatile_values({name: value.item() for name, value in trainer.callback_metrics.items()}),
        "weights": hash_weights(model.state_dict()),
    }
