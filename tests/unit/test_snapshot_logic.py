"""Overlapped copies, the division of replicas, the memory limit, rank files in parts, and the compile cache."""

import math
import os
import threading
from unittest import mock

import fsspec
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.pytorch.checkpoint import Checkpoints, memory_limit, replicas
from flytekitplugins.pytorch.checkpoint.stager import StagedSnapshot
from flytekitplugins.pytorch.job_context import JobContext
from flytekitplugins.pytorch.launcher.compile_cache import keep_compile_cache
from flytekitplugins.pytorch.repository import blocks, transfers
from flytekitplugins.pytorch.repository.layout import CheckpointRepository
from flytekitplugins.pytorch.repository.manifest import CorruptionError
from flytekitplugins.pytorch.supervisor.messages import PodStatus
from flytekitplugins.pytorch.supervisor.snapshot_uploader import select_snapshots


def make_training():
    model = torch.nn.Linear(128, 128, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(128)).sum().backward()
    optimizer.step()
    return model, optimizer, optimizer.state[model.weight]


@pytest.fixture
def may_copy(monkeypatch):
    """An event that a save's background copying waits for."""
    event, finish = threading.Event(), StagedSnapshot.finish
    monkeypatch.setattr(StagedSnapshot, "finish", lambda self: event.wait(60) and finish(self))
    return event


@pytest.mark.parametrize("alias", ["tensor", "data", "later array", "earlier array", "shared memory"])
def test_change_during_the_background_copy_does_not_reach_the_checkpoint(tmp_path, may_copy, alias):
    model, optimizer, state = make_training()
    expected, moment = [model.weight.detach().clone(), state["exp_avg"].clone()], state["exp_avg"]
    early = {"earlier array": moment.numpy, "shared memory": moment.share_memory_}.get(alias, lambda: None)()
    with Checkpoints(model, optimizer, folder=tmp_path) as checkpoints:
        checkpoints.save(1, wait=False)
        assert torch._C._is_cow_tensor(moment) == (early is None)
        target = {"tensor": lambda: moment, "data": lambda: moment.data, "later array": moment.numpy}.get(
            alias, lambda: early
        )()
        target[...] = model.weight.data[...] = 7
        assert (moment == 7).all()
        may_copy.set()
        checkpoints.load()
    torch.testing.assert_close([model.weight, optimizer.state[model.weight]["exp_avg"]], expected, rtol=0, atol=0)


def test_step_waits_for_the_copy_and_keeps_its_memory(tmp_path, may_copy):
    model, optimizer, state = make_training()
    address = state["exp_avg"].data_ptr()
    with Checkpoints(model, optimizer, folder=tmp_path) as checkpoints:
        checkpoints.save(1, wait=False)
        threading.Timer(0.05, may_copy.set).start()
        optimizer.step()
        assert may_copy.is_set()
        assert not torch._C._is_cow_tensor(state["exp_avg"])
        assert state["exp_avg"].data_ptr() == address


@pytest.mark.filterwarnings("ignore")
def test_compiled_step_waits_too(tmp_path, may_copy):
    model, optimizer, state = make_training()
    (step := torch.compile(optimizer.step, backend="eager"))()
    expected = state["exp_avg"].clone()
    with Checkpoints(model, optimizer, folder=tmp_path) as checkpoints:
        checkpoints.save(1, wait=False)
        threading.Timer(0.05, may_copy.set).start()
        step()
        assert may_copy.is_set()
        checkpoints.load()
    assert torch.equal(optimizer.state[model.weight]["exp_avg"], expected)


@given(st.lists(st.sets(st.integers(1, 20)), min_size=1, max_size=8))
def test_each_replica_has_one_owner_that_holds_it(sizes_by_rank):
    owners = replicas.assign_owners([{str(size): size for size in sizes} for sizes in sizes_by_rank])
    assert set(map(int, owners)) == set().union(*sizes_by_rank)
    assert all(int(key) in sizes_by_rank[owner] for key, owner in owners.items())
    owners = replicas.assign_owners([{str(size): size for size in sizes_by_rank[0]}] * 3)
    loads = [sum(int(key) for key, owner in owners.items() if owner == rank) for rank in range(3)]
    assert max(loads) - min(loads) <= max(sizes_by_rank[0], default=0)


@given(st.sets(st.integers(0, 99), min_size=1, max_size=4), st.sampled_from([1, -(2**31)]))
def test_fingerprint_changes_with_any_bits(indexes, mask):
    changed = (words := torch.arange(100, dtype=torch.int32)).clone()
    changed[list(indexes)] ^= mask
    tensors = [words, words.clone(), changed, words.flip(0), torch.zeros(3, dtype=torch.uint8)]
    with mock.patch.object(replicas, "_CHUNK_WORDS", 32):
        keys = replicas.compute_fingerprints(dict(enumerate(tensors)))
    replicas._get_factors.cache_clear()
    assert (keys[0] == keys[1], len(set(keys.values())), 4 in keys) == (True, 3, False)


@pytest.mark.parametrize(("version", "oom_kill_count"), [(1, 0), (2, 0), (1, 1), (2, 1)])
def test_free_memory_follows_the_tightest_cgroup(tmp_path, monkeypatch, version, oom_kill_count):
    files, root = getattr(memory_limit, f"_VERSION_{version}"), tmp_path / ("memory" if version == 1 else "")
    for path, limit in (("pod", 1000), ("pod/container", "max" if version == 2 else 2**63 - 4096)):
        (root / path).mkdir(parents=True)
        statistics = f"{files.statistic_prefix}active_file 100\n{files.statistic_prefix}inactive_file 200\nshmem 50\n"
        contents = {
            files.limit: limit,
            files.usage: 700,
            files.events: f"oom_kill {oom_kill_count}",
            "memory.stat": statistics,
        }
        for name, text in contents.items():
            (root / path / name).write_text(str(text))
    (tmp_path / "cgroup").write_text("4:memory:/pod/container\n1:cpu:/" if version == 1 else "0::/pod/container")
    monkeypatch.setattr(memory_limit, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory_limit, "CGROUP_MEMBERSHIPS", tmp_path / "cgroup")
    assert memory_limit.measure_free_bytes() == (-math.inf if oom_kill_count else 500)


def test_only_complete_and_endangered_snapshots_are_uploaded():
    first = PodStatus("", 1, snapshots={"a/1-x": (1, 2), "a/2-x": (1, 2), "a/10-x": (1, 2), "b/1-x": (1, 2)})
    shares = {"a/1-x": (1, 2), "a/2-x": (1, 2), "b/1-x": (1, 2)}
    assert select_snapshots([first, PodStatus("", 1, snapshots=shares)], False) == []
    assert select_snapshots([first, PodStatus("", 1, snapshots=shares)], True) == ["a/2-x", "b/1-x"]
    assert select_snapshots([first, PodStatus("", 1, True, snapshots=shares)], False) == ["a/2-x", "b/1-x"]
    assert select_snapshots([first, PodStatus("", 1, True)], True) == []


def write_blocks(repository, contents, part_size):
    """Return a reader, and the blocks' locations."""
    path, sizes = repository.get_checkpoint_path(10**8, "0" * 8), list(map(len, contents))
    blocks.write_rank_file(repository, path, 0, contents, part_size)
    locations = [[0, sum(sizes[:i]), sizes[i], xxhash.xxh3_128_hexdigest(data)] for i, data in enumerate(contents)]
    return blocks.BlockReader(repository, path, {"rank_files": [[sum(sizes), part_size]]}), locations


@settings(max_examples=50)
@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1, max_size=8), st.integers(3, 60), st.data())
def test_any_blocks_are_read_back_from_parts(contents, part_size, data):
    repository, results = CheckpointRepository(fsspec.filesystem("memory"), ["/parts"]), {}
    reader, locations = write_blocks(repository, contents, part_size)
    indexes = data.draw(st.lists(st.sampled_from(range(len(contents)))))
    with mock.patch.multiple(blocks, _MAX_REQUEST_BYTES=11, _MAX_GAP_BYTES=3):
        reader.read_blocks([locations[index] for index in indexes], lambda i, block: results.update({i: bytes(block)}))
    assert results == {position: contents[index] for position, index in enumerate(indexes)}


def test_small_reads_are_merged_and_a_damaged_part_is_corruption(bucket, tmp_path):
    repository = CheckpointRepository(bucket.files, [f"{bucket.url}/{tmp_path.name}"])
    reader, locations = write_blocks(repository, [os.urandom(100) for _ in range(300)], 10_000)
    reader.read_blocks(locations, lambda *_: None)
    requests = [line for line in bucket.requests.read_text().splitlines() if f"/flyte/{tmp_path.name}/" in line]
    assert [sum(method in line for line in requests) for method in ("PUT", "GET", "POST")] == [3, 3, 0]
    part = f"{repository.get_checkpoint_path(10**8, '0' * 8)}/rank-0.2.bin"
    for contents in (bytes(10_000), b"short", None):
        bucket.files.pipe_file(part, contents) if contents else bucket.files.rm_file(part)
        with pytest.raises(CorruptionError):
            reader.read_block(locations[-1])


@given(st.integers(1, 1 << 40))
def test_parts_fill_all_connections(file_size):
    assert transfers.MIN_PART_BYTES <= (part_size := transfers.choose_part_size(file_size)) <= transfers.MAX_PART_BYTES
    assert part_size == transfers.MIN_PART_BYTES or math.ceil(file_size / part_size) % 10 == 0


def test_compile_cache_passes_through_attempts(tmp_path):
    def run_attempt(number, pod_index, new_files):
        context, directory = JobContext(), tmp_path / f"cache-{number}"
        context.get_checkpoint_roots = lambda: [f"{tmp_path}/root-{number}", f"{tmp_path}/root-{number - 1}"]
        with keep_compile_cache(context, {"TORCHINDUCTOR_CACHE_DIR": str(directory)}, pod_index):
            for name, data in new_files.items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(data)
        return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*.*")}

    kept_files = {"fxgraph/a.bin": b"graph", "b.so": b"\x7fELF"}
    run_attempt(0, 0, kept_files | {"torn.so": bytes(9), "locks/c.lock": b""})
    assert run_attempt(1, 3, {}) == run_attempt(2, 3, {}) == kept_files
