"""Train with FSDP2 and sharded checkpoints, so that a crash or a preemption costs a few steps.

pyflyte run examples/fsdp_resume.py train --epochs 4
"""

import torch
from digits import GLOBAL_BATCH, TRAINING_SAMPLES, load_data, make_model
from flytekit import Resources, task
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from flytekitplugins.pytorch import PyTorch, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints


@task(
    task_config=PyTorch(num_workers=1, nproc_per_node=2, max_restarts=2, shutdown_grace=60),
    retries=3,
    requests=Resources(cpu="2", mem="2Gi"),
)
def train(epochs: int = 4, save_every: int = 10) -> torch.Tensor:
    with process_group() as world:
        data = TensorDataset(*(tensor[:TRAINING_SAMPLES] for tensor in load_data()))
        loader = DataLoader(data, GLOBAL_BATCH // world.world_size, sampler=DistributedSampler(data))
        model = fully_shard(make_model(), mesh=init_device_mesh(world.device.type, (world.world_size,)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

        with Checkpoints(model, optimizer, extras={"schedule": schedule}) as checkpoints:
            for step, (images, labels) in checkpoints.steps(loader, epochs, save_every):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(images.to(world.device)), labels.to(world.device))
                loss.backward()
                optimizer.step()
                schedule.step()
                if world.rank == 0:
                    print(f"step {step} on {world.shape}: loss {loss.item():.4f}")

        return torch.cat([parameter.full_tensor().flatten() for parameter in model.parameters()]).detach().cpu()
