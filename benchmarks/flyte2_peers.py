"""Compares this plugin with Flyte 2's own two ways on a real cluster. It takes the variables of `make test-cluster`.

BENCH_CONTENDER="this plugin", "Elastic" or "clustered" selects one. `Elastic` needs flyteplugins-pytorch.
"""

import statistics
import sys
import time
from contextlib import closing
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / name) for name in ("tests", "tests/cluster")]

import flyte
import flyte2_flow
from programs import wait_until
from test_real_cluster import CONFIG, DOMAIN, PROJECT, Flyte2Execution


def list_first_step_times(execution):
    return sorted(float(path.rpartition("/")[2]) for path in execution.filesystem.find(execution.directory))


def run_case(case):
    """Return the result, and the seconds to the first step after the submission, or after the eviction."""
    execution = Flyte2Execution()
    call = (flyte2_flow.count_ranks,) if case == "return" else (flyte2_flow.train, case, execution.directory)
    execution.submit(*call)
    start_time = time.time()
    with closing(execution):
        if case == "evict":
            wait_until(lambda: list_first_step_times(execution), "the first step", poll_seconds=0.5)
            start_time = time.time()
            execution.evict(1)
        result = wait_until(execution.poll, "the end", 300, poll_seconds=1)
    seconds = [step_time - start_time for step_time in list_first_step_times(execution) if step_time > start_time]
    return "success" if result.succeeded else result.message[:200], seconds[0] if seconds else None


if __name__ == "__main__":
    try:
        print("local:", flyte.with_runcontext(mode="local").run(flyte2_flow.count_ranks).outputs()[0])
    except Exception as error:
        print("local:", str(error)[:200])
    flyte.init_from_config(CONFIG, root_dir=Path(__file__).parent, project=PROJECT, domain=DOMAIN)
    for case, repeat_count in (("return", 1), ("raise", 1), ("start", 3), ("evict", 1)):
        outcomes, seconds = zip(*(run_case(case) for _ in range(repeat_count)), strict=True)
        print(f"{case}:", set(outcomes), None not in seconds and f"{statistics.median(seconds):.1f} s", flush=True)
