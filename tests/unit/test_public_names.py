"""Each public name has a complete docstring."""

import enum
import inspect
import re

import pytest

from flytekitplugins import pytorch
from flytekitplugins.pytorch.checkpoint import Checkpoints, FolderCheckpoints, load_weights


@pytest.mark.parametrize(
    "public", [*(getattr(pytorch, name) for name in pytorch.__all__), Checkpoints, FolderCheckpoints, load_weights]
)
def test_public_docstring_has_every_field_and_an_example(public):
    if isinstance(public, enum.EnumMeta):
        fields = set(public.__members__)
    else:
        fields = set() if public is pytorch.JobFailedError else set(inspect.signature(public).parameters)
    assert fields <= set(re.findall(r"^ +(\w+): \S", public.__doc__, re.MULTILINE))
    assert "Example:" in public.__doc__
