"""Only one live job writes a training in a `folder`."""

import json
import os
import signal
import time

import fsspec
import pytest
import torch
from programs import wait_until
from tasks import identities
from tasks.common import read_markers
from tasks.identities import fit

from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.repository.layout import CheckpointRepository
from flytekitplugins.pytorch.repository.lease import Writer, _LeaseFile


@pytest.fixture(autouse=True)
def renew_often(set_constant):
    set_constant("repository.lease.RENEWAL_SECONDS", 0.1)


@pytest.fixture
def start_writer(submit, tmp_path):
    def start(marker, **options):
        job = submit(identities.hold_training, {"directory": str(tmp_path), "marker": marker}, **options).start()
        job.wait_until(lambda: read_markers(tmp_path, marker), "the first save")
        return job

    return start


def open_checkpoints(tmp_path):
    return Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path / "saved")


def edit_lease(tmp_path, **fields):
    [path] = tmp_path.glob("saved/.default.leases/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_live_job_excludes_other_writers_but_no_reader(start_writer, tmp_path):
    job = start_writer("first")
    reader = open_checkpoints(tmp_path)
    assert reader.load() == 1
    for write in (lambda: reader.save(7), lambda: next(open_checkpoints(tmp_path).steps("ab"))):
        with pytest.raises(ValueError, match=rf"Another live job \(run_id={read_markers(tmp_path, 'first')[0]}\)"):
            write()
    (tmp_path / "go-first").touch()
    assert job.get_outputs() == 2
    assert not list(tmp_path.glob("saved/.*/*.json"))
    with pytest.raises(ValueError, match="has saved .* in the meantime"):
        reader.save(7)
    assert open_checkpoints(tmp_path).load() == 2


def test_newer_attempt_supersedes_a_live_one(start_writer, tmp_path):
    first = start_writer("first")
    second = start_writer("second", previous=first)
    (tmp_path / "go-first").touch()
    assert "A newer attempt of this execution has taken over" in first.get_failure().message
    (tmp_path / "go-second").touch()
    assert second.get_outputs() == open_checkpoints(tmp_path).load() == 3


@pytest.mark.parametrize("holder", ["on this machine", "on another machine", "long dead"])
def test_lease_of_a_dead_job_expires(start_writer, tmp_path, set_constant, caplog, holder):
    job = start_writer("first")
    job.close()
    if holder != "on this machine":
        edit_lease(tmp_path, machine="another", time=time.time() - 3600 * (holder == "long dead"))
    if holder == "on another machine":
        set_constant("repository.lease.EXPIRY_SECONDS", 0.3)
    open_checkpoints(tmp_path).save(5)
    assert ("to see if it is alive" in caplog.text) == (holder == "on another machine")
    assert open_checkpoints(tmp_path).load() == 5


def test_job_that_was_paused_past_its_lease_commits_nothing(start_writer, tmp_path, set_constant):
    job = start_writer("first")
    pid = json.loads(next(tmp_path.glob("saved/.*/*.json")).read_text())["pid"]
    os.kill(pid, signal.SIGSTOP)
    set_constant("repository.lease.EXPIRY_SECONDS", 0.3)
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save(5)
        os.kill(pid, signal.SIGCONT)
        (tmp_path / "go-first").touch()
        assert "Another live job" in job.get_failure().message
    assert open_checkpoints(tmp_path).load() == 5


@pytest.mark.parametrize("text", ["", "[1]", '{"token": 3}'])
def test_damaged_lease_is_replaced_and_then_released(tmp_path, text):
    (tmp_path / ".default.leases").mkdir()
    (tmp_path / ".default.leases" / "old.json").write_text(text)
    assert len(fit(tmp_path).steps) == 8
    wait_until(lambda: not list(tmp_path.glob(".*/*")), "the release")


def test_renewal_that_overlaps_a_takeover_does_not_undo_it(tmp_path):
    repository = CheckpointRepository(fsspec.filesystem("file", auto_mkdir=True), [f"{tmp_path}/default"])
    old, new = (_LeaseFile(repository, Writer("run", attempt, 0)) for attempt in (0, 1))
    old.acquire()
    new.acquire()
    old._write()  # It had checked its lease just before the takeover.
    new.validate()
    with pytest.raises(ValueError, match="A newer attempt"):
        old.validate()
