"""Any number of ranks as threads, which run the plugin's real writer. Queues stand in for gloo."""

import queue
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import torch

from flytekitplugins.pytorch.checkpoint import replicas, writer
from flytekitplugins.pytorch.checkpoint import tensors as tensors_module
from flytekitplugins.pytorch.checkpoint.group import CheckpointGroup
from flytekitplugins.pytorch.checkpoint.snapshot import Snapshot
from flytekitplugins.pytorch.checkpoint.state_entries import ValueEntry
from flytekitplugins.pytorch.repository.blocks import write_rank_file
from flytekitplugins.pytorch.repository.layout import CheckpointRepository
from flytekitplugins.pytorch.repository.manifest import FORMAT


class ThreadGroup(CheckpointGroup):
    def __init__(self, rank, size, queues):
        self.rank, self.size, self._queues = rank, size, queues

    def send(self, rank, data):
        self._queues[self.rank, rank].put(data)

    def receive(self, rank):
        return self._queues[rank, self.rank].get(timeout=300)


def run_ranks(size, function):
    """Call `function(group)` in each rank, and return the results."""
    queues = {}
    groups = [ThreadGroup(rank, size, queues) for rank in range(size)]
    for group in groups[1:]:
        queues[group.rank, group.parent], queues[group.parent, group.rank] = queue.SimpleQueue(), queue.SimpleQueue()
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, groups))


def make_snapshot(tensors, rank, size, is_sharded):
    """Describe each rank's rows as FSDP2 does, or give it all rows and a buffer of its own as DDP does."""
    snapshot = Snapshot()
    shards = [(tensor.chunk(size) + (tensor[:0],) * size)[rank] for tensor in tensors]
    snapshot.add(ValueEntry("model", shards if is_sharded else [*tensors, torch.tensor([rank])]))
    records = snapshot.indexes["model"]["tensors"]
    for record, tensor in zip(records if is_sharded else (), tensors, strict=False):
        record |= {"shape": list(tensor.shape), "placements": [0]}
        for piece in record["pieces"]:
            piece["offset"] = (rank * -(-len(tensor) // size),)
    records[-1]["follows"] = not is_sharded
    return snapshot


def write_checkpoint(directory, snapshots):
    """Return the arguments with which a `CheckpointReader` opens it."""
    repository = CheckpointRepository(fsspec.filesystem("file", auto_mkdir=True), [str(directory)])
    path = repository.get_checkpoint_path(10**8, "0" * 8)

    def write_own_file(group):
        replicas.compute_digests(blocks := snapshots[group.rank].serialize(), ThreadGroup(0, 1, {}))
        rank_file, fields = writer.plan_files(snapshots[group.rank], blocks, 1, group, is_split=False)
        write_rank_file(repository, path, group.rank, [block.data for block in rank_file.blocks], rank_file.part_size)
        return fields

    fields = run_ranks(len(snapshots), write_own_file)
    return path, fields[0] | {"format": FORMAT}, repository


def read_shards(reader, rank, size):
    """Return the rows of each tensor that `rank` of `size` would hold under FSDP2, or all rows under DDP."""

    def select_rows(tensor, **_):
        start = rank * (length := -(-len(tensor) // size)) if is_sharded else 0
        rows = tensor[start : start + length] if is_sharded else tensor
        shards.append(rows)
        return [((start,), rows)] if len(rows) else []

    shards, is_sharded = [], bool(reader.indexes["model"]["tensors"][0]["placements"])
    with mock.patch.object(tensors_module, "get_local_shards", select_rows):
        reader.read(ValueEntry("model", None))
    return shards
