"""Tasks whose state is sharded or wrapped in unusual ways."""

import os

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.optim.swa_utils import AveragedModel

from flytekitplugins.pytorch import process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints

from .sdk import FlyteFile, PyTorch, task
from .trainings import compute_digest, make_mesh


@task(task_config=PyTorch())
def reload_sharded(directory: str) -> None:
    with process_group() as world:
        model = fully_shard(nn.Linear(6, 6), mesh=make_mesh(world.world_size))
        model.register_load_state_dict_post_hook(lambda module, _: [module.weight.detach().add_(1), None][1])
        checkpoints = Checkpoints(model, folder=directory)
        checkpoints.save(checkpoints.load() + 1)


@task(task_config=PyTorch())
def reload_strided(directory: str) -> list[float]:
    """The weight is sharded like a fused gate and up projection. Only the first call initializes it."""
    with process_group() as world:
        weight = torch.arange(24.0).view(12, 2) * (not os.listdir(directory))
        torch.distributed.barrier()
        model, placements = nn.Linear(2, 12, bias=False), [_StridedShard(0, split_factor=2)]
        model.weight = nn.Parameter(distribute_tensor(weight, make_mesh(world.world_size), placements))
        checkpoints = Checkpoints(model, folder=directory)
        checkpoints.save(checkpoints.load() + 1)
        shards = [None] * world.world_size
        torch.distributed.all_gather_object(shards, model.weight.to_local().detach().chunk(2))
        return torch.cat([shard[half] for half in range(2) for shard in shards]).flatten().tolist()


class Int8Tensor(torch.Tensor):
    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        tensor.codes, tensor.scale = codes, scale
        return tensor

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner_tensors, *_):
        return cls(**inner_tensors)

    @classmethod
    def __torch_dispatch__(cls, function, _, args, kwargs):
        assert function in (torch.ops.aten.detach.default, torch.ops.aten.view.default), function
        return cls(args[0].codes, args[0].scale)


class Int8Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            previous = self.state[parameter].get("exp_avg")
            average = parameter.grad.to_local()
            if previous is not None:
                average = average + previous.to_local().codes * previous.to_local().scale
            scale = average.abs().max() / 127
            quantized = Int8Tensor((average / scale).to(torch.int8), scale)
            self.state[parameter]["exp_avg"] = DTensor.from_local(
                quantized, parameter.device_mesh, parameter.placements
            )
            parameter.to_local().sub_(average / 100)


@task(task_config=PyTorch())
def train_quantized(directory: str, last_step: int, source: str) -> str:
    with process_group() as world:
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(256, 64, bias=False), mesh=make_mesh(world.world_size))
        if source == "torchao":
            from torchao.optim import AdamW8bit

            torch.compiler.set_stance("force_eager")
        optimizer = (AdamW8bit if source == "torchao" else Int8Momentum)(model.parameters())
        with Checkpoints(model, optimizer, folder=directory) as checkpoints:
            for _ in checkpoints.steps(range(9), same_samples=True, max_steps=last_step):
                optimizer.zero_grad()
                model(torch.randn(4, 256)).square().sum().backward()
                optimizer.step()
        return f"{type(optimizer.state[model.weight]['exp_avg'].to_local()).__name__} {compute_digest(model.weight)}"


@task(task_config=PyTorch())
def export_ema() -> tuple[FlyteFile, list[float]]:
    with process_group() as world:
        torch.manual_seed(world.rank)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        ema = AveragedModel(model.module)
        model(torch.randn(4, 2)).sum().backward()
        ema.update_parameters(model.module)
        return Checkpoints(ema.module).export(), ema.module[1].running_mean.tolist()
