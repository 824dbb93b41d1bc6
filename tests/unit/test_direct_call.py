"""The API in a user's unit test that calls `task_function` directly."""

import os

import pytest
import torch
from flytekit import task

from flytekitplugins.pytorch import PyTorch, output_folder, process_group, should_stop
from flytekitplugins.pytorch.checkpoint import Checkpoints


@task(task_config=PyTorch(num_workers=3))
def train(name: str) -> tuple[list[int], list[str]]:
    with process_group():
        model = torch.nn.Linear(1, 1)
        start = Checkpoints(model).load()
        Checkpoints(model).save(start + 5 + should_stop())
        (output_folder() / name).touch()
        return [start, Checkpoints(model).load()], os.listdir(output_folder())


def test_each_direct_call_has_its_own_directories():
    assert [train.task_function(name) for name in "ab"] == [([0, 5], ["a"]), ([0, 5], ["b"])]


def test_default_directories_are_rejected_outside_a_task():
    with pytest.raises(ValueError, match="needs a `folder`"):
        Checkpoints(torch.nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match="task_function"):
        output_folder()
