import json
import os
import signal
import time
from pathlib import Path

import torch.distributed as dist


def with_topology(task, shape, **fields):
    """Return `task` resized to `shape`, such as "2x4" for 2 nodes with 4 ranks each."""
    from .sdk import PyTorch, with_config  # Imported here, because a Flyte 2 pod must not import flytekit.

    node_count, nproc_per_node = map(int, shape.split("x"))
    return with_config(task, PyTorch(num_workers=node_count - 1, nproc_per_node=nproc_per_node, **fields))


def all_gather_json(value):
    """Return every rank's `value` as a JSON list."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return json.dumps(values)


def write_marker(directory, name, text=""):
    """Atomically write the file `<name>-<rank>`, which tells the test that this rank has reached this point."""
    temporary_path = Path(directory, f".{os.getpid()}")
    temporary_path.write_text(str(text))
    temporary_path.rename(Path(directory, f"{name}-{os.environ['RANK']}"))


def read_markers(directory, name):
    """Return the text of each marker file with this name, by rank."""
    return {int(path.name.rpartition("-")[2]): path.read_text() for path in Path(directory).glob(f"{name}-*")}


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.05)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def train() -> int:
    return 1


def define_task(config, **options):
    from flytekit import task

    return task(task_config=config, **options)(train)
