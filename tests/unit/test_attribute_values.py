import collections
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flytekitplugins.pytorch.checkpoint import tensors
from flytekitplugins.pytorch.integrations import attribute_values as values

MODEL = torch.nn.Linear(2, 2)
SCALARS = (
    st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.floats(allow_nan=False) | st.text("ab/", max_size=3)
)
VALUES = st.recursive(
    SCALARS | st.sets(st.integers(0, 5)),
    lambda items: (
        st.lists(items, max_size=3)
        | st.tuples(items, items)
        | st.builds(collections.deque, st.lists(items, max_size=3), st.none() | st.just(3))
        | st.dictionaries(SCALARS, items, max_size=3)
        | st.builds(collections.defaultdict, st.just(list), st.dictionaries(SCALARS, items, max_size=3))
    ),
    max_leaves=6,
)


def round_trip(value, live=None):
    stored = tensors.deserialize(tensors.serialize(values.encode(value, values.ModelTensors(MODEL))))
    return values.decode(stored, live, values.ModelTensors(MODEL), str)


@given(VALUES, VALUES)
def test_plain_data_keeps_its_value_and_type(value, live):
    decoded = round_trip(value, live)
    assert (decoded, type(decoded)) == (value, type(value))


@pytest.mark.parametrize("make_array", [torch.zeros, np.zeros])
def test_fingerprint_changes_with_one_element(make_array):
    array = make_array(100_000)
    fingerprint = values.take_fingerprint({"bank": array}, is_sampled=False)
    assert values.take_fingerprint({"bank": array}, is_sampled=False) == fingerprint
    np.asarray(array)[1] = 1
    assert values.take_fingerprint({"bank": array}, is_sampled=False) != fingerprint


def test_generator_continues_its_sequence():
    generator = random.Random(3)
    assert round_trip(generator).random() == generator.random()


def test_alias_of_a_weight_stays_an_alias():
    assert round_trip(MODEL.weight.data).data_ptr() == MODEL.weight.data_ptr()


@pytest.mark.parametrize("value", [[MODEL.weight], MODEL.weight.data[1], object(), {"file": iter(())}])
def test_reference_to_a_live_object_is_not_stored(value):
    with pytest.raises(values.UnstorableError):
        round_trip(value)
