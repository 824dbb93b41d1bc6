"""Stores and restores real directories, in a repository on the local disk."""

import os
import stat
import sys
import tempfile
from pathlib import Path

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.pytorch.repository import packs, tracked_directory
from flytekitplugins.pytorch.repository.file_index import FileEntry, FileIndex, make_index, read_indexes, write_index
from flytekitplugins.pytorch.repository.generations import merge_generation
from flytekitplugins.pytorch.repository.layout import CheckpointRepository
from flytekitplugins.pytorch.repository.manifest import CorruptionError
from flytekitplugins.pytorch.repository.tracked_directory import DirectoryRestoration, TrackedDirectory
from flytekitplugins.pytorch.storage import redact_url

opened_paths = None
sys.addaudithook(lambda event, args: event == "open" and opened_paths is not None and opened_paths.append(args[0]))


class Store:
    def __init__(self, root):
        self.root, self.directory = root, root / "files"
        self.directory.mkdir()
        self.repository = CheckpointRepository(fsspec.filesystem("file", auto_mkdir=True), [f"{root}/training"])
        self.tracked, (self.number, self.token) = TrackedDirectory(self.directory), self.repository.allocate_writer()

    def save(self, after_capture=lambda: None):
        """Return the number of uploaded bytes."""
        self.number += 1
        self.path = self.repository.get_checkpoint_path(self.number, self.token)
        writer = packs.StagingPackWriter(self.number, self.root / "scratch")
        capture = self.tracked.capture(writer)
        after_capture()
        writer.upload(self.repository, self.path)
        self.location = write_index(self.repository, self.path, "folder-0.json", capture.index)
        manifest = {"format": 3, "step": 1, "folder": [self.location], "packs": list(capture.index.pack_sizes)}
        self.repository.commit(self.path, ["folder-0.json"], manifest)
        self.repository.prune(self.path, 1)
        self.tracked.stored = capture
        return sum(writer.pack_sizes.values())

    def restore(self, name="restored"):
        [index] = read_indexes(self.repository, self.path, [self.location])
        restoration = DirectoryRestoration(TrackedDirectory(self.root / name), self.repository, self.path, index)
        restoration.download(self.root / "scratch")
        restoration.install()
        return describe(self.root / name)

    def list_packs(self):
        return list((self.root / "training" / "packs").iterdir())


def describe(directory):
    def describe_path(path):
        if path.is_symlink():
            return path.readlink()
        return None if path.is_dir() else (path.read_bytes(), path.stat().st_mode)

    return {str(path.relative_to(directory)): describe_path(path) for path in directory.rglob("*")}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


NAMES = st.sampled_from(["a", "b [1]", "a/b", "a/c/d", "\udcff é\n"])
OPERATIONS = st.tuples(
    st.sampled_from(["write", "append", "delete", "mkdir", "link", "chmod", "save"]), NAMES, st.binary()
)


@settings(max_examples=60)
@given(st.lists(OPERATIONS, max_size=25))
def test_any_sequence_of_changes_is_restored(operations):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracked_directory, "BLOCK_BYTES", 4)
        patch.setattr(tracked_directory, "_MAX_UNUSED_PACK_BYTES", 0)
        patch.setattr(packs, "PACK_BYTES", 12)
        patch.setattr(os, "fsync", lambda _: None)
        store = Store(Path(root))
        for operation, name, data in [*operations, ("save", "a", b"")]:
            path = store.directory / name
            if operation == "save":
                store.save()
                assert store.restore() == describe(store.directory)
                continue
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                if operation in ("write", "append"):
                    with path.open(f"{operation[0]}b") as file:
                        file.write(data)
                else:
                    {
                        "delete": lambda path=path: tracked_directory._remove(path),
                        "mkdir": path.mkdir,
                        "link": lambda path=path: path.symlink_to("b [1]"),
                        "chmod": lambda path=path: path.chmod(0o755),
                    }[operation]()
            except OSError:  # The operation does not fit the path's type.
                pass


def test_unchanged_files_are_not_opened(store):
    global opened_paths
    for index in range(10_000):
        (store.directory / f"part-{index}").write_text(str(index))
    with (store.directory / "large").open("wb") as file:
        file.truncate(10**9)
    store.save()
    assert len(store.list_packs()) == 1  # The large file's blocks are equal.
    (store.directory / "part-7").write_text("8")  # The size is the same.
    opened_paths = []
    store.save()
    opened_files, opened_paths = [path for path in opened_paths if str(store.directory) in str(path)], None
    assert opened_files == [f"{store.directory}/part-7"]


def test_append_uploads_only_the_last_block(store):
    (log := store.directory / "log").write_bytes(os.urandom(5 * packs.BLOCK_BYTES + 10))
    store.save()
    with log.open("ab") as file:
        file.write(b"12345")
    assert store.save() == 15
    assert store.restore() == describe(store.directory)


def test_later_writes_do_not_reach_a_capture(store):
    (path := store.directory / "file").write_text("old")
    store.save(after_capture=lambda: path.write_text("new"))
    assert store.restore()["file"][0] == b"old"
    store.save()
    assert store.restore()["file"][0] == b"new"


def test_store_does_not_grow_with_replaced_files(store):
    for step in range(12):
        (store.directory / f"small-{step}").write_text(str(step))
        (store.directory / f"weights-{step}").write_bytes(os.urandom(3 << 20))
        (store.directory / f"weights-{step - 1}").unlink(missing_ok=True)
        store.save()
    assert sum(path.stat().st_size for path in store.list_packs()) < 7 << 20
    assert store.restore() == describe(store.directory)


def test_links_stay_valid_at_another_path(store):
    (store.root / "outside").write_text("outside")
    (store.directory / "file").write_text("inside")
    (store.directory / "external").symlink_to(store.root / "outside")
    (store.directory / "internal").symlink_to(store.directory / "file")
    os.utime(store.directory / "file", (5, 5))
    os.mkfifo(store.directory / "pipe")
    store.save()
    restored = store.restore()
    assert (restored["external"][0], restored["internal"], "pipe" in restored) == (b"outside", Path("file"), False)
    assert (store.root / "restored" / "file").stat().st_mtime == 5


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_text("nex"), lambda path: path.write_text("n"), Path.unlink]
)
def test_corrupt_pack_leaves_the_directory_unchanged(store, damage):
    (store.directory / "file").write_text("old")
    store.save()
    before = store.restore()
    (store.directory / "file").write_text("new")
    store.save()
    damage(*store.list_packs())
    with pytest.raises(CorruptionError):
        store.restore()
    assert describe(store.root / "restored") == before


def test_nothing_is_restored_through_a_link():
    entries = {"link": FileEntry(stat.S_IFLNK, link_target="/etc"), "link/file": FileEntry(stat.S_IFREG)}
    assert list(make_index(entries, []).entries) == ["link"]


def test_too_many_files_are_rejected(store, monkeypatch):
    monkeypatch.setattr(tracked_directory, "MAX_FILES", 1)
    (store.directory / "a" / "b").mkdir(parents=True)
    with pytest.raises(ValueError, match="has over 1 files"):
        store.save()


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([({"a": 1}, {}), ({"a": 2}, {})], {"a": (1, 2)}),
        ([({"a": 2}, {}), ({"a": 2}, {})], {"a": (0, 2)}),
        ([({}, {"a": 2}), ({"a": 1}, {})], {}),
        ([({}, {"a": 2}), ({"a": 2}, {})], {"a": (1, 2)}),
        ([({}, {"d": 2}), ({"d/a": 2, "e/a": 1}, {})], {"e/a": (1, 1)}),
        ([({}, {"d": 2}), ({"d/a": 3, "d/b": 1}, {})], {"d/a": (1, 3)}),
    ],
)
def test_generation_has_the_latest_change_of_any_node(nodes, expected):
    indexes = [
        FileIndex(
            {path: FileEntry(stat.S_IFREG, node, origin=(number,)) for path, number in files.items()}, {}, deleted
        )
        for node, (files, deleted) in enumerate(nodes)
    ]
    entries = merge_generation(indexes).entries
    assert {path: (entry.mtime_ns, *entry.origin) for path, entry in entries.items() if entry.origin} == expected


def test_urls_are_shown_without_credentials():
    assert redact_url("ftp://user:pa@ss@host/a?token=1") == "ftp://user@host/a"
    assert [redact_url(path) for path in ("abfs://data@account/a", "/a?b")] == ["abfs://data@account/a", "/a?b"]
