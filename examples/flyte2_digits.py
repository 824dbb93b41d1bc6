"""Train a classifier on Flyte 2, on two nodes. The training resumes after a preemption or a crash.

flyte run --local examples/flyte2_digits.py digits --epochs 5
"""

import os

import flyte
import torch
from flyte.io import File
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from flytekitplugins.pytorch import log_metrics, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints, load_weights
from flytekitplugins.pytorch.flyte2 import PyTorch

TRAINING_SAMPLES = 1440
IMAGE = os.environ.get("IMAGE", "pytorch-examples:latest")  # A local run does not use it.

trainers = flyte.TaskEnvironment(
    "trainers",
    image=IMAGE,
    resources=flyte.Resources(cpu=2, memory="2Gi"),
    plugin_config=PyTorch(num_workers=1, max_restarts=2),
)
drivers = flyte.TaskEnvironment("drivers", image=IMAGE, resources=flyte.Resources(memory="2Gi"), depends_on=[trainers])


def load_data() -> TensorDataset:
    images, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


@trainers.task(report=True, retries=1)
def train(epochs: int) -> File:
    with process_group() as world:
        data = TensorDataset(*load_data()[:TRAINING_SAMPLES])
        loader = DataLoader(data, batch_size=24, sampler=DistributedSampler(data))
        model = nn.parallel.DistributedDataParallel(make_model().to(world.device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
        with Checkpoints(model, optimizer) as checkpoints:
            for _, (images, labels) in checkpoints.steps(loader, epochs=epochs):
                loss = nn.functional.cross_entropy(model(images.to(world.device)), labels.to(world.device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                log_metrics({"loss": loss})
            return checkpoints.export()


@drivers.task
def digits(epochs: int = 5) -> float:
    load_weights(model := make_model(), train(epochs))
    images, labels = load_data()[TRAINING_SAMPLES:]
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"accuracy on {len(labels)} held-out digits: {accuracy:.1%}")
    return accuracy
