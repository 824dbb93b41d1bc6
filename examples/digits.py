"""Train a classifier on scikit-learn's handwritten digits with DDP, on two nodes of two ranks.

pyflyte run examples/digits.py digits --epochs 20
"""

import torch
import torch.distributed as dist
from flytekit import Resources, task, workflow
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flytekitplugins.pytorch import PyTorch, process_group

TRAINING_SAMPLES = 1440
GLOBAL_BATCH = 96


def load_data() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


@task(task_config=PyTorch(num_workers=1, nproc_per_node=2), requests=Resources(cpu="2", mem="2Gi"))
def train(epochs: int) -> torch.Tensor:
    with process_group() as world:
        if GLOBAL_BATCH % world.world_size:
            raise ValueError(f"A batch of {GLOBAL_BATCH} does not divide among {world.world_size} ranks.")
        images, labels = (tensor.to(world.device) for tensor in load_data())
        model = DistributedDataParallel(make_model().to(world.device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
        for epoch in range(epochs):
            # Every rank draws the same batches and takes its share, so the result does not depend on the shape.
            order = torch.randperm(TRAINING_SAMPLES, generator=torch.Generator().manual_seed(epoch))
            total = torch.zeros((), device=world.device)
            for batch in order.split(GLOBAL_BATCH):
                share = batch[world.rank :: world.world_size]
                loss = nn.functional.cross_entropy(model(images[share]), labels[share])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach() * len(share)
            dist.all_reduce(total)
            if world.rank == 0:
                print(f"epoch {epoch + 1}/{epochs} on {world.shape}: loss {total / TRAINING_SAMPLES:.4f}")
        return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


@task(requests=Resources(mem="1Gi"))
def evaluate(weights: torch.Tensor) -> float:
    images, labels = (tensor[TRAINING_SAMPLES:] for tensor in load_data())
    model = make_model()
    nn.utils.vector_to_parameters(weights.cpu(), model.parameters())
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"accuracy on {len(labels)} held-out digits: {accuracy:.1%}")
    return accuracy


@workflow
def digits(epochs: int = 20) -> float:
    return evaluate(weights=train(epochs=epochs))
