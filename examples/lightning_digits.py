"""Train on the digits with Lightning. The shape is stated once, in the task's config.

pyflyte run examples/lightning_digits.py train --epochs 10
"""

import lightning
import torch
from digits import GLOBAL_BATCH, TRAINING_SAMPLES, load_data, make_model
from flytekit import Resources, task
from torch.utils.data import DataLoader, TensorDataset

from flytekitplugins.pytorch import PyTorch, get_world, lightning_args, resumable


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


@task(
    task_config=PyTorch(num_workers=1, nproc_per_node=2, max_restarts=2),
    retries=2,
    requests=Resources(cpu="2", mem="2Gi"),
)
def train(epochs: int = 10) -> float:
    images, labels = load_data()
    data = TensorDataset(images[:TRAINING_SAMPLES], labels[:TRAINING_SAMPLES])
    model = Classifier()
    trainer = lightning.Trainer(**lightning_args(), max_epochs=epochs, logger=False, enable_checkpointing=False)
    resumable(trainer).fit(model, DataLoader(data, batch_size=GLOBAL_BATCH // get_world().world_size))
    predictions = model.cpu().net(images[TRAINING_SAMPLES:]).argmax(1)
    return (predictions == labels[TRAINING_SAMPLES:]).float().mean().item()
