"""Runs a training without `resumable`, and with it under interruptions. Both must have the same results and files."""

import csv
import difflib
import functools
import json
import pkgutil
import re
import warnings
from pathlib import Path
from unittest import mock

import torch
from flytekit import task

from flytekitplugins.pytorch import PyTorch, get_world, output_folder, process_group, resumable
from flytekitplugins.pytorch.checkpoint.manager import CheckpointManager
from flytekitplugins.pytorch.digests import hash_value

from .common import all_gather_json, with_topology

# With 4 steps in an epoch, the checkpoints are of steps 1, 4, 6, 8 and 11.
SAVE_COUNTS = (1, 3, 2, 2, 3)
# The values that depend on a clock, on a path or on the process. `ThroughputMonitor` counts from the process's start.
VOLATILE_KEY = re.compile(
    r"runtime|second|_per_sec|time|_mem_|cpu|train/(batches|samples)|best_model_checkpoint|stateful_callbacks"
)


class InterruptionError(Exception):
    pass


def record_event(*values):
    """A resume restores the file, so that it ends with each event once."""
    with (output_folder() / f"events-{get_world().rank}.jsonl").open("a") as file:
        file.write(json.dumps(values, default=lambda value: value.tolist()) + "\n")


def drop_volatile_values(values):
    return {key: value for key, value in sorted(values.items()) if not VOLATILE_KEY.search(key)}


def hash_weights(state):
    return {name: hash_value(tensor) for name, tensor in state.items()}


def describe_file(path):
    if path.suffix == ".jsonl":
        return path.read_text().splitlines()
    if path.suffix == ".csv":
        rows = csv.DictReader(path.read_text().splitlines())
        return [{key: value for key, value in drop_volatile_values(row).items() if value} for row in rows]
    if path.suffix == ".ckpt":
        return hash_weights(torch.load(path)["state_dict"])
    if path.name == "trainer_state.json":
        return json.loads(path.read_text(), object_hook=drop_volatile_values)
    return hash_value(path.read_bytes()) if path.suffix == ".safetensors" else ""


@task(task_config=PyTorch())
def run_training(function: str, name: str, directory: str, is_resumable: bool) -> str:
    """Call `function(name, wrap)`. It is interrupted after the number of saves that `directory` has in a file."""
    save, steps, count_path = CheckpointManager.save, [], Path(directory, "save-count")
    save_count = int(count_path.read_text()) if count_path.exists() else None

    def save_or_interrupt(manager, step, write, wait):
        if len(steps) == save_count:
            raise InterruptionError
        steps.append(step)
        save(manager, step, write, wait=True)

    wrap = (
        functools.partial(resumable, save_every=1, folder=directory) if is_resumable else lambda trainer, **_: trainer
    )
    with process_group(), mock.patch.object(CheckpointManager, "save", save_or_interrupt):
        try:
            with warnings.catch_warnings(action="ignore"):
                result = pkgutil.resolve_name(function)(name, wrap)
        except InterruptionError:
            return ""
        torch.distributed.barrier()
        paths = sorted(path for path in output_folder().rglob("*") if path.is_file())
        files = {str(path.relative_to(output_folder())): describe_file(path) for path in paths}
        return all_gather_json(result | files)


def assert_resumes_exactly(function, name, directory, topology="1x1", equals_plain_run=True):
    """Without `equals_plain_run`, the baseline also uses `resumable`."""
    function_name = f"{function.__module__}:{function.__name__}"
    run = functools.partial(with_topology(run_training, topology), function=function_name, name=name)
    expected = run(directory=str(directory / "baseline"), is_resumable=not equals_plain_run)
    for save_count in (*SAVE_COUNTS, 1000):
        (directory / "save-count").write_text(str(save_count))
        if actual := run(directory=str(directory), is_resumable=True):
            break
    assert_equal_results(actual, expected, "after the interruptions")
    assert_equal_results(run(directory=str(directory), is_resumable=True), expected, "after the last step")


def assert_equal_results(actual, expected, description):
    lines, expected_lines = (list(iterate_lines(json.loads(text), "")) for text in (actual, expected))
    differences = [
        line for line in difflib.unified_diff(expected_lines, lines, n=0) if line[:2] not in ("@@", "--", "++")
    ]
    assert not differences, "\n".join([description, *differences[:3], *differences[3:][-2:]])


def iterate_lines(value, path):
    if isinstance(value, dict):
        for key in sorted(value):
            yield from iterate_lines(value[key], f"{path} {key}")
    elif isinstance(value, list) and value:
        for item in value:
            yield from iterate_lines(item, path) if not path else [f"{path}: {item}"]
    else:
        yield f"{path}: {value}"
