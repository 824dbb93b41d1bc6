"""Trainings for `FLYTE_PYTORCH_VERIFY_RESUME`. Each `flaw` keeps some state outside the checkpoint."""

import time

import torch
from flytekit import FlyteFile, task
from torch import nn

from flytekitplugins.pytorch import PyTorch, output_folder, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints


@task(task_config=PyTorch())
def train(flaw: str = "", directory: str = "") -> tuple[dict[str, float], FlyteFile]:
    with process_group() as world:
        torch.manual_seed(time.time_ns() if flaw == "unseeded" else world.rank)
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        totals, local_count = {"count": 0}, 0
        with Checkpoints(model, optimizer, extras={"totals": totals}, folder=directory or None) as checkpoints:
            for _, batch in checkpoints.steps(list(torch.rand(8, 1))):
                totals["count"], local_count = totals["count"] + 1, local_count + 1
                optimizer.zero_grad()
                (model(batch).square() / (local_count if flaw == "weights" else 1)).backward()
                optimizer.step()
                if flaw == "early stop" and local_count == 6:
                    break
            if world.rank == world.world_size - 1:
                torch.save({"count": local_count if flaw == "file" else totals["count"]}, output_folder() / "counts.pt")
            count = local_count if flaw == "output" else totals["count"]
            return {"count": float(count), "time": time.time() * (flaw in ("time", "output"))}, checkpoints.export()


@task(task_config=PyTorch())
def train_in_own_loop(pretrained: str) -> float:
    model = nn.Linear(1, 1)
    Checkpoints(model, folder=pretrained).load(required=True)
    checkpoints = Checkpoints(model)
    for step in range(checkpoints.load() + 1, 7):
        model.bias.data += 1
        if step % 2 == 0:
            checkpoints.save(step, wait=False)
    return model.bias.item()
