"""The work as Flyte tasks. The argument says what to time."""

import os
import statistics
import sys

import torch
from contenders import WORK, main, make_task_config, measure_seconds, report_figures
from flytekit import task
from work import run_work

CONFIG = make_task_config()


@task(task_config=CONFIG, enable_deck="report" in WORK)
def train() -> int:
    run_work()
    return 1


@task(task_config=CONFIG)
def do_nothing() -> int:
    return 1


@task(task_config=CONFIG)
def pass_through(values: torch.Tensor) -> torch.Tensor:
    values.sum()
    return values if os.environ["RANK"] == "0" else None


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["nothing"]:
            report_figures(milliseconds=statistics.median(measure_seconds(do_nothing) for _ in range(100)) * 1000)
        case ["tensor", megabytes]:
            report_figures(seconds=measure_seconds(pass_through, values=torch.ones(int(megabytes) * 250_000)))
        case _:
            main(train)
