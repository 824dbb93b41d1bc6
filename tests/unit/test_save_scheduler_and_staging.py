"""The default save interval, and the staging buffer of background saves."""

import math
import os

import numpy as np
import pytest
import torch

from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.checkpoint.save_costs import SnapshotCost, compute_snapshot_interval
from flytekitplugins.pytorch.checkpoint.staging import StagingBuffer


@pytest.mark.parametrize(("time_between_faults", "interval"), [(math.inf, 200), (86400, 200), (3600, 120), (1, 25)])
def test_default_interval_shrinks_with_frequent_faults(time_between_faults, interval):
    cost = SnapshotCost(stall_seconds=1, step_wait_seconds=0.5, staging_seconds=4, cpu_seconds=2)
    assert compute_snapshot_interval(cost, 0.25, time_between_faults) == pytest.approx(interval)


def test_resume_count_is_stored(tmp_path):
    for step in range(3):
        checkpoints = Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path, random_state=False)
        assert (checkpoints.load(), checkpoints.load(), checkpoints._manager.costs.resume_count) == (step, step, step)
        assert (checkpoints._manager.costs.time_between_faults == math.inf) == (step == 0)
        checkpoints.save(step + 1)


def test_background_save_copies_mutable_extras(tmp_path):
    extras = {"plain": {"losses": [1.0]}, "array": {"counts": np.zeros(2)}}
    checkpoints = Checkpoints(torch.nn.Linear(1, 1), extras=extras, folder=tmp_path, random_state=False)
    checkpoints.save(1, wait=False)
    extras["plain"]["losses"].append(2.0)
    extras["array"]["counts"] += 1
    checkpoints.load()
    assert (extras["plain"]["losses"], extras["array"]["counts"].tolist()) == ([1.0], [0, 0])


def test_staging_buffer_is_reused_grows_and_is_wiped_in_forks():
    buffer, addresses = StagingBuffer(), []
    for tensors in ([torch.ones(4)], [torch.full([4], 2.0)], [torch.arange(3)], [torch.ones(3), torch.ones(99, 99).T]):
        blocks = buffer.copy(tensors)
        assert [bytes(block.data) for block in blocks] == [tensor.numpy().tobytes() for tensor in tensors]
        addresses.append(blocks[0].data.ctypes.data)
    assert len(set(addresses[:3])) == 1
    if (child := os.fork()) == 0:
        os._exit(int(blocks[0].data.any()))
    assert os.waitpid(child, 0)[1] == 0
