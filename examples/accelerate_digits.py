"""Train a digit classifier with accelerate and gradient accumulation. It resumes at the exact next batch.

pyflyte run examples/accelerate_digits.py accelerate_digits --epochs 5
"""

import torch
from accelerate import Accelerator
from flytekit import Resources, task
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from flytekitplugins.pytorch import PyTorch
from flytekitplugins.pytorch.checkpoint import Checkpoints


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=2), retries=2, requests=Resources(cpu="2", mem="2Gi"))
def accelerate_digits(epochs: int = 5) -> float:
    accelerator = Accelerator(gradient_accumulation_steps=2)
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    loader = DataLoader(TensorDataset(images, labels), batch_size=16, shuffle=True)
    model = torch.nn.Linear(64, 10)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.03), loader)
    with Checkpoints(model, optimizer) as checkpoints:
        for _, (batch_images, batch_labels) in checkpoints.steps(loader, epochs=epochs):
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.cross_entropy(model(batch_images), batch_labels))
                optimizer.step()
                optimizer.zero_grad()
    predictions = accelerator.unwrap_model(model)(images.to(accelerator.device)).argmax(1).cpu()
    return (predictions == labels).float().mean().item()
