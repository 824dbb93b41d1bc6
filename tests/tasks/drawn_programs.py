"""Training programs that are assembled from parts, each written the way that tutorials write it."""

import itertools
import json
import os
import random
import signal
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data

from flytekitplugins.pytorch import get_world, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints

from .common import all_gather_json, kill_self
from .sdk import PyTorch, task
from .trainings import WRAPPERS, compute_digest

SAMPLE_COUNT, BATCH_SIZE, EPOCH_COUNT = 12, 3, 3  # The samples are those of one rank.
BATCHES_PER_EPOCH = SAMPLE_COUNT // BATCH_SIZE
DEFAULTS = {
    "loader": "shuffle",
    "workers": "none",
    "scheduler": "none",
    "wrapper": "ddp",
    "form": "epochs",
    "updates": "each batch",
    "ending": "all epochs",
    "save_every": 1,
    "fault": "none",  # "kill" or "sigterm", in the first round.
    "fault_point": ["step", 0],  # Also "epoch start", "epoch end" and "after loop", each with a number.
}


class AugmentedSamples(data.Dataset):
    """It draws from every kind of global generator, and from its own."""

    def __init__(self, count):
        self.rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(get_world().rank))
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.generator.random()
        return index, self.rows[index] + (torch.rand(4) + noise) / 10


class MixingCollator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, samples):
        indexes, rows = data.default_collate(samples)
        return indexes, rows + torch.rand((), generator=self.generator) / 10


class OwnGeneratorBatches:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return BATCHES_PER_EPOCH

    def __iter__(self):
        return iter(self.generator.permutation(SAMPLE_COUNT).reshape(-1, BATCH_SIZE).tolist())


class InPlaceSampler(data.Sampler):
    def __init__(self):
        self.indices = list(range(SAMPLE_COUNT))

    def __len__(self):
        return SAMPLE_COUNT

    def __iter__(self):
        random.shuffle(self.indices)
        yield from self.indices


class CountingSampler(data.Sampler):
    """It has no length, and counts its epochs itself."""

    def __init__(self):
        self.pass_count = 0

    def __iter__(self):
        self.pass_count += 1
        yield from random.Random(self.pass_count).sample(range(SAMPLE_COUNT), SAMPLE_COUNT)


class HiddenStateSampler(data.Sampler):
    def __init__(self):
        self.seeds = itertools.count()

    def __len__(self):
        return SAMPLE_COUNT

    def __iter__(self):
        return iter(random.Random(next(self.seeds)).sample(range(SAMPLE_COUNT), SAMPLE_COUNT))


class BufferedStream(data.IterableDataset):
    """It shuffles its shards in place, and draws from the global generators for each sample."""

    def __init__(self, samples):
        self.samples, self.shards = samples, [f"/shards/{number}" for number in range(4)]

    def __iter__(self):
        worker = data.get_worker_info()
        shards = self.shards[worker.id :: worker.num_workers] if worker else self.shards
        random.shuffle(shards)
        buffer = []
        for shard in shards:
            buffer += range(int(shard[-1]), SAMPLE_COUNT, 4)
            while len(buffer) > 2:
                yield self.samples[buffer.pop(random.randrange(len(buffer)))]
        yield from map(self.samples.__getitem__, buffer)


class StatefulStream(data.IterableDataset):
    def __init__(self, samples):
        self.rows, self.position, self.pass_count = samples.rows, 0, 0

    def __iter__(self):
        while self.position < SAMPLE_COUNT:
            self.position += 1
            index = (self.position + self.pass_count) % SAMPLE_COUNT
            yield index, self.rows[index]
        self.position, self.pass_count = 0, self.pass_count + 1

    def state_dict(self):
        return {"position": self.position, "pass_count": self.pass_count}

    def load_state_dict(self, state):
        vars(self).update(state)


def make_stateful_loader(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **kwargs)


def make_distributed_loader(_, **options):
    samples = AugmentedSamples(SAMPLE_COUNT * get_world().world_size)
    return data.DataLoader(samples, BATCH_SIZE, sampler=data.DistributedSampler(samples), **options)


def use_sampler(make_sampler):
    return lambda samples, **options: data.DataLoader(samples, BATCH_SIZE, sampler=make_sampler(), **options)


LOADERS = {
    "shuffle": lambda samples, **options: data.DataLoader(samples, BATCH_SIZE, True, **options),
    "generator": lambda samples, **options: data.DataLoader(
        samples, BATCH_SIZE, True, generator=torch.Generator(), **options
    ),
    "distributed": make_distributed_loader,
    "weighted": use_sampler(lambda: data.WeightedRandomSampler(torch.arange(1.0, SAMPLE_COUNT + 1), SAMPLE_COUNT)),
    "subset": use_sampler(lambda: data.SubsetRandomSampler(range(SAMPLE_COUNT))),
    "in place": use_sampler(InPlaceSampler),
    "counting": use_sampler(CountingSampler),
    "hidden state": use_sampler(HiddenStateSampler),
    "own generator": lambda samples, **options: data.DataLoader(
        samples, batch_sampler=OwnGeneratorBatches(), **options
    ),
    "torchdata": lambda samples, **options: make_stateful_loader(samples, BATCH_SIZE, True, **options),
    "stream": lambda samples, **options: data.DataLoader(BufferedStream(samples), BATCH_SIZE, **options),
    "stateful stream": lambda samples, **_: make_stateful_loader(StatefulStream(samples), BATCH_SIZE),
    "list": lambda _, **__: list(
        zip(
            torch.randperm(SAMPLE_COUNT).split(BATCH_SIZE),
            AugmentedSamples(SAMPLE_COUNT).rows.split(BATCH_SIZE),
            strict=True,
        )
    ),
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}
# Each is stepped after every update, apart from "plateau", and none is passed to `Checkpoints`.
SCHEDULERS = {
    "none": lambda _: None,
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 20),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [3]
    ),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5),
}
FORMS = ("steps", "epochs", "loader for each epoch")
UPDATES = ("each batch", "accumulate", "idle optimizer", "late optimizer")
ENDINGS = ("all epochs", "max_steps", "break", "short epochs")
PROGRAM_WRAPPERS = ("none", "ddp", "compiled", "fsdp", "power sgd")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 16))
        self.head = nn.Linear(16, 1)
        self.register_buffer("call_count", torch.zeros(()), persistent=False)

    def forward(self, rows):
        self.call_count += self.training
        return self.head(self.body(rows + self.call_count / 100))


def wrap(network, wrapper):
    if wrapper != "power sgd":
        return WRAPPERS[wrapper](network, get_world().world_size)
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    model = nn.parallel.DistributedDataParallel(network)
    model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
    return model


class Program:
    def __init__(self, options):
        self.options = options
        torch.manual_seed(0)
        self.network = Network()
        self.model = wrap(self.network, options.wrapper)
        parameters = self.network.body.parameters() if options.updates == "late optimizer" else self.model.parameters()
        self.optimizers = [torch.optim.Adam(parameters, 0.05)]
        if options.updates in ("idle optimizer", "late optimizer"):
            self.optimizers.append(torch.optim.SGD(self.network.head.parameters(), 0.001, momentum=0.5))
        self.scheduler = SCHEDULERS[options.scheduler](self.optimizers[0])
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(get_world().rank + 1)
        self.samples = AugmentedSamples(SAMPLE_COUNT)
        self.counts = np.zeros(SAMPLE_COUNT * get_world().world_size)
        self.events, self.totals = [], {"loss": 0.0}
        self.step_count = 0  # In this round.

    def make_loader(self, samples):
        return LOADERS[self.options.loader](samples, collate_fn=MixingCollator(), **WORKERS[self.options.workers])

    def inject_fault(self, *point):
        world = get_world()
        if list(point) != self.options.fault_point or world.restart_count or world.rank != world.world_size - 1:
            return
        if self.options.fault == "kill":
            self.checkpoints.wait()
            kill_self()
        if self.options.fault == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)

    def take_step(self, step, batch):
        indexes, rows = batch
        updates, self.step_count = self.options.updates, self.step_count + 1
        if step == 3:
            self.network.body[1].eval()
        loss = (self.model(rows.float()) - 1).square().mean()
        loss.backward()
        if updates != "accumulate" or step % 3 == 0:
            # The late optimizer's first update has the gradients of all earlier steps.
            for optimizer in self.optimizers[: 1 + (updates == "late optimizer" and step > 9)]:
                optimizer.step()
                optimizer.zero_grad()
            if self.scheduler:
                self.scheduler.step(*[step % 5] * (self.options.scheduler == "plateau"))
        self.counts[indexes.numpy()] += 1
        self.totals["loss"] += loss.item()
        self.events.append(step)
        self.inject_fault("step", step)

    def run_epochs(self, loader, max_steps):
        options = self.options
        for epoch in self.checkpoints.epochs(EPOCH_COUNT, max_steps):
            self.model.train()
            self.totals["loss"] = 0.0
            self.optimizers[0].param_groups[0]["eps"] *= 2
            self.events.append(["start", epoch, random.random()])
            if options.form == "loader for each epoch":
                loader = self.make_loader(
                    data.Subset(self.samples, torch.randperm(SAMPLE_COUNT).tolist())
                    if "stream" not in options.loader
                    else self.samples
                )
            self.inject_fault("epoch start", epoch)
            for step, batch in self.checkpoints.steps(loader, save_every=options.save_every, same_samples=True):
                self.take_step(step, batch)
                if options.ending == "short epochs" and step % 3 == 0:
                    break
            self.model.eval()
            with torch.no_grad():
                self.events.append(["end", epoch, self.totals["loss"], self.model(torch.rand(2, 4)).sum().item()])
            self.inject_fault("epoch end", epoch)
            self.optimizers[0].param_groups[0]["weight_decay"] += 0.01
            if options.ending == "break" and epoch == 1:
                break

    def run(self):
        options, loader = self.options, self.make_loader(self.samples)
        max_steps = 10 if options.ending == "max_steps" else None
        extras = {"events": self.events, "statistics": {"totals": self.totals, "counts": self.counts}}
        with Checkpoints(self.model, self.optimizers, extras=extras) as self.checkpoints:
            if options.form != "steps":
                self.run_epochs(loader, max_steps)
            else:
                for step, batch in self.checkpoints.steps(loader, EPOCH_COUNT, options.save_every, True, max_steps):
                    self.take_step(step, batch)
                    if options.ending == "break" and step == 10:
                        break
            with torch.no_grad():
                self.network.head.bias.mul_(2)
            self.events.append("after loop")
        self.inject_fault("after loop", 0)
        return {
            "weights": compute_digest(self.model.state_dict(), self.network.call_count),
            "optimizers": compute_digest([list(optimizer.state.values()) for optimizer in self.optimizers]),
            "groups": [{key: value for key, value in self.optimizers[0].param_groups[0].items() if key != "params"}],
            "events": self.events,
            "counts": self.counts.tolist(),
            "random": [random.random(), np.random.rand(), torch.rand(()).item()],
        }


@task(task_config=PyTorch())
def run_program(options: str) -> tuple[str, int]:
    """Return each rank's result, and how many steps rank 0 took in the last round."""
    with process_group():
        program = Program(SimpleNamespace(**DEFAULTS | json.loads(options)))
        return all_gather_json(program.run()), program.step_count
