"""`TrackedDirectory`: stores a local directory incrementally, and restores it."""

import os
import shutil
import stat
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from .file_index import FileEntry, FileIndex, OnProgress, download_contents
from .layout import CheckpointRepository
from .packs import BLOCK_BYTES, Block, PackWriter, make_staging_directory
from .stamps import Stamp, Stamps, scan_directory, wait_for_clock_tick

MAX_FILES = 1_000_000
_MAX_UNUSED_PACK_BYTES = 1 << 20


@dataclass(frozen=True)
class Capture:
    """A directory's contents at one moment. The local files that have these stamps equal their entries."""

    index: FileIndex
    stamps: Stamps


class TrackedDirectory:
    """The output directory, the persistent directory and `FolderCheckpoints` all use this class."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Set it to a capture once its packs are stored. Later captures refer to its blocks.
        self.stored = Capture(FileIndex(), {})

    def capture(
        self,
        writer: PackWriter,
        origin: tuple[int, ...] = (),
        mapped_paths: Collection[str] = (),
        ignored_paths: Collection[str] = (),
    ) -> Capture:
        """Pass the blocks that are not stored yet to `writer`. Only files whose stamps have changed are read.

        Entries that have changed get `origin`. A write to one of `mapped_paths` may leave its stamp unchanged.
        """
        stamps = {path: stamp for path, stamp in scan_directory(self.directory).items() if path not in ignored_paths}
        stored, entries = self.stored, {}
        if len(stamps) > MAX_FILES:
            raise ValueError(f"{self.directory} has over {MAX_FILES:,} files. Write fewer and larger ones.")
        if stamps == stored.stamps and len(stamps) == len(stored.index.entries) and not mapped_paths:
            return Capture(FileIndex(stored.index.entries, stored.index.pack_sizes), stamps)
        sparse_packs = self._find_sparse_packs()
        rewritten_paths, new_paths = [], []
        for path, stamp in stamps.items():
            entry = stored.index.entries.get(path)
            if entry and (stored.stamps.get(path) != stamp or path in mapped_paths):
                rewritten_paths.append(path)
            elif entry and not (sparse_packs and any(block.pack in sparse_packs for block in entry.blocks)):
                entries[path] = entry
            else:
                new_paths.append(path)
        wait_for_clock_tick(self.directory, (stamps[path] for path in rewritten_paths + new_paths))
        known_blocks = {
            block.digest: block
            for entry in (stored.index.entries.values() if rewritten_paths or new_paths else ())
            for block in entry.blocks
            if block.pack not in sparse_packs
        }
        # A file that has been rewritten probably will be again, so it shares no pack with files that stay.
        for paths in (new_paths, rewritten_paths):
            for path in sorted(paths):
                is_repacked = paths is new_paths and path in stored.index.entries
                with suppress(FileNotFoundError):  # Another process has deleted it since the scan.
                    entry = self._read_entry(path, stamps[path], known_blocks, writer)
                    entries[path] = entry._replace(origin=stored.index.entries[path].origin if is_repacked else origin)
            writer.end_pack()
        sizes = stored.index.pack_sizes | writer.pack_sizes
        pack_sizes = {block.pack: sizes[block.pack] for entry in entries.values() for block in entry.blocks}
        return Capture(FileIndex(entries, pack_sizes), {path: stamps[path] for path in entries.keys() - mapped_paths})

    def _find_sparse_packs(self) -> set[str]:
        """Their blocks are written again, so that a few live bytes do not keep many unused ones in the store."""
        index, used_sizes = self.stored.index, Counter[str]()
        for block in {block for entry in index.entries.values() for block in entry.blocks}:
            used_sizes[block.pack] += block.size
        return {name for name, size in used_sizes.items() if index.pack_sizes[name] > 2 * size + _MAX_UNUSED_PACK_BYTES}

    def _read_entry(self, path: str, stamp: Stamp, known_blocks: dict[str, Block], writer: PackWriter) -> FileEntry:
        if stat.S_ISDIR(stamp.mode):
            return FileEntry(stamp.mode)
        if stat.S_ISLNK(stamp.mode):
            link = self.directory / path
            target = link.readlink()
            is_internal = target.is_relative_to(self.directory)  # The directory may be restored at another path.
            return FileEntry(
                stamp.mode, link_target=os.path.relpath(target, link.parent) if is_internal else str(target)
            )
        blocks = []
        for data in self._read_chunks(path, stamp.size):
            digest = xxhash.xxh3_128_hexdigest(data)
            known_blocks[digest] = known_blocks.get(digest) or writer.add_block(data, digest)
            blocks.append(known_blocks[digest])
        return FileEntry(stamp.mode, stamp.mtime_ns, tuple(blocks))

    def _read_chunks(self, path: str, size: int) -> Iterator[bytes]:
        with open(f"{self.directory}/{path}", "rb") as file:
            while size > 0 and (data := file.read(min(size, BLOCK_BYTES))):
                size -= len(data)
                yield data

    def has_contents(self, path: str, stamp: Stamp, entry: FileEntry, is_mapped: bool) -> bool:
        """Return whether the local file, which has `stamp`, holds the blocks of `entry`."""
        if not stat.S_ISREG(stamp.mode) or stamp.size != entry.size:
            return False
        if self.stored.stamps.get(path) == stamp and not is_mapped:
            digests: Iterable[str] = (block.digest for block in self.stored.index.entries[path].blocks)
        else:
            digests = map(xxhash.xxh3_128_hexdigest, self._read_chunks(path, stamp.size))
        return list(digests) == [block.digest for block in entry.blocks]


class DirectoryRestoration:
    """Makes a directory hold the entries of an index. `install` may be repeated to undo later changes."""

    def __init__(
        self, target: TrackedDirectory, repository: CheckpointRepository, checkpoint_path: str, index: FileIndex
    ) -> None:
        self.index, self._target = index, target
        self._repository, self._checkpoint_path = repository, checkpoint_path
        self._staging_directory: Path | None = None
        self._staged_files: dict[str, Path] = {}

    def download(
        self,
        scratch_directory: Path,
        mapped_paths: Collection[str] = (),
        on_progress: OnProgress = lambda _: None,
    ) -> None:
        """Fetch and verify the files that differ, without changing the directory."""
        stamps, entries = scan_directory(self._target.directory), {}
        for path, entry in self.index.entries.items():
            is_needed = stat.S_ISREG(entry.mode) and path not in self._staged_files
            if is_needed and not (
                path in stamps and self._target.has_contents(path, stamps[path], entry, path in mapped_paths)
            ):
                self._staging_directory = self._staging_directory or make_staging_directory(scratch_directory)
                self._staged_files[path] = self._staging_directory / uuid.uuid4().hex
                entries[self._staged_files[path]] = entry
        try:
            download_contents(self._repository, self._checkpoint_path, entries, on_progress)
        except BaseException:
            self.discard()
            raise

    def install(self, deleted_paths: Iterable[str] | None = None, mapped_paths: Collection[str] = ()) -> None:
        """Call `download` first. By default, whatever the index lacks is deleted."""
        directory, entries = self._target.directory, self.index.entries
        directory.mkdir(parents=True, exist_ok=True)
        stamps = scan_directory(directory)
        for path in (stamps.keys() if deleted_paths is None else stamps.keys() & deleted_paths) - entries.keys():
            _remove(directory / path)
        for path in sorted(path for path, entry in entries.items() if stat.S_ISDIR(entry.mode)):
            if stamps.get(path) != Stamp(stat.S_IFDIR):
                _remove(directory / path)
            (directory / path).mkdir(exist_ok=True)
        # In the order of their modification, because a script may select its latest file by the change time.
        for path, entry in sorted(entries.items(), key=lambda item: item[1].mtime_ns):
            if stat.S_ISLNK(entry.mode):
                _remove(directory / path)
                (directory / path).symlink_to(entry.link_target)
            elif path in self._staged_files:
                _install_file(self._staged_files[path], directory / path, entry, exists=path in stamps)
        self.discard()
        stamps = scan_directory(directory)
        wait_for_clock_tick(directory, stamps.values())
        self._target.stored = Capture(self.index, {path: stamps[path] for path in entries.keys() - mapped_paths})

    def discard(self) -> None:
        if self._staging_directory:
            shutil.rmtree(self._staging_directory, ignore_errors=True)
        self._staging_directory, self._staged_files = None, {}


def _install_file(source: Path, destination: Path, entry: FileEntry, exists: bool) -> None:
    status = destination.lstat() if exists and os.path.lexists(destination) else None
    # In place, because a process may have the file open or mapped.
    if status and stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_mode & stat.S_IWUSR:
        with source.open("rb") as source_file, destination.open("r+b") as file:
            shutil.copyfileobj(source_file, file, BLOCK_BYTES)
            file.truncate()
    else:
        if status:
            _remove(destination)
        source.rename(destination)
    destination.chmod(entry.mode & 0o777)
    os.utime(destination, ns=(entry.mtime_ns, entry.mtime_ns))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
