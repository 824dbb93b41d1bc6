"""Times a blocking save and a load of two DDP ranks on `slow_store.py`, against boto3. The argument is megabytes.

Each of boto3's two processes transfers half of the bytes, with its default concurrency.
"""

import io
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import boto3
import torch.distributed as dist
from contenders import report_figures
from flytekit import task

from flytekitplugins.pytorch import PyTorch, process_group
from flytekitplugins.pytorch.checkpoint import Checkpoints

REPEATS = 3


@task(task_config=PyTorch(nproc_per_node=2))
def measure_transfers() -> None:
    from fault_training import MEGABYTES, STORE_URL, make_training

    seconds, client = defaultdict(lambda: defaultdict(list)), boto3.client("s3")

    def measure(unit, contender, function, *arguments):
        dist.barrier()
        start_time = time.perf_counter()
        function(*arguments)
        dist.barrier()
        seconds[unit][contender].append(time.perf_counter() - start_time)

    with process_group() as world:
        model, optimizer, _ = make_training()
        data, key = os.urandom(1000) * (MEGABYTES * 500), f"boto3-{world.rank}"
        with Checkpoints(model, optimizer, folder=STORE_URL, name="run") as checkpoints:
            for step in range(REPEATS):
                measure("save, s", "this plugin", checkpoints.save, step)
                measure("save, s", "boto3", client.upload_fileobj, io.BytesIO(data), "bench", key)
        for _ in range(REPEATS):  # The snapshots in memory have been freed.
            measure("load, s", "this plugin", Checkpoints(model, optimizer, folder=STORE_URL, name="run").load, True)
            measure("load, s", "boto3", client.download_fileobj, "bench", key, io.BytesIO())
    report_figures(
        **{unit: {name: statistics.median(values) for name, values in rows.items()} for unit, rows in seconds.items()}
    )


if __name__ == "__main__" and "BENCH_STORE_URL" in os.environ:
    measure_transfers()
elif __name__ == "__main__":
    from slow_store import URL, run_slow_store

    with run_slow_store() as env:
        env |= {"BENCH_STORE_URL": f"{URL}/run", "BENCH_MEGABYTES": sys.argv[1]}
        env["BENCH_DIRECTORY"] = str(Path(os.environ["BENCH_REPORT"]).parent)
        subprocess.run([sys.executable, __file__], env=os.environ | env, check=True)
