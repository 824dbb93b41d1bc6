"""The configs, task options and types that kfpytorch's docstrings and Flyte's examples for it use."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import flytekit
import torch
import torch.distributed as dist
from dataclasses_json import dataclass_json
from flytekit import PodTemplate, Resources, task
from flytekit.extend import IgnoreOutputs
from flytekit.extras.accelerators import T4
from flytekit.types.directory import TensorboardLogs
from flytekit.types.file import PythonPickledFile
from kubernetes.client import V1Container, V1EmptyDirVolumeSource, V1PodSpec, V1Volume, V1VolumeMount

from flytekitplugins.pytorch import Elastic, PyTorch, Worker

WORLD_SIZE_AT_IMPORT = int(os.environ.get("WORLD_SIZE", 1))


@dataclass_json
@dataclass
class Options:
    backend: str = dist.Backend.GLOO


class TrainingOutputs(NamedTuple):
    sizes: list[float]
    weights: PythonPickledFile
    logs: TensorboardLogs


def train(options):
    if WORLD_SIZE_AT_IMPORT > 1:
        dist.init_process_group(options.backend)
    dist.all_reduce(size := torch.ones(1))
    directory = Path(flytekit.current_context().working_directory, f"logs-{dist.get_rank()}")
    directory.mkdir()
    torch.save(size, directory / "weights.pt")
    return TrainingOutputs(
        [size.item()], PythonPickledFile(str(directory / "weights.pt")), TensorboardLogs(str(directory))
    )


@task(
    task_config=PyTorch(worker=Worker(replicas=2)),
    retries=2,
    cache=True,
    cache_version="1",
    requests=Resources(cpu="500m", mem="500Mi", gpu="0"),
    limits=Resources(mem="500Mi", gpu="0"),
    container_image="mnist:1",
)
def master_and_workers(options: Options) -> TrainingOutputs:
    return train(options)


@task(task_config=Elastic(nnodes=1, nproc_per_node=4))
def one_node(options: Options) -> TrainingOutputs:
    return train(options)


@task(
    task_config=Elastic(
        nnodes=2, nproc_per_node=4, rdzv_configs={"timeout": 900, "join_timeout": 900, "read_timeout": 900}
    ),
    environment={"OMP_NUM_THREADS": "1"},
    shared_memory=True,
)
def two_nodes(options: Options) -> TrainingOutputs:
    trained = train(options)
    if dist.get_rank() != 0:
        raise IgnoreOutputs
    return trained


MOUNT = V1VolumeMount(name="dshm", mount_path="/dev/shm")
VOLUME = V1Volume(name="dshm", empty_dir=V1EmptyDirVolumeSource(medium="Memory"))


@task(
    task_config=Elastic(
        nnodes=2, nproc_per_node=8, max_restarts=3, rdzv_configs={"timeout": 36000, "join_timeout": 36000}
    ),
    accelerator=T4,
    requests=Resources(cpu="48", mem="32Gi", gpu="8", ephemeral_storage="100Gi"),
    pod_template=PodTemplate(
        V1PodSpec(containers=[V1Container(name="trainer", volume_mounts=[MOUNT])], volumes=[VOLUME]),
        primary_container_name="trainer",
    ),
)
def with_gpus(options: Options) -> TrainingOutputs:
    return train(options)
