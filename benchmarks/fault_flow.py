"""The training of `fault_training.py` with this plugin, on its defaults."""

import itertools

from fault_training import STORE_URL, make_training
from flytekit import task

from flytekitplugins.pytorch import PyTorch, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=100))
def train() -> None:
    with process_group():
        model, optimizer, run_step = make_training()
        with Checkpoints(model, optimizer, folder=STORE_URL) as checkpoints:
            for step, _ in checkpoints.steps(itertools.count(), same_samples=True):
                run_step(step)


if __name__ == "__main__":
    train()
