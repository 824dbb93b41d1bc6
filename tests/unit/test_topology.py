from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flytekitplugins.pytorch import Elastic, PyTorch, World, get_world
from flytekitplugins.pytorch.cluster.local import resolve_local_topology
from flytekitplugins.pytorch.cluster.pytorch_job import resolve_pod_topology
from flytekitplugins.pytorch.cluster.slurm import read_slurm_address
from flytekitplugins.pytorch.cluster.topology import ExternalLaunch, StoreAddress, Topology
from flytekitplugins.pytorch.cluster.torchrun import read_torch_world
from flytekitplugins.pytorch.flyte.config import get_settings
from flytekitplugins.pytorch.rank import environment

SLURM_STEP_ENV = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[03-07,12],cpu1",
}


def make_operator_env(index, pods):
    return {"MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456", "RANK": str(index), "WORLD_SIZE": str(pods)}


@given(st.integers(2, 20), st.integers(1, 8))
def test_pods_hold_consecutive_blocks_of_ranks(pods, gpus):
    settings = get_settings(PyTorch(num_workers=pods - 1, nproc_per_node="auto"))
    topologies = [resolve_pod_topology(settings, make_operator_env(i, pods), ["g"] * gpus, "host") for i in range(pods)]
    worlds = [world for topology in topologies for world in topology.create_worlds(topology.pod_index, pods, 0)]
    assert [(w.rank, w.node_rank, w.local_rank) for w in worlds] == [(r, *divmod(r, gpus)) for r in range(pods * gpus)]
    assert [topology.pod_name for topology in topologies[:2]] == ["job-master-0", "job-worker-0"]
    assert all(
        read_torch_world(environment.build_rank_env(world, StoreAddress("h", 1, "r"), "", "")) == world
        for world in worlds
    )


def test_auto_nproc_without_gpus_is_one():
    settings = get_settings(PyTorch(nproc_per_node="auto"))
    assert resolve_pod_topology(settings, {"PET_NPROC_PER_NODE": "auto"}, [], "host").nproc_per_node == 1
    assert resolve_local_topology(settings, {}, []).nproc_per_node == 1


def test_local_nodes_divide_the_gpus():
    topology = resolve_local_topology(
        get_settings(PyTorch(num_workers=1, nproc_per_node="auto")), {}, ["2", "3", "GPU-a", "7", "9"]
    )
    assert topology.nproc_per_node == 2
    assert [environment.build_local_node_env(topology, node, 1)["CUDA_VISIBLE_DEVICES"] for node in (0, 1)] == [
        "2,3",
        "GPU-a,7",
    ]


@given(st.integers(1, 4), st.integers(1, 8), st.integers(1, 9))
def test_local_ranks_share_gpus_evenly_and_only_if_necessary(nodes, nproc_per_node, count):
    gpus = [f"GPU-{i}" for i in range(count)]
    topology = resolve_local_topology(
        get_settings(PyTorch(num_workers=nodes - 1, nproc_per_node=nproc_per_node)), {}, gpus
    )
    worlds = topology.create_worlds(0, 1, 0)
    ranks_per_gpu = Counter(
        visible_gpus[world.local_rank % len(visible_gpus)]
        for world in worlds
        for visible_gpus in [topology.get_rank_gpus(world)]
    )
    assert (len(worlds), len(ranks_per_gpu)) == (nodes * nproc_per_node, min(count, nodes * nproc_per_node))
    assert max(ranks_per_gpu.values()) - min(ranks_per_gpu.values()) <= 1
    assert topology.shares_gpus == (count < nodes * nproc_per_node)


def test_pod_with_too_few_gpus_is_rejected():
    with pytest.raises(RuntimeError, match="needs 4 GPUs, and this pod has 2"):
        resolve_pod_topology(get_settings(PyTorch(nproc_per_node=4)), {}, ["0", "1"], "host")


@pytest.mark.parametrize("shape", ["2", "0x1", "2x", "axb", "1x1x1"])
def test_invalid_local_shape_is_rejected(shape):
    with pytest.raises(ValueError, match='FLYTE_PYTORCH_LOCAL_SHAPE.*"2x1"'):
        resolve_local_topology(get_settings(PyTorch()), {"FLYTE_PYTORCH_LOCAL_SHAPE": shape}, [])


def test_pod_count_must_match_registration():
    with pytest.raises(RuntimeError, match="started 5 pods.*registered with 2"):
        resolve_pod_topology(get_settings(PyTorch(num_workers=1)), make_operator_env(0, 5), [], "host")


def test_elastic_pod_index_comes_from_its_name():
    settings, env = get_settings(Elastic(nnodes="1:12")), {"PET_RDZV_ENDPOINT": "job-worker-0:23456"}
    assert resolve_pod_topology(settings, env, [], "job-worker-10").pod_index == 10
    assert (
        resolve_pod_topology(settings, env | {"_F_WN": "job-worker-2"}, [], "a-node-with-host-network").pod_index == 2
    )
    with pytest.raises(RuntimeError, match="hostname"):
        resolve_pod_topology(settings, env, [], "other")


@pytest.mark.parametrize(
    "env",
    [
        make_operator_env(1, 2),
        {"LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "old", "RANK": "junk"},
        {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
        SLURM_STEP_ENV | {"SLURM_STEP_ID": "4294967290"},
        SLURM_STEP_ENV | {"SLURM_PTY_PORT": "40000"},
        SLURM_STEP_ENV | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"},
    ],
)
def test_stale_variables_and_slurm_allocations_are_not_launchers(env):
    assert isinstance(resolve_local_topology(get_settings(PyTorch(nproc_per_node=2)), env, []), Topology)


def test_slurm_step_is_an_external_launcher():
    launched = resolve_local_topology(get_settings(PyTorch(num_workers=1, nproc_per_node=2)), SLURM_STEP_ENV, [])
    assert isinstance(launched, ExternalLaunch)
    assert (launched.world, launched.address.host) == (World(3, 1, 1, 4, 2, 2), "gpu03")
    assert read_slurm_address(SLURM_STEP_ENV | {"MASTER_ADDR": "head", "MASTER_PORT": "5"}) == ("head", 5)
    with pytest.raises(ValueError, match="world of 2x2.*shape is 1x4"):
        resolve_local_topology(get_settings(PyTorch(nproc_per_node=4)), SLURM_STEP_ENV, [])


@pytest.mark.parametrize(
    ("env", "rank"),
    [({}, 0), ({"LOCAL_RANK": "2"}, 0), (SLURM_STEP_ENV, 3), (SLURM_STEP_ENV | {"RANK": "1", "WORLD_SIZE": "2"}, 1)],
)
def test_get_world_prefers_torch_variables_to_slurm(monkeypatch, env, rank):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert get_world().rank == rank
