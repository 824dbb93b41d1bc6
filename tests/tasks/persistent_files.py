import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist
from flytekit import task

from flytekitplugins.pytorch import PyTorch, get_persistent_directory, get_world, process_group, run_script
from flytekitplugins.pytorch.errors import TrainingConflictError

from .common import all_gather_json, kill_self, wait_for_file, write_marker

QUIET_SECONDS = 0.5


@task(task_config=PyTorch(num_workers=1), retries=1)
def run_resuming_script(name: str, control_directory: str) -> list[str]:
    directory = get_persistent_directory(QUIET_SECONDS)
    names = [str(path.relative_to(directory)) for path in directory.rglob("*")]
    script = Path(__file__).parents[1] / "resuming_scripts" / f"{name}.py"
    run_script(script, "--checkpoint-dir", directory, "--control-dir", control_directory, "--resume")
    return sorted(names)


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


def is_restarted():
    return get_world().restart_count or os.environ.get("FLYTE_ATTEMPT_NUMBER", "0") != "0"


def wait_for_generation(directory, number):
    """A local run stores the generations beside its nodes' directories."""
    manifests = directory.parents[1].glob
    while not any(f'"step": {number},' in path.read_text() for path in manifests(".persistent/*/manifest.json")):
        time.sleep(0.02)


@task(task_config=PyTorch())
def save_in_two_files(fault: str) -> str:
    """Rank 0 writes the first file of a save, and the last rank the second."""
    with process_group() as world:
        directory, is_last_rank = get_persistent_directory(2), world.rank == world.world_size - 1
        if is_restarted():
            return all_gather_json(read_files(directory))
        if world.rank == 0:
            (directory / "model").write_text("1")
        if is_last_rank:
            (directory / "optimizer").write_text("1")
        wait_for_generation(directory, 1)
        dist.barrier()
        if world.rank == 0:
            (directory / "model").write_text("2")
        dist.barrier()
        if is_last_rank and fault == "within a file":
            file = (directory / "optimizer").open("w")
            print("half", file=file, flush=True)
            time.sleep(3)
        if is_last_rank:
            kill_self() if fault != "exception" else int(fault)
        time.sleep(100)


@task(task_config=PyTorch(num_workers=1, max_restarts=2))
def rotate_saves() -> str:
    with process_group() as world:
        directory, step = get_persistent_directory(QUIET_SECONDS), world.restart_count
        if step == 2:
            return all_gather_json(read_files(directory))
        (directory / f"save-{step}").mkdir()
        (directory / f"save-{step}" / f"shard-{world.rank}").write_text(str(step))
        if step and world.rank == 0:
            shutil.rmtree(directory / "save-0")
        wait_for_generation(directory, step + 1)
        dist.barrier()
        kill_self()


@task(task_config=PyTorch(), retries=1)
def exit_in_handler(marker_directory: str, handler_saves: bool) -> str:
    directory = get_persistent_directory(1000)
    if is_restarted():
        return json.dumps(read_files(directory))

    def handle_sigterm(*_):
        for name in ("model", "optimizer") if handler_saves else ():
            (directory / name).write_text("2")
        sys.exit(0)

    signal.signal(signal.SIGTERM, handle_sigterm)
    (directory / "model").write_text("1")
    write_marker(marker_directory, "saving")
    wait_for_file(f"{marker_directory}/never")


@task(task_config=PyTorch(num_workers=1, max_restarts=9, heartbeat_timeout=5), retries=9)
def save_shards(save_count: int) -> int:
    """Each save overwrites two files of each rank. A round fails for good if it finds a mix of saves."""
    with process_group() as world:
        directory = get_persistent_directory(1)
        contents = [text for name, text in read_files(directory).items() if not name.endswith(".log")]
        if contents and contents != [contents[0]] * 2 * world.world_size:
            raise TrainingConflictError(f"The save is torn: {contents}")
        dist.barrier()
        for number in range(int(contents[0]) + 1 if contents else 1, save_count + 1):
            for name in ("model", "optimizer"):
                with (directory / f"{name}-{world.rank}").open("w") as file:
                    time.sleep(0.1 + 0.1 * world.rank)
                    file.write(str(number))
                dist.barrier()
            for _ in range(20):
                with (directory / f"{world.rank}.log").open("a") as log:
                    print(number, file=log)
                time.sleep(0.1)
            print(f"saved {number};")
        return save_count
