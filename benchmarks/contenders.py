"""Each Flyte contender's config, which is imported only on request, and the ways to run its task."""

import json
import os
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

RANKS, WORK = int(os.environ.get("BENCH_RANKS", 1)), os.environ.get("BENCH_WORK", "bare")


def report_figures(**figures):
    if int(os.environ.get("RANK", 0)) == 0:
        Path(os.environ["BENCH_REPORT"]).write_text(json.dumps(figures))


def make_config(ranks=1, nodes=1, **fields):
    name = os.environ["BENCH_CONTENDER"]
    if name == "floor":
        return None
    if name == "this plugin":
        from flytekitplugins.pytorch import PyTorch

        return PyTorch(num_workers=nodes - 1, nproc_per_node=ranks, **fields)
    from flytekitplugins.kfpytorch import Elastic, PyTorch

    if name == "kfpytorch PyTorch":
        return PyTorch(num_workers=nodes - 1)
    fastest = {"start_method": "fork", "monitor_interval": 0.1} if name == "kfpytorch fastest" else {}
    return Elastic(nnodes=nodes, nproc_per_node=ranks, **fastest, **fields)


def make_task_config():
    return make_config(
        RANKS, int(os.environ.get("BENCH_NODES", 1)), **({"max_restarts": 1} if WORK == "restart" else {})
    )


def measure_seconds(call, **inputs):
    start_time = time.perf_counter()
    call(**inputs)
    return time.perf_counter() - start_time


def measure_anonymous_megabytes(processes):
    """Return the memory that the kernel cannot reclaim, with shared pages counted once."""
    total = 0
    for process in processes:
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{process.pid}/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0])
    return total * 1024 / 1e6


def run_in_pods(train, memory):
    from fake_cluster import Job
    from programs import list_marked_processes

    env = {"PYTHONPATH": os.environ["PYTHONPATH"]}
    with tempfile.TemporaryDirectory() as directory, closing(Job(train, {}, directory, env=env)) as job:
        start_time, peak = time.perf_counter(), 0
        job.start()
        while memory and job.processes[0].poll() is None:
            # The lower of two, because a sum is too high if a process forks or ends while it is read.
            processes = list_marked_processes(f"{job.name}/0/")
            peak = max(peak, min(measure_anonymous_megabytes(processes), measure_anonymous_megabytes(processes)))
        assert job.get_outputs() == 1
        report_figures(**{"leader pod's peak, MB": peak} if memory else {"seconds": time.perf_counter() - start_time})


def main(train):
    match sys.argv[1:]:
        case ["once"]:
            train()
        case ["twice"]:
            train()
            report_figures(seconds=measure_seconds(train))
        case ["pods", *options]:
            run_in_pods(train, memory=options == ["memory"])
