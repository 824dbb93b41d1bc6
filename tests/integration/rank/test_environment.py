"""The environment and state with which each rank starts."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
from fake_cluster import parametrize_topologies
from programs import find_free_port, run_command
from tasks import basics, plain_python
from tasks.common import with_topology


@parametrize_topologies("1x1", "1x3", "3x1", "2x2")
def test_every_rank_has_its_world_and_variables(run_task, shape):
    node_count, nproc_per_node = map(int, shape.split("x"))
    ranks = json.loads(run_task(with_topology(basics.describe_ranks, shape)))
    assert [rank["group"] for rank in ranks] == [
        [i, node_count * nproc_per_node] for i in range(node_count * nproc_per_node)
    ]
    for i, rank in enumerate(ranks):
        position = {"rank": i, "local_rank": i % nproc_per_node, "node_rank": i // nproc_per_node, "restart_count": 0}
        assert rank["world"] == position | {
            "world_size": node_count * nproc_per_node,
            "nproc_per_node": nproc_per_node,
            "num_nodes": node_count,
        }
        assert rank["env"]["NODE_RANK"] == str(i // nproc_per_node)
        assert rank["rank_zero_only"] == (None if i else "ran")
        assert shape == "1x1" or rank["at_import"] == str(i)
    pods = [rank["pod"] for rank in ranks]
    if "-master-" in (pods[0] or ""):
        assert [pod.partition("-")[2] for pod in pods[nproc_per_node:]] == [
            f"worker-{i // nproc_per_node}" for i in range(len(pods) - nproc_per_node)
        ]


def test_variables_match_torchrun(tmp_path):
    script = tmp_path / "dump.py"
    script.write_text(
        "import json, os\n"
        f"env = {{k: v for k, v in os.environ.items() if k.startswith({basics.PREFIXES})}}\n"
        "json.dump(env, open(os.environ['RANK'], 'w'))\n"
    )
    common = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=localhost", f"--master-port={find_free_port()}"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda i: run_command("torchrun", *common, f"--node-rank={i}", script, cwd=tmp_path), range(2)))
    run_specific = {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
    run_specific |= {"OMP_NUM_THREADS", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}  # torchrun's are always 1.
    for i, rank in enumerate(json.loads(with_topology(basics.describe_ranks, "2x2")())):
        reference, actual = json.loads((tmp_path / str(i)).read_text()), rank["env"]
        assert set(actual) == set(reference) | {
            "NODE_RANK",
            "TORCHELASTIC_SIGNALS_TO_HANDLE",
        }  # torch 2.8 lacks the second.
        assert {k: actual[k] for k in set(reference) - run_specific} == {
            k: reference[k] for k in set(reference) - run_specific
        }


@pytest.mark.parametrize("shape", ["1x1", "2x1"])
def test_stale_rank_variables_are_ignored_and_ports_use_loopback(monkeypatch, shape):
    for name, value in {"RANK": "5", "WORLD_SIZE": "9", "MASTER_ADDR": "stale.invalid", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    ranks = json.loads(with_topology(basics.describe_ranks, shape)())
    assert [rank["group"] for rank in ranks] == [[i, int(shape[0])] for i in range(int(shape[0]))]
    addresses = {address for rank in ranks for address in rank["listening"]}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert os.environ["RANK"] == "5"


@pytest.mark.thorough
@pytest.mark.real_processes
def test_omp_threads_are_divided_unless_set(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    thread_count = max(1, joblib.cpu_count() // 2)
    assert [rank["threads"] for rank in json.loads(with_topology(basics.describe_ranks, "1x2")())] == [thread_count] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert [
        (r["env"]["OMP_NUM_THREADS"], r["threads"]) for r in json.loads(with_topology(basics.describe_ranks, "1x2")())
    ] == [("2", 2)] * 2


def test_forked_ranks_share_no_random_state():
    samples = [rank["random"] for _ in range(2) for rank in json.loads(with_topology(basics.describe_ranks, "1x2")())]
    assert all(len(set(source)) == 4 for source in zip(*samples, strict=True))


@pytest.mark.real_processes
def test_set_order_is_equal_in_all_ranks_locally_and_in_pods(submit):
    orders = json.loads(plain_python.get_set_orders()) + json.loads(
        submit(plain_python.get_set_orders).start().get_outputs()
    )
    assert orders == [orders[0]] * 4


@pytest.mark.thorough
@pytest.mark.real_processes
def test_user_hash_seed_is_kept(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    expected = run_command("python", "-c", "print(list({f'label{i}' for i in range(20)}))").stdout.strip()
    assert [str(order) for order in json.loads(plain_python.get_set_orders())] == [expected] * 2
