"""Run a script that was written for torchrun, unchanged, on two nodes of two ranks.

pyflyte run examples/existing_script.py train --epochs 10

On a cluster, use `pyflyte run --remote --copy all`. Otherwise only the imported modules are sent, without the script.
"""

from pathlib import Path

from flytekit import FlyteDirectory, Resources, task

from flytekitplugins.pytorch import PyTorch, output_folder, run_script


@task(task_config=PyTorch(num_workers=1, nproc_per_node=2), requests=Resources(cpu="2", mem="2Gi"))
def train(epochs: int = 10, rate: float = 0.01) -> FlyteDirectory:
    run_script(Path(__file__).with_name("train_digits.py"), "--epochs", epochs, "--lr", rate, "--out", output_folder())
    return FlyteDirectory(output_folder())
