"""Counting GPUs without torch, against a fake NVIDIA driver."""

import os
import shutil

import pytest
from programs import run_command

from flytekitplugins.pytorch import devices


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("status", "expected"), [(0, 3), (100, 0)], ids=["three GPUs", "a driver but no device"])
def test_gpu_count_is_read_from_the_driver_in_a_subprocess(tmp_path, status, expected):
    source = f"int cuInit(int flags) {{ return {status}; }} int cuDeviceGetCount(int *n) {{ *n = 3; return 0; }}"
    (tmp_path / "driver.c").write_text(source)
    run_command("cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", tmp_path / "driver.c")
    env = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    assert devices.count_gpus_in_subprocess(devices.DRIVER_COUNT_SCRIPT, env) == expected


def test_no_gpus_are_listed_when_none_is_visible():
    assert devices.count_gpus_in_subprocess(devices.DRIVER_COUNT_SCRIPT, os.environ) == 0
    assert devices.list_visible_gpus({"CUDA_VISIBLE_DEVICES": "-1"}) == []


def test_device_name_follows_local_rank_and_gpu_count():
    assert [devices.get_device_name(3, gpus) for gpus in (0, 1, 4)] == ["cpu", "cuda:0", "cuda:3"]
