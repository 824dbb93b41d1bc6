"""Time what output files add to a save and to a resume. Checkpoints go to the local disk.

python benchmarks/output_files.py
"""

import os
import tempfile
import time

import torch
from flytekit import task

from flytekitplugins.pytorch import PyTorch, output_folder
from flytekitplugins.pytorch.checkpoint import Checkpoints

WORKLOADS = {"no files": (0, 0), "10,000 files of 1 kB": (10_000, 1000), "1 file of 1 GB": (1, 10**9)}
REPETITIONS = 5


def measure_milliseconds(function):
    start_time = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start_time)


@task(task_config=PyTorch())
def measure_saves(directory: str, file_count: int, file_size: int) -> dict[str, float]:
    def measure_stall():
        stall = measure_milliseconds(lambda: checkpoints.save(1, wait=False))
        checkpoints.wait()
        return stall

    def append_and_measure_stall():
        with (output_folder() / "0").open("ab") as file:
            file.write(b"line\n")
        return measure_stall()

    checkpoints = Checkpoints(torch.nn.Linear(1, 1), folder=directory)
    measure_stall()
    for index in range(file_count):
        (output_folder() / str(index)).write_bytes(os.urandom(file_size))
    return {
        "new": measure_stall(),
        "unchanged": min(measure_stall() for _ in range(REPETITIONS)),
        "one append": min(append_and_measure_stall() for _ in range(REPETITIONS)),
    }


@task(task_config=PyTorch())
def measure_load(directory: str) -> float:
    return measure_milliseconds(Checkpoints(torch.nn.Linear(1, 1), folder=directory).load)


if __name__ == "__main__":
    for name, (file_count, file_size) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as directory:
            results = measure_saves(directory=directory, file_count=file_count, file_size=file_size)
            results["load"] = measure_load(directory=directory)
        print(f"{name}: " + ", ".join(f"{key} {value:,.0f} ms" for key, value in results.items()))
