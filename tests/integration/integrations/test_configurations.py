"""What `resumable` refuses, omits or repairs. The matrix tests compare whole trainings."""

import copy
from unittest import mock

import datasets
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from tasks.differential import InterruptionError, hash_weights
from tasks.transformers_configurations import BEST, make_language_model, make_rows, make_small_config
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins.pytorch import resumable
from flytekitplugins.pytorch.checkpoint import Checkpoints, load_weights
from flytekitplugins.pytorch.checkpoint.manager import CheckpointManager
from flytekitplugins.pytorch.integrations.overrides import override_attributes

pytestmark = pytest.mark.filterwarnings("ignore")


def interrupt_after(last_step):
    save = CheckpointManager.save

    def save_and_interrupt(manager, step, write, *_):
        save(manager, step, write, wait=True)
        if step == last_step:
            raise InterruptionError

    return mock.patch.object(CheckpointManager, "save", save_and_interrupt)


def run_until(last_step, train):
    with interrupt_after(last_step), pytest.raises(InterruptionError):
        train()


class Regressor(lightning.LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.net, self.criterion = torch.nn.Linear(4, width), torch.nn.MSELoss()

    def training_step(self, rows):
        return self.criterion(self.net(rows), torch.ones(()))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(directory, model=None, callback=None, **options):
    flags = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer, model = lightning.Trainer(max_steps=6, callbacks=callback, **flags), model or Regressor()
    resumable(trainer, 1, folder=directory, **options).fit(model, DataLoader(torch.ones(8, 4)))
    return model


def test_lightning_weights_are_stored_once_and_open_without_lightning(tmp_path):
    model = fit(tmp_path, Regressor(width=50_000))
    latest_size = max(file.stat().st_size for file in tmp_path.rglob("rank-0.bin"))
    state_size = 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert latest_size < state_size * 1.1
    load_weights(loaded := Regressor(width=50_000), tmp_path)
    assert hash_weights(loaded.state_dict()) == hash_weights(model.state_dict())


def test_lightning_falls_back_from_a_corrupt_checkpoint(tmp_path, caplog):
    run_until(3, lambda: fit(tmp_path))
    latest = max(tmp_path.rglob("rank-0.bin"))
    latest.write_bytes(bytes(len(data := latest.read_bytes()) // 2) + data[len(data) // 2 :])
    fit(tmp_path)
    assert "Resuming from step 2" in caplog.text


def test_lightning_rejects_another_model(tmp_path):
    run_until(3, lambda: fit(tmp_path))
    with pytest.raises(ValueError, match="does not fit the model in net.bias, net.weight"):
        fit(tmp_path, Regressor(width=5))


def replace_criterion(trainer, model, *_):
    if trainer.global_step == 1:
        model.criterion = torch.nn.L1Loss()


class LateAverage(lightning.Callback):
    average = None

    def on_train_batch_end(self, trainer, model, *_):
        self.average = self.average or copy.deepcopy(model.net)
        self.average.weight.data.lerp_(model.net.weight.data, 0.1)


@pytest.mark.parametrize(
    ("make_callback", "message"),
    [
        (lambda: LambdaCallback(on_train_batch_end=replace_criterion), "model.criterion is MSELoss, and was L1Loss"),
        (LateAverage, "LateAverage#1.average does not exist"),
    ],
)
def test_object_that_a_batch_hook_has_created_fails_the_resume(tmp_path, make_callback, message):
    run_until(3, lambda: fit(tmp_path, callback=make_callback()))
    with pytest.raises(ValueError, match=rf"{message}.*accept_changes=\['attributes'\]"):
        fit(tmp_path, callback=make_callback())
    assert fit(tmp_path, callback=make_callback(), accept_changes=["attributes"]).global_step == 6


def make_trainer(directory, model, rows, **options):
    options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "learning_rate": 0.01} | options
    arguments = transformers.TrainingArguments(str(directory), per_device_train_batch_size=2, **options)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=make_rows(2))


def test_adapter_checkpoint_omits_the_frozen_base(tmp_path):
    def train(seed):
        transformers.set_seed(seed)
        trainer = make_trainer(tmp_path, make_language_model(is_adapter=True), make_rows(), max_steps=1)
        resumable(trainer, folder=tmp_path / "run").train()

    train(0)
    skipped = load_weights(make_language_model(is_adapter=True), tmp_path / "run")
    assert any("lm_head" in key for key in skipped.missing_keys)
    assert not any("lora" in key or "embed" in key for key in skipped.missing_keys)
    with pytest.raises(ValueError, match="the state is not what it was at the save"):
        train(1)


def test_trainers_own_checkpoint_loads_with_its_converted_keys(tmp_path):
    def train(name, checkpoint=None, **options):
        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(make_small_config("mixtral"))
        trainer = make_trainer(tmp_path / name, model, make_rows(), lr_scheduler_type="constant", **options)
        trainer.compute_metrics = lambda _: {"order": -trainer.state.global_step}
        resumable(trainer, name=name, folder=tmp_path / "runs").train(checkpoint)
        return hash_weights(model.state_dict())

    assert train("best", max_steps=6, **BEST, metric_for_best_model="order") == train("short", max_steps=3)
    assert train("continued", str(tmp_path / "best/checkpoint-3"), max_steps=5) == train("long", max_steps=5)


def make_stream(read_rows, row_count=200):
    stream = datasets.Dataset.from_list(make_rows(row_count)).to_iterable_dataset(num_shards=2)
    return stream.map(lambda row: read_rows.append(row) or row)


@pytest.mark.parametrize("dispatch_batches", [False, True])
def test_datasets_stream_does_not_read_the_skipped_samples(tmp_path, dispatch_batches):
    def train():
        trainer = make_trainer(
            tmp_path,
            make_language_model(),
            make_stream(read_rows),
            max_steps=61,
            accelerator_config={"dispatch_batches": dispatch_batches},
        )
        resumable(trainer, 60, folder=tmp_path / "run").train()

    read_rows = []
    run_until(60, train)
    read_rows.clear()
    train()
    assert 0 < len(read_rows) <= 12


@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_datasets_stream_in_extras_yields_each_sample_once(tmp_path, loader_class, is_shuffled):
    def train():
        stream = datasets.Dataset.from_dict({"index": range(20)}).to_iterable_dataset(num_shards=2)
        loader = loader_class(stream.shuffle(0, buffer_size=6) if is_shuffled else stream, 2)
        extras = {"data": loader if loader_class is StatefulDataLoader else loader.dataset, "seen": []}
        for _, batch in Checkpoints(torch.nn.Linear(1, 1), extras=extras, folder=tmp_path).steps(loader, save_every=1):
            extras["seen"] += batch["index"].tolist()
        return extras["seen"]

    run_until(5, train)
    assert sorted(train()) == list(range(20))


def test_shuffled_stream_in_extras_is_refused_without_a_loop(tmp_path):
    stream = datasets.Dataset.from_dict({"index": range(20)}).to_iterable_dataset().shuffle(0)
    checkpoints = Checkpoints(torch.nn.Linear(1, 1), extras={"data": StatefulDataLoader(stream)}, folder=tmp_path)
    with pytest.raises(ValueError, match=r"extras\['data'\] omits its shuffle buffer.*`Checkpoints.steps`"):
        checkpoints.save(1)


def test_missing_hook_names_the_tested_versions():
    with (
        pytest.raises(RuntimeError, match="needs Exception.run, .* tested with"),
        override_attributes(Exception(), run=1),
    ):
        pass
