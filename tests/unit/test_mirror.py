"""The persistent directory's watcher on real files, and the leader's decisions with fake nodes."""

import os
import subprocess
from concurrent.futures import Future
from dataclasses import replace

import pytest

from flytekitplugins.pytorch.repository.generations import NodeUpload
from flytekitplugins.pytorch.repository.write_watcher import WriteWatcher
from flytekitplugins.pytorch.supervisor.messages import Ending, MirrorStatus
from flytekitplugins.pytorch.supervisor.mirror_coordinator import FINAL_UPLOAD_TIMEOUT_SECONDS, MirrorCoordinator


@pytest.mark.parametrize(
    ("name", "mode", "stays_open", "is_write"),
    [
        ("history", "a", False, False),
        ("history", "a", True, False),
        ("train.log", "w", True, False),
        ("events.out.tfevents.1.host", "w", True, False),
        ("model.pt", "w", True, True),
        ("state.json", "w", True, True),
        ("step.txt", "w", False, True),
    ],
)
def test_only_an_append_to_a_log_is_no_write(tmp_path, name, mode, stays_open, is_write):
    watcher, file, results = WriteWatcher(tmp_path, lambda: [os.getpid()]), (tmp_path / name).open(mode), []
    for step in range(3):
        file = file if stays_open else file.close() or (tmp_path / name).open(mode)
        file.write(f"{step}\n" * (step + 1))
        file.flush() if stays_open else file.close()
        results.append(watcher.poll())
    assert results == [True, is_write, is_write]
    assert watcher.poll() == (is_write and stays_open)
    file.close()
    assert [watcher.poll(), watcher.poll()] == [is_write and stays_open, False]
    assert watcher.has_written_file == is_write


def test_file_that_a_subprocess_has_open_is_unfinished(tmp_path):
    watcher = WriteWatcher(tmp_path, lambda: [os.getpid()])
    with (tmp_path / "model.pt").open("w") as file:
        process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    assert [watcher.poll(), watcher.poll()] == [True, True]
    process.communicate()
    assert [watcher.poll(), watcher.poll()] == [True, False]
    (tmp_path / "model.pt").unlink()
    assert watcher.poll()


class FakeStore:
    base_path = ""

    def __init__(self, is_sharded=False):
        self.commits, self.is_sharded, self.path_count = [], is_sharded, 0

    def begin_round(self):
        return "", self.is_sharded

    def allocate_path(self):
        self.path_count += 1
        return f"generation-{self.path_count}"

    def commit(self, path, uploads, is_sharded, keeps_base):
        self.commits.append((path, len(uploads), keeps_base))


def run_now(function, *args):
    future = Future()
    future.set_result(function(*args))
    return future


IDLE = MirrorStatus(is_restored=True, is_quiet=True)
SAVED = replace(IDLE, write_count=3, is_due=True, has_written_file=True)
WRITING = replace(SAVED, is_quiet=False)
UPLOAD = NodeUpload(["mirror-0.json", ""], [])


def end(status, ending):
    return replace(status, ending=ending, is_interrupted=ending is not Ending.RETURNED)


@pytest.mark.parametrize(
    ("statuses", "was_sharded", "is_captured"),
    [
        ([SAVED, IDLE], False, True),
        ([IDLE, IDLE], False, False),
        ([SAVED, WRITING], False, False),
        ([SAVED, end(IDLE, Ending.ABRUPT)], False, False),
        ([end(SAVED, Ending.ABRUPT), end(SAVED, Ending.ABRUPT)], False, True),
        ([end(WRITING, Ending.ABRUPT), end(IDLE, Ending.CLEAN)], False, False),
        ([end(WRITING, Ending.CLEAN), end(WRITING, Ending.CLEAN)], False, True),
        ([end(WRITING, Ending.CLEAN), end(IDLE, Ending.ABRUPT)], False, True),
        ([end(WRITING, Ending.CLEAN), end(IDLE, Ending.ABRUPT)], True, False),
        ([end(WRITING, Ending.CLEAN), end(SAVED, Ending.ABRUPT)], False, False),
        ([end(SAVED, Ending.RETURNED), end(IDLE, Ending.RETURNED)], False, False),
    ],
)
def test_generation_is_captured_only_if_no_save_can_be_incomplete(statuses, was_sharded, is_captured):
    request = MirrorCoordinator(FakeStore(was_sharded), 2, run_now).step(dict(enumerate(statuses)), (), 1, False)
    assert bool(request.write_counts) == is_captured
    assert request.is_finished == (statuses[0].ending is not Ending.NONE and not is_captured)


@pytest.mark.parametrize("second_node", ["uploads", "has written", "is lost", "is lost after its upload"])
def test_generation_needs_every_node(second_node):
    coordinator = MirrorCoordinator(store := FakeStore(), 3, run_now)
    request = coordinator.step({0: SAVED, 1: IDLE}, (), 1, False)
    assert request.write_counts == {0: 3, 1: 0}
    uploaded = replace(SAVED, answered_path=request.path, upload=UPLOAD)
    coordinator.step({0: uploaded, 1: IDLE}, (), 2, False)
    assert not store.commits
    status = {"has written": replace(WRITING, answered_path=request.path), "is lost": IDLE}.get(second_node, uploaded)
    coordinator.step({0: uploaded, 1: status}, [1] * ("lost" in second_node), 3, False)
    assert store.commits == [(request.path, 2, True)] * (status is uploaded)


@pytest.mark.parametrize(("seconds", "is_overdue"), [(FINAL_UPLOAD_TIMEOUT_SECONDS + 2, False), (2, True)])
def test_last_upload_has_a_bound(seconds, is_overdue):
    coordinator, statuses = MirrorCoordinator(FakeStore(), 1, run_now), {0: end(WRITING, Ending.CLEAN)}
    assert not coordinator.step(statuses, (), 1, False).is_finished
    assert coordinator.step(statuses, (), seconds, is_overdue).is_finished
