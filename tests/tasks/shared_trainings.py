"""The shared trainings as flytekit tasks."""

from flytekit import FlyteFile, Resources, task

from flytekitplugins.pytorch import PyTorch

from .shared import training


@task(task_config=PyTorch(), requests=Resources(mem="2Gi"))
def train_until_released(directory: str) -> None:
    training.train_until_released(directory)


@task(task_config=PyTorch(num_workers=1, max_restarts=1))
def train_model(folder: str = "", max_steps: int = 12, kill_step: int = 0) -> tuple[FlyteFile, int]:
    return training.train_model(folder, max_steps, kill_step)
