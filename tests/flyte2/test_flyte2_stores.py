"""The SDK's file system, which is built on obstore, in the operations that the repository uses."""

import os
from pathlib import Path

import pytest
import torch
from object_stores import open_azure_bucket
from programs import TESTS

from flytekitplugins.pytorch import cli
from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.errors import AccessDeniedError
from flytekitplugins.pytorch.flyte2.filesystem import get_filesystem
from flytekitplugins.pytorch.flyte2.job_context import Flyte2JobContext
from flytekitplugins.pytorch.rank_context import RankContext, use_rank_context
from flytekitplugins.pytorch.repository.layout import CheckpointRepository


@pytest.fixture(scope="module")
def azure_bucket(tmp_path_factory):
    with open_azure_bucket(tmp_path_factory.mktemp("azure")) as bucket:
        yield bucket


@pytest.fixture(params=["bucket", "azure_bucket"])
def root(request, tmp_path, monkeypatch):
    store = request.getfixturevalue(request.param)
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    return f"{store.url}/{tmp_path.name}"


def test_repository_operations_follow_fsspec(root):
    repository, data = CheckpointRepository(get_filesystem(root), [root]), os.urandom(23 << 20)
    names = ["empty", "large", "a b#c?d%41[e]é*"]
    for name, buffers in zip(names, ([], [data[:7], memoryview(data)[7:]], [b"odd"]), strict=True):
        repository.write_file(f"{root}/{name}", buffers)
    assert repository.list_file_sizes(root) == dict(zip(names, (0, len(data), 3), strict=True))
    assert [repository.read_bytes(f"{root}/{name}") for name in names] == [b"", data, b"odd"]
    for start, end in ((5, 9), (5, 5), (len(data) - 1, len(data) + 5)):
        assert repository.read_bytes(f"{root}/large", start, end) == data[start:end]
    assert (repository.list_names(f"{root}/missing"), repository.get_file_size(f"{root}/missing")) == ([], None)


def test_checkpoints_are_saved_pruned_and_loaded(root):
    model, extras = torch.nn.Linear(2, 1), {"empty": torch.zeros(0)}
    with use_rank_context(RankContext(job_context=Flyte2JobContext())):
        with Checkpoints(model, folder=root, keep=1, extras=extras) as checkpoints:
            for step in (1, 2, 3):
                checkpoints.save(step)
        with Checkpoints(loaded := torch.nn.Linear(2, 1), folder=root, extras=extras) as checkpoints:
            assert checkpoints.load(required=True) == 3
    assert torch.equal(loaded.weight, model.weight)
    assert len(get_filesystem(root).ls(f"{root}/default")) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["format-1", "format-2/steps"])
def test_earlier_formats_are_read_from_a_store(root, tmp_path, monkeypatch, name):
    monkeypatch.setattr(cli, "get_ambient_job_context", Flyte2JobContext)
    for path in filter(Path.is_file, (directory := TESTS / "data" / name).rglob("*")):
        get_filesystem(root).put_file(str(path), f"{root}/{path.relative_to(directory)}")
    for source, output_name in ((root, "remote"), (directory, "local")):
        with use_rank_context(RankContext(job_context=Flyte2JobContext())):
            cli.main(["checkpoint", "export", str(source), str(tmp_path / output_name)], standalone_mode=False)
    assert (tmp_path / "remote").read_bytes() == (tmp_path / "local").read_bytes()


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_denied_access_is_recognized(bucket, monkeypatch, method):
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    repository = CheckpointRepository(get_filesystem(bucket.url), [])
    with bucket.inject_fault(f"{method} .*denied", 403), pytest.raises(AccessDeniedError):
        repository.write_file("s3://flyte/denied/file", [b"data"]) if method == "PUT" else repository.list_names(
            "s3://flyte/denied"
        )
