"""A task whose source names no optimizer."""

import time

import torch
from contenders import main, make_task_config
from flytekit import task


@task(task_config=make_task_config())
def predict() -> int:
    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(torch.nn.Linear(8, 8)(torch.ones(8)).detach())
    time.sleep(1)
    return 1


if __name__ == "__main__":
    main(predict)
