"""Runs seeded jobs with a random topology, fault, rank and time, and counts wrong results, hangs and orphans."""

import argparse
import atexit
import functools
import json
import logging
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import psutil
from fake_cluster import Job
from fake_pods import PrivateDisks
from flytekit.exceptions.user import FlyteRecoverableException
from forked_processes import FRAMEWORK_LIBRARIES, SERVER_VARIABLE, run_warm_server
from programs import MARK, build_program_env, list_marked_processes
from tasks import faults, output_writers, persistent_files, resumable_trainings, snapshots
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import Elastic, with_config

# A fault, a substring of its error message, and whether Flyte must retry.
FAULTS = [
    *((name, "the root cause", False) for name in ("raise", "close first", "cleanup", "endless cleanup")),
    *((name, "the root cause", False) for name in ("base exception", "unpicklable", "user connection error", "huge")),
    ("recoverable", "the root cause", True),
    ("sigkill", "SIGKILL", True),
    ("segfault", "SIGSEGV", True),
    ("abort", "SIGABRT", True),
    *((name, "without returning", False) for name in ("exit 0", "hard exit 0", "hard exit 3")),
]
TRAININGS = {
    "loop": resumable_trainings.train_with_steps,
    "lightning": resumable_trainings.train_with_lightning,
    "transformers": resumable_trainings.train_with_transformers,
}
KINDS = [
    "local rank fault",
    "pod rank fault",
    "pod event",
    *TRAININGS,
    "output files",
    "persistent directory",
    "snapshot",
]
TIMEOUT_SECONDS = 150
MARK_PREFIX = f"soak{os.getpid()}x"


class HangError(BaseException):
    pass


@contextmanager
def time_limit():
    def raise_hang_error(*_):
        raise HangError

    signal.signal(signal.SIGALRM, raise_hang_error)
    signal.alarm(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def run_locally(task, inputs, directory):
    try:
        return task(**inputs)
    except (HangError, KeyboardInterrupt):
        raise
    except BaseException as error:
        return "\n".join([str(error), *getattr(error, "__notes__", [])]), isinstance(error, FlyteRecoverableException)


def run_in_pods(task, inputs, directory):
    with open_job(task, inputs, directory, aggregation=inputs["step"] % 2 == 0) as job:
        result = job.start().finish()
        return job.get_outputs() if result.succeeded else (result.message, result.retryable)


def check_rank_fault(generator, run_task, directory):
    nodes, nproc_per_node = generator.choice(
        [(1, 2), (2, 1), (2, 2), (3, 1)] if run_task is run_in_pods else [(1, 2), (1, 4), (2, 2), (4, 2)]
    )
    fault, expected_text, retryable = generator.choice(FAULTS)
    rank = generator.randrange(nodes * nproc_per_node)
    max_restarts = generator.choice([0, 0, 1, 2])
    rounds = generator.randrange(4)
    peers = generator.choice(["collective", "collective", "wrap", "hang", "gil", "return"])
    if fault == "endless cleanup" and peers not in ("collective", "wrap"):
        # Until a peer notices, nothing has failed: the job is stalled, and by default keeps running.
        peers = "collective"
    inputs = {"fault": fault, "rank": rank, "peers": peers, "step": generator.randrange(200), "rounds": rounds}
    actual = run_task(
        with_topology(faults.inject_fault, f"{nodes}x{nproc_per_node}", max_restarts=max_restarts), inputs, directory
    )
    if rounds <= max_restarts:
        is_correct = actual == rounds
    else:
        message, retried = actual if isinstance(actual, tuple) else ("", None)
        names_rank = message.lower().partition("rank ")[2].startswith(f"{rank} (node {rank // nproc_per_node}")
        names_rank = names_rank or f"Raised in rank {rank} " in message
        is_correct = expected_text in message and names_rank and retried == retryable
    return is_correct, f"{nodes}x{nproc_per_node} max_restarts={max_restarts} {inputs}: {str(actual)[:2000]}"


def check_pod_fault(generator, directory):
    """Apply a cluster event to one pod, between the first rank's start and the end of training."""
    event = generator.choice(["crash", "drain", "lose", "late", "suspend", "pause"])
    pod = generator.randrange(2)
    kind = generator.choice(["fixed", "elastic", "range"])
    restarts = generator.randrange(2)
    fields = {"heartbeat_timeout": 5, "max_restarts": restarts}
    task = with_topology(faults.run_until_released, "2x1", **fields)
    if kind != "fixed":
        last_call_timeout = {"last_call_timeout": generator.choice([0, 5])}
        task = with_config(task, Elastic("1:2" if kind == "range" else 2, rdzv_configs=last_call_timeout, **fields))
    style = generator.choice(["should_stop", "collective", "except"])
    with open_job(task, {"directory": str(directory), "style": style}, directory) as job:
        job.start(*([1 - pod] if event == "late" else [0, 1]))
        if event != "late":
            job.wait_until(lambda: read_markers(directory, "round*"), "a rank to start")
        time.sleep(generator.uniform(0, 1.5))
        events = {"crash": job.kill, "drain": job.drain, "lose": job.lose_machine, "late": job.start}
        (events | {"suspend": lambda _: job.suspend() or job.start(), "pause": lambda _: pause_job(job)})[event](pod)
        release_time = time.monotonic() + generator.uniform(0.5, 8)
        job.wait_until(lambda: job._reconcile() or time.monotonic() > release_time, "the end of training")
        (directory / "go").touch()
        result = job.finish()
        if event == "crash" and not restarts and (pod == 0 or kind != "range"):
            is_correct = result.retryable and not result.is_system_error and "out of memory" in result.message
        else:
            is_correct = result.succeeded
        is_correct = is_correct and ("outputs.pb" in job.list_result_files()) == result.succeeded
        return (
            is_correct,
            f"{event} of pod {pod}, {kind}, {style}, max_restarts={restarts}: {result}{job.format_logs()}",
        )


@functools.cache
def get_warm_server_address():
    """Real commands would spend most of their time importing the frameworks."""
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    return cleanup.enter_context(run_warm_server(build_program_env(), FRAMEWORK_LIBRARIES))


@functools.cache
def compute_baseline(kind, plan):
    return with_topology(TRAININGS[kind], "2x1")(plan=plan)


def check_resume(generator, kind, directory):
    """Two pods with separate disks, and a kill, a kill in a save, an eviction or a retry within the grace."""
    fault, plan = generator.choice(["kill", "kill in save", "pause"]), {"accumulate": generator.choice([1, 2])}
    plan["variant"] = generator.choice(
        {"loop": [None], "lightning": [None, "fsdp"], "transformers": ["masks", "lora"]}[kind]
    )
    expected = compute_baseline(kind, json.dumps(plan))
    plan |= {
        "fault": fault,
        "at": generator.randrange(1, 15),
        "save_every": generator.choice([1, 2, 3]),
        "log": str(directory),
    }
    task, inputs = with_topology(TRAININGS[kind], "2x1", max_restarts=1), {"plan": json.dumps(plan)}
    options = {"network": PrivateDisks(), "env": {**PrivateDisks.ENV, SERVER_VARIABLE: get_warm_server_address()}}
    with ExitStack() as jobs:
        job = jobs.enter_context(open_job(task, inputs, directory, **options)).start()
        if fault == "pause":
            job.wait_until(lambda: read_markers(directory, "paused"), "the step")
            if generator.randrange(2):
                job.drain(0)
            else:
                job.delete()
                retry = Job(task, inputs, directory, name=f"{job.name}r", previous=job, **options)
                job = jobs.enter_context(closing(retry)).start()
            time.sleep(generator.uniform(0, 3))
            (directory / "go").touch()
        result = job.finish()
        actual = job.get_outputs() if result.succeeded else result.message
        repeats = Counter(resumable_trainings.read_log(directory, "steps"))
        is_correct = actual == expected and (fault != "pause" or max(repeats.values()) == 1)
        return is_correct, f"{plan}: {actual} for {expected}, {repeats}{job.format_logs()}"


@functools.cache
def compute_baseline_files(shape, form):
    task = with_topology(output_writers.write_outputs, shape)
    return output_writers.read_directory(task(plan=json.dumps({"form": form})))


def check_files(generator, kind, directory):
    """Two pods with separate disks, and two cluster events at random moments."""
    if kind == "output files":
        shape, form = generator.choice(["2x1", "2x2"]), generator.choice(["steps", "epochs", "break", "manual"])
        task = with_topology(output_writers.write_outputs, shape, max_restarts=9, heartbeat_timeout=5)
        plan = {"form": form, "save_every": generator.choice([1, 2]), "step_seconds": 0.3}
        inputs, expected, marker, max_delay = (
            {"plan": json.dumps(plan)},
            compute_baseline_files(shape, form),
            "step",
            1.5,
        )
    else:
        task, inputs, expected, marker, max_delay = persistent_files.save_shards, {"save_count": 4}, 4, "saved", 3
    events = []
    options = {"network": PrivateDisks(), "env": {**PrivateDisks.ENV, SERVER_VARIABLE: get_warm_server_address()}}
    with ExitStack() as jobs:
        job = jobs.enter_context(open_job(task, inputs, directory, **options)).start()
        for _ in range(2):
            count = job.read_log(0).count(f"] {marker} ")
            job.wait_until(
                lambda job=job, count=count: job._reconcile() or job.read_log(0).count(f"] {marker} ") > count,
                "progress",
            )
            time.sleep(generator.uniform(0, max_delay))
            if None not in job._poll_exit_codes().values() or job.list_result_files() == ["outputs.pb"]:
                break
            events.append(event := (generator.choice(["kill", "drain", "lose_machine"]), generator.randrange(2)))
            getattr(job, event[0])(event[1])
            if event == ("drain", 0) and generator.randrange(2):
                job.delete()
                job.finish()
                retry = Job(task, inputs, directory, name=f"{job.name}r", previous=job, **options)
                job = jobs.enter_context(closing(retry)).start()
        result = job.finish()
        actual = job.get_outputs() if result.succeeded else result.message
        actual = output_writers.read_directory(actual) if result.succeeded and kind == "output files" else actual
        return actual == expected, f"{inputs} {events}: {actual} for {expected}{job.format_logs()}"


@functools.cache
def compute_baseline_state(shape):
    return json.loads(with_topology(snapshots.train, shape)(plan="{}"))["state"]


def check_snapshot(generator, directory):
    """A kill during a snapshot, its upload or a load from memory, and then a restart in place or a retry."""
    shape, max_restarts, fault = (
        generator.choice(["1x2", "2x1", "2x2"]),
        generator.choice([0, 2]),
        generator.choice(snapshots.KILL_POINTS),
    )
    plan = {
        "fault": fault,
        "at": generator.randrange(1, 18),
        "uploads_all": fault == "upload" or generator.random() < 0.5,
    }
    plan |= {"has_room": generator.random() < 0.8, "waits_for_saves": False}
    task, inputs = with_topology(snapshots.train, shape, max_restarts=max_restarts), {"plan": json.dumps(plan)}
    options = {"network": PrivateDisks(), "env": {**PrivateDisks.ENV, SERVER_VARIABLE: get_warm_server_address()}}
    with ExitStack() as jobs:
        job = jobs.enter_context(open_job(task, inputs, directory, **options)).start()
        if not (result := job.finish()).succeeded and not max_restarts:
            job = jobs.enter_context(
                closing(Job(task, inputs, directory, name=f"{job.name}r", previous=job, **options))
            )
            result = job.start().finish()
        is_correct = result.succeeded and json.loads(job.get_outputs())["state"] == compute_baseline_state(shape)
        return is_correct, f"{shape} max_restarts={max_restarts} {plan}: {result}{job.format_logs()}"


def pause_job(job):
    processes = list_marked_processes(f"{job.name}/")
    for number, seconds in ((signal.SIGSTOP, 6), (signal.SIGCONT, 0)):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)
        time.sleep(seconds)


def list_orphans():
    """Return the live processes that this soak test has started, except for its own fork servers."""
    time.sleep(0.05)  # A killed process takes a moment to exit.
    return [process for process in list_marked_processes(MARK_PREFIX) if process.ppid() != os.getpid()]


def open_job(task, inputs, directory, **options):
    return closing(Job(task, inputs, directory, name=f"{MARK_PREFIX}{directory.name[-8:].replace('_', '')}", **options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=KINDS)
    options, counts, start_time = parser.parse_args(), Counter(), time.monotonic()
    os.environ |= {MARK: MARK_PREFIX, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    logging.getLogger("flytekitplugins.pytorch").setLevel(logging.ERROR)
    for number in range(options.jobs):
        generator = random.Random(f"{options.seed}/{number}")
        kind = options.only or generator.choices(KINDS, [51, 8, 17, 4, 4, 4, 3, 3, 6])[0]
        counts[kind] += 1
        with tempfile.TemporaryDirectory() as name, open(os.devnull, "w") as devnull:
            try:
                with time_limit(), redirect_stdout(devnull), redirect_stderr(devnull):
                    if kind in TRAININGS:
                        is_correct, details = check_resume(generator, kind, Path(name))
                    elif kind in ("output files", "persistent directory"):
                        is_correct, details = check_files(generator, kind, Path(name))
                    elif kind == "snapshot":
                        is_correct, details = check_snapshot(generator, Path(name))
                    elif kind == "pod event":
                        is_correct, details = check_pod_fault(generator, Path(name))
                    else:
                        is_correct, details = check_rank_fault(
                            generator, run_in_pods if "pod" in kind else run_locally, Path(name)
                        )
                problem = "orphans" if list_orphans() else None if is_correct else "wrong results"
            except HangError:
                problem, details = "hangs", ""
        if number % 50 == 49:
            print(f"{number + 1} jobs done", flush=True)
        if problem:
            counts[problem] += 1
            print(f"job {number} ({kind}): {problem}\n{details}", flush=True)
    problems = {problem: counts.pop(problem, 0) for problem in ("wrong results", "hangs", "orphans")}
    print(f"{options.jobs} jobs {dict(counts)} in {time.monotonic() - start_time:.0f} s: {problems}")
    return any(problems.values())


if __name__ == "__main__":
    sys.exit(main())
