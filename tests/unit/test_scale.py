"""The tree of ranks, the writer and the reader at world sizes that only threads can have here."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_ranks import ThreadGroup, make_snapshot, read_shards, run_ranks, write_checkpoint

from flytekitplugins.pytorch.checkpoint import writer
from flytekitplugins.pytorch.checkpoint.reader import CheckpointReader
from flytekitplugins.pytorch.checkpoint.snapshot import StagedBlock
from flytekitplugins.pytorch.diagnostics.classification import PeerError
from flytekitplugins.pytorch.repository.blocks import BlockReader

few_examples = settings(max_examples=25)


@given(st.integers(1, 1100))
def test_tree_reaches_each_rank_once_with_few_connections(size):
    groups = [ThreadGroup(rank, size, {}) for rank in range(size)]
    assert sorted(child for group in groups for child in group.children) == list(range(1, size))
    assert all(groups[child].parent == group.rank for group in groups for child in group.children)
    assert max(len(group.children) + bool(group.rank) for group in groups) <= (size - 1).bit_length()


@few_examples
@given(st.integers(1, 20))
def test_results_are_in_the_order_of_the_ranks(size):
    def gather(group):
        return group.run_on_all_ranks(lambda: group.rank), group.collect_on_rank_zero(lambda: group.rank)

    results = run_ranks(size, gather)
    assert all(gathered == list(range(size)) for gathered, _ in results)
    assert results[0][1] == list(range(size))


def test_error_in_one_rank_reaches_all():
    def divide(group):
        with pytest.raises((ZeroDivisionError, PeerError), match="division") as caught:
            group.run_on_all_ranks(lambda: 1 / (group.rank - 5))
        return caught.type

    assert run_ranks(7, divide) == [PeerError] * 5 + [ZeroDivisionError, PeerError]


@few_examples
@given(st.lists(st.sets(st.integers(0, 12), min_size=1), min_size=1, max_size=9))
def test_each_block_is_written_once_where_all_ranks_expect_it(numbers_by_rank):
    blocks = [
        {f"{number:02x}".ljust(32, "0"): StagedBlock(number, bytes([number]) * number) for number in numbers}
        for numbers in numbers_by_rank
    ]
    results = run_ranks(len(blocks), lambda group: writer._assign_writers(blocks[group.rank], group))
    files = [b"".join(block.data for block in own_blocks) for _, own_blocks in results]
    assert sum(map(len, files)) == sum(set().union(*numbers_by_rank))
    for rank_blocks, (locations, _) in zip(blocks, results, strict=True):
        assert {
            digest: files[rank][offset : offset + size] for digest, (rank, offset, size, _) in locations.items()
        } == {digest: block.data for digest, block in rank_blocks.items()}


@pytest.mark.parametrize("is_sharded", [False, True])
def test_load_at_another_size_reads_only_the_indexes_that_it_needs(tmp_path, is_sharded):
    tensors = [torch.randn(length) for length in (640, 100, 5)]
    stored = write_checkpoint(tmp_path, [make_snapshot(tensors, rank, 64, is_sharded) for rank in range(64)])
    shards_by_rank, read_indexes = [], BlockReader.read_indexes
    for rank in range(24):
        locations = []
        with mock.patch.object(
            BlockReader,
            "read_indexes",
            lambda self, items, seen=locations: read_indexes(self, [seen.append(item) or item for item in items]),
        ):
            shards_by_rank.append(read_shards(CheckpointReader(*stored, rank, 24), rank, 24))
        assert len(locations) <= (9 if is_sharded else 1)
    for index, tensor in enumerate(tensors):
        shards = [shards[index] for shards in shards_by_rank]
        assert torch.equal(torch.cat(shards) if is_sharded else shards[-1], tensor)
