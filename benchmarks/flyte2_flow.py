"""One function under this plugin, Flyte 2's own `Elastic`, and `flyte.clustered`: two pods of one rank."""

import os
import time

import flyte
import flyte.storage
import torch
from flyte.clustered import ClusteredTaskEnvironment, ClusterFailurePolicy

OPTIONS = {"image": os.environ.get("CLUSTER_IMAGE", "unused"), "resources": flyte.Resources(memory="2Gi")}
OPTIONS["env_vars"] = {"BENCH_CONTENDER": (CONTENDER := os.environ["BENCH_CONTENDER"])}
if CONTENDER == "this plugin":
    from flytekitplugins.pytorch.flyte2 import PyTorch

    environment = flyte.TaskEnvironment("plugin", plugin_config=PyTorch(num_workers=1), **OPTIONS)
elif CONTENDER == "Elastic":
    from flyteplugins.pytorch.task import Elastic

    config = Elastic(nnodes=2, nproc_per_node=1, max_restarts=0)
    environment = flyte.TaskEnvironment("elastic", plugin_config=config, **OPTIONS)
else:
    policy = ClusterFailurePolicy(restart_on_host_maintenance=True)
    environment = ClusteredTaskEnvironment("clustered", replicas=2, nproc_per_node=1, failure_policy=policy, **OPTIONS)


def run(case, directory):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if case == "raise" and torch.distributed.get_rank() == 1:
        raise ValueError("the root cause")
    for step in range(200 if case == "evict" else 1):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        if step == 0 and directory and torch.distributed.get_rank() == 0:
            flyte.storage.get_underlying_filesystem(path=directory).pipe_file(f"{directory}/{time.time()}", b"")
        time.sleep(0.1)


@environment.task
def train(case: str, directory: str) -> None:
    run(case, directory)


@environment.task
def count_ranks() -> int:
    run("", "")
    return torch.distributed.get_world_size()
