import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flytekitplugins.pytorch.digests import hash_value
from flytekitplugins.pytorch.repository import manifest

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.text(max_size=3),
    lambda items: st.lists(items, max_size=4) | st.dictionaries(st.text(max_size=2), items, max_size=3),
    max_leaves=8,
)
LOCATION = [0, 0, 1, "digest"]
MANIFEST = {
    "format": 3,
    "step": 1,
    "world_size": 1,
    "entries": {"model": [{"index": LOCATION, "ranks": [0]}]},
    "plain": [],
    "writer": {"run_id": "a", "attempt": 0, "round": 0},
    "inputs": {"lr": "0.1"},
    "age": 1.5,
}


@given(JSON_VALUES, JSON_VALUES)
def test_digests_are_equal_exactly_for_equal_values(first, second):
    assert hash_value(first) == hash_value(pickle.loads(pickle.dumps(first)))
    assert (hash_value(first) == hash_value(second)) == (
        json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    )


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize(
    "make_value",
    [
        lambda number: torch.full((8, 3, 64, 64), number).bfloat16().permute(0, 2, 3, 1),
        lambda number: torch.eye(3).mul(number).to_sparse(),
        lambda number: torch.nested.nested_tensor([torch.ones(2), torch.ones(3) * number], layout=torch.jagged),
        lambda number: np.array([{"a": number}]),
        lambda number: pd.DataFrame({"text": ["a", "b"], "score": [0, number]}),
        lambda number: {"ids": {number, 7}, "function": make_cycle(number)},
    ],
)
def test_digest_depends_on_contents(make_value, is_sampled):
    first, same, other = (hash_value(make_value(number), is_sampled) for number in (1, 1, 2))
    assert first == same != other


def make_cycle(number):
    class Node:
        pass

    node = Node()
    node.parent, node.number = node, number
    return node


@given(st.sampled_from(sorted(MANIFEST)), JSON_VALUES, st.booleans())
def test_edited_manifest_is_valid_or_reported_as_corrupt(key, value, is_removed):
    edited = copy.deepcopy(MANIFEST) | {key: value}
    if is_removed:
        del edited[key]
    try:
        decoded = manifest.decode_manifest(manifest.encode_manifest(edited))
    except manifest.CorruptionError:
        return
    assert decoded == edited
    assert all(type(decoded[name]) is type(MANIFEST[name]) for name in ("step", "world_size", "entries", "plain"))


@pytest.mark.parametrize("name", ["../escaped", "/escaped", ".", "", "a\0b"])
def test_file_outside_the_checkpoint_is_rejected(name):
    def decode(file_name):
        return manifest.decode_manifest(
            manifest.encode_manifest({"format": 2, "step": 1, "files": {file_name: ["file-0-0", 1, ""]}})
        )

    assert decode("a/b")["step"] == 1
    with pytest.raises(manifest.CorruptionError):
        decode(name)


def test_manifest_lists_equal_indexes_once():
    locations = [{"model": [rank, 0, 1, "same"], "random": [rank, 1, 1, str(rank % 2)]} for rank in range(3)]
    entries = manifest.merge_entry_locations(locations)
    assert {key: [variant["ranks"] for variant in variants] for key, variants in entries.items()} == {
        "model": [[0, 1, 2]],
        "random": [[0, 2], [1]],
    }
