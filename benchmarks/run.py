"""Measures this plugin and its peers, interleaved, and prints medians, ranges and ratios to the first row."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

HERE, BIN = Path(__file__).parent.resolve(), Path(sys.executable).parent
PLUGIN, DEFAULT, FASTEST, STATIC = "this plugin", "kfpytorch default", "kfpytorch fastest", "kfpytorch PyTorch"
LAUNCHERS = ["torchrun", "torchrunx"]
ALL = [PLUGIN, DEFAULT, FASTEST, *LAUNCHERS, "floor"]
ONCE, PYFLYTE = ["python", "flow.py", "once"], ["pyflyte", "run", "flow.py", "train"]
PODS = ["python", "flow.py", "pods"]
SIZES = ("40", "400", "2000")
TIMEOUT_SECONDS = 3600

# A name, the command of the Flyte contenders, the contenders, and options.
MEASURES = {
    "first call, 2 ranks": (ONCE, ALL, {"ranks": 2}),
    "first call, 8 ranks": (ONCE, ALL, {"ranks": 8}),
    "memory, 8 ranks": (ONCE, [PLUGIN, FASTEST, "torchrun", "floor"], {"ranks": 8, "memory": True}),
    "later call, 8 ranks": (["python", "flow.py", "twice"], [PLUGIN, FASTEST], {"ranks": 8}),
    "restart, 8 ranks": (ONCE, [PLUGIN, "torchrun"], {"ranks": 8, "work": "restart"}),
    "pyflyte run, 8 ranks": (PYFLYTE, [PLUGIN, FASTEST, "floor"], {"ranks": 8}),
    "one step, pods, 2x1": (PODS, [PLUGIN, STATIC, FASTEST], {"ranks": 1, "nodes": 2}),
    "one step, pods, 2x4": (PODS, [PLUGIN, DEFAULT, FASTEST], {"ranks": 4, "nodes": 2}),
    "one step, pods, 1x8": (PODS, [PLUGIN, "floor"], {"ranks": 8}),
    "pod memory, 2x1": ([*PODS, "memory"], [PLUGIN, STATIC], {"ranks": 1, "nodes": 2}),
    "pod memory without an optimizer, 2x1": (
        ["python", "flow_inference.py", "pods", "memory"],
        [PLUGIN, STATIC],
        {"ranks": 1, "nodes": 2},
    ),
    **{
        f"{work}, {name}": (["python", f"flow_{work}.py", mode], contenders, {"work": work, **shape})
        for work in ("lightning", "transformers")
        for name, mode, contenders, shape in [
            ("4 ranks", "once", [PLUGIN, FASTEST, "torchrun", "floor"], {"ranks": 4}),
            ("pods, 2x1", "pods", [PLUGIN, STATIC], {"ranks": 1, "nodes": 2}),
            ("pods, 1x8", "pods", [PLUGIN, "floor"], {"ranks": 8}),
        ]
    },
    "one rank, a call": (["python", "flow.py", "nothing"], [PLUGIN, "floor"], {}),
    "200 tasks": (["python", "define.py"], [PLUGIN, STATIC, DEFAULT], {}),
    "steady step, 2 ranks": (ONCE, [PLUGIN, "torchrun"], {"ranks": 2, "work": "steady"}),
    "steady step with should_stop": (ONCE, [PLUGIN], {"ranks": 2, "work": "steady with should_stop"}),
    "steady step with the report": (ONCE, [PLUGIN], {"ranks": 2, "work": "steady with the report"}),
    **{
        f"tensor, {size} MB": (["python", "flow.py", "tensor", size], [PLUGIN, DEFAULT], {"ranks": 4, "memory": True})
        for size in ("100", "1000")
    },
    "checkpoints, 2 ranks": (ONCE, [PLUGIN], {"ranks": 2, "work": "checkpoints"}),
    **{
        f"coordination, {pods} pods": (["python", "coordination.py", pods], [PLUGIN], {})
        for pods in ("16", "64", "256")
    },
    # These run their own contenders and repeats.
    **{
        f"background save, {size} MB, {storage}, {layout}": (["python", "saves.py", size, storage, layout], [], {})
        for size in SIZES
        for storage in ("S3", "disk")
        for layout in ("DDP", "FSDP2")
    },
    **{f"transfers, {size} MB": (["python", "transfers.py", size], [], {}) for size in SIZES},
    **{
        f"time lost to a {name}, {size} MB": (["python", "faults.py", fault, size], [], {})
        for name, fault in (("killed rank", "rank"), ("replaced pod", "pod"))
        for size in SIZES
    },
    **{f"useful share, {size} MB": (["python", "faults.py", "share", size], [], {}) for size in SIZES[:2]},
    **{
        f"resumable, {name}, {size} MB": (
            ["python", "framework_saves.py", name, size],
            [PLUGIN, "framework's save"],
            {},
        )
        for name in ("lightning", "transformers")
        for size in SIZES
    },
}


def measure_tree_pss(pid):
    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total / 1e6


def measure(command, contender, ranks=1, nodes=1, work="bare", memory=False):
    if contender == "torchrun":
        restarts = f"--max-restarts={int(work == 'restart')}"
        command = ["torchrun", "--standalone", f"--nproc-per-node={ranks}", restarts, "work.py"]
    elif contender == "torchrunx":
        command = ["python", "work.py"]
    with tempfile.TemporaryDirectory() as directory, open(f"{directory}/log", "w+") as log:
        report_path = Path(directory, "report")
        settings = {"CONTENDER": contender, "RANKS": ranks, "NODES": nodes, "WORK": work, "REPORT": report_path}
        settings["COMMAND"] = " ".join(command)
        env = os.environ | {f"BENCH_{name}": str(value) for name, value in settings.items()}
        env |= {"TMPDIR": directory, "TORCHRUNX_LOG_DIR": directory, "PYTHONPATH": f"{HERE}:{HERE.parent / 'tests'}"}
        env |= {"AWS_EC2_METADATA_DISABLED": "true"} | ({} if "saves.py" in command else {"CUDA_VISIBLE_DEVICES": ""})
        if work == "restart":  # Without it, torchrun's second round finds the first one's addresses.
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        before, start_time, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
        process = subprocess.Popen([BIN / command[0], *command[1:]], cwd=HERE, env=env, stdout=log, stderr=log)
        while memory and process.poll() is None and time.perf_counter() - start_time < TIMEOUT_SECONDS:
            peak = max(peak, measure_tree_pss(process.pid))
            time.sleep(0.1)
        try:
            status = process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                member.kill()
            status = "a timeout"
        seconds, after = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
        if status != 0:
            print(f"{contender} failed with {status}:\n{Path(log.name).read_text()[-1500:]}", file=sys.stderr)
            return {}
        figures = json.loads(report_path.read_text()) if report_path.exists() else {}
        if memory:
            return figures | {"peak PSS, MB": peak}
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return figures or {"seconds": seconds, "CPU seconds": cpu}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the measures whose names contain any of these")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name, (command, contenders, fields) in MEASURES.items():
        if options.only and not any(part in name for part in options.only):
            continue
        samples = defaultdict(lambda: defaultdict(list))
        for contender in contenders * options.repeats or ["all"]:
            for unit, figure in measure(command, contender, **fields).items():
                for row, value in (figure if isinstance(figure, dict) else {contender: figure}).items():
                    samples[unit][row].append(value)
        print(f"\n{name}")
        for unit, rows in samples.items():
            first = statistics.median(next(iter(rows.values())))
            for contender, values in rows.items():
                median, spread = statistics.median(values), f"({min(values):.3f} to {max(values):.3f})"
                print(f"  {unit:<24}{contender:<22}{median:>10.3f}  {spread:<24}{median / first:>7.2f}x", flush=True)


if __name__ == "__main__":
    main()
