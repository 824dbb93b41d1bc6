"""What a save's coordination, a load at another world size and the report cost at 64, 256 and 1,024 ranks.

Threads stand in for the ranks, so the figures are CPU time and requests, and not a cluster's wall time.
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated_ranks import make_snapshot, read_shards, run_ranks, write_checkpoint

from flytekitplugins.pytorch.checkpoint import writer
from flytekitplugins.pytorch.checkpoint.reader import CheckpointReader
from flytekitplugins.pytorch.checkpoint.snapshot import StagedBlock
from flytekitplugins.pytorch.report import page
from flytekitplugins.pytorch.report.metrics import MAX_GAUGE_RANKS, Gauge, Metrics
from flytekitplugins.pytorch.report.summary import RunSummary
from flytekitplugins.pytorch.repository.blocks import BlockReader

BLOCK_COUNT, RANKS_PER_POD = 900, 8


def measure_assignment(size, is_sharded):
    """Return the CPU seconds of all ranks together, and of the busiest."""

    def assign(group):
        blocks = {
            (group.rank * is_sharded << 32 | index).to_bytes(16).hex(): StagedBlock(4, b"data")
            for index in range(BLOCK_COUNT)
        }
        start_time = time.thread_time()
        writer._assign_writers(blocks, group)
        return time.thread_time() - start_time

    seconds = run_ranks(size, assign)
    return sum(seconds), max(seconds)


def count_index_reads(size, is_sharded):
    """Return how many indexes one rank of three quarters as many reads."""
    tensors, counts, read_indexes = (
        [torch.randn(length) for length in (4096, 11008, 32000, 1500)],
        [],
        BlockReader.read_indexes,
    )

    def count_and_read(reader, locations):
        counts.append(len(locations := list(locations)))
        return read_indexes(reader, locations)

    with tempfile.TemporaryDirectory() as directory, mock.patch.object(BlockReader, "read_indexes", count_and_read):
        stored = write_checkpoint(directory, [make_snapshot(tensors, rank, size, is_sharded) for rank in range(size)])
        read_shards(CheckpointReader(*stored, size // 2, size * 3 // 4), size // 2, size * 3 // 4)
    return sum(counts)


def measure_report(size):
    """Return the leader's CPU seconds for one page, from the pods' messages."""
    messages, pod_count = {}, size // RANKS_PER_POD
    for pod in range(pod_count):
        metrics = Metrics()
        for gauge in Gauge:
            for rank in range(pod * RANKS_PER_POD, (pod + 1) * RANKS_PER_POD):
                for second in range(48):
                    metrics.get_gauge(gauge, rank).add(second, (rank + second) % 7)
        messages[str(pod)] = metrics.select_ranks(max(1, MAX_GAUGE_RANKS // pod_count)).to_json()
    start_time = time.process_time()
    summary = RunSummary(0).add_round(48, {pod: Metrics.from_json(data) for pod, data in messages.items()}, False)
    page.render_running_page(summary, [], "")
    summary.to_json()
    return time.process_time() - start_time


if __name__ == "__main__":
    measure_report(RANKS_PER_POD)  # It loads the template.
    for size in (64, 256, 1024):
        print(f"{size} ranks: report {measure_report(size):.2f} s")
        for name, is_sharded in (("DDP", False), ("FSDP2", True)):
            total, maximum = measure_assignment(size, is_sharded)
            read_count = count_index_reads(size, is_sharded)
            print(f"  {name}: assignment {total:.2f} s in all, {maximum:.3f} s at most; {read_count} index reads")
