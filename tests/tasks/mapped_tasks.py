"""One task in several configs, mapped."""

from flytekit import Cache, dynamic, map_task, task, workflow

from flytekitplugins.pytorch import PyTorch, get_world, with_config

from .trainings import fit_target


@task(task_config=PyTorch(), cache=Cache(version="1"))
def get_shape(x: int) -> str:
    return f"{x}:{get_world().shape}"


@workflow
def map_two_configs() -> tuple[list[str], list[str]]:
    return map_task(get_shape)(x=[1]), map_task(with_config(get_shape, PyTorch(nproc_per_node=2)))(x=[1])


@dynamic
def map_in_dynamic() -> list[list[str]]:
    return [map_task(with_config(get_shape, PyTorch(nproc_per_node=n)))(x=[n]) for n in (1, 2, 3)]


@workflow
def map_targets(targets: list[float]) -> list[str]:
    return map_task(fit_target)(target=targets)
