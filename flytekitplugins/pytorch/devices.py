"""Finds the visible GPUs, without importing torch where possible, and selects a rank's device."""

import functools
import importlib.util
import runpy
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CUDA_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
GKE_DRIVER = Path("/usr/local/nvidia/lib64/libcuda.so.1")
_COUNT_TIMEOUT_SECONDS = 600
TORCH_COUNT_SCRIPT = "import torch; print(torch.cuda.device_count())"
# The driver calls that CUDA itself uses, so the count respects `CUDA_VISIBLE_DEVICES` and MIG as torch will.
DRIVER_COUNT_SCRIPT = """
import contextlib, ctypes
count = ctypes.c_int()
with contextlib.suppress(OSError):
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def get_device_name(local_rank: int, gpu_count: int) -> str:
    # The modulo handles a launcher that makes only one GPU visible to each rank.
    return f"cuda:{local_rank % gpu_count}" if gpu_count else "cpu"


def list_visible_gpus(env: Mapping[str, str]) -> list[str]:
    """Return the GPUs that torch can use, as identifiers that are valid in `CUDA_VISIBLE_DEVICES`."""
    variable = (
        HIP_VISIBLE_DEVICES
        if HIP_VISIBLE_DEVICES in env and _read_torch_build_info().get("hip")
        else CUDA_VISIBLE_DEVICES
    )
    if variable not in env:
        return [str(index) for index in range(_count_gpus(env))]
    names = [name.strip() for name in env[variable].split(",") if name.strip() not in ("", "-1")]
    return names and names[: _count_gpus(env)]


def has_unrequested_gpus(env: Mapping[str, str]) -> bool:
    """Return True if GPUs are visible only because the image sets `NVIDIA_VISIBLE_DEVICES=all`.

    When NVIDIA's device plugin allocates GPUs to a pod, it changes that variable. GKE's plugin mounts the driver
    instead.
    """
    return env.get("NVIDIA_VISIBLE_DEVICES") == "all" and CUDA_VISIBLE_DEVICES not in env and not GKE_DRIVER.exists()


def has_explicit_gpu_selection(env: Mapping[str, str]) -> bool:
    return CUDA_VISIBLE_DEVICES in env or HIP_VISIBLE_DEVICES in env


def has_other_accelerator() -> bool:
    packages = ("torch_xla", "torch_npu", "habana_frameworks")
    return bool(_read_torch_build_info().get("xpu")) or any(map(importlib.util.find_spec, packages))


def _count_gpus(env: Mapping[str, str]) -> int:
    build_info = _read_torch_build_info()
    if not (build_info.get("cuda") or build_info.get("hip")):
        return 0
    if "torch" in sys.modules:
        return sys.modules["torch"].cuda.device_count()  # This does not initialize CUDA.
    return count_gpus_in_subprocess(TORCH_COUNT_SCRIPT if build_info.get("hip") else DRIVER_COUNT_SCRIPT, env)


def count_gpus_in_subprocess(script: str, env: Mapping[str, str]) -> int:
    """Run `script` in a subprocess, so that a supervisor does not hold the driver's or torch's memory."""
    return int(
        subprocess.check_output([sys.executable, "-c", script], env=env, timeout=_COUNT_TIMEOUT_SECONDS).split()[-1]
    )


@functools.cache
def _read_torch_build_info() -> dict[str, Any]:
    """Return the contents of `torch.version` without importing torch."""
    spec = importlib.util.find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
