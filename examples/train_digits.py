"""An ordinary training script, which knows nothing of Flyte. `existing_script.py` runs it as a task.

torchrun --nproc-per-node 4 examples/train_digits.py --epochs 10 --out results
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
    training, held_out = torch.utils.data.random_split(data, [0.8, 0.2])
    sampler = DistributedSampler(training)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
    optimizer = torch.optim.Adam(model.parameters(), options.lr)
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for images, targets in DataLoader(training, batch_size=16, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), targets).backward()
            optimizer.step()

    if dist.get_rank() == 0:
        images, targets = data[held_out.indices]
        accuracy = (model.module(images).argmax(1) == targets).float().mean().item()
        print(f"accuracy: {accuracy:.1%}")
        options.out.mkdir(exist_ok=True)
        (options.out / "accuracy.txt").write_text(str(accuracy))
        torch.save(model.module.state_dict(), options.out / "weights.pt")


if __name__ == "__main__":
    main()
