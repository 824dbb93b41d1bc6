"""The stored generations of a persistent directory. Each is a checkpoint with an index from every node."""

import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..serialization import JsonModel
from .file_index import FileEntries, FileIndex, IndexLocation, list_parents, make_index, read_indexes
from .layout import CheckpointRepository
from .manifest import FORMAT, Manifest

DIRECTORY_NAME = ".persistent"  # A training's name cannot start with a dot.
_KEPT_GENERATIONS = 2


@dataclass(frozen=True)
class NodeUpload(JsonModel):
    index: IndexLocation
    packs: list[str]


class GenerationStore:
    """The leader's operations. They block, so it calls them in a thread."""

    def __init__(self, open_repository: Callable[[], CheckpointRepository]) -> None:
        self._open_repository = open_repository
        self._repository: CheckpointRepository | None = None
        self._generation_count, self._sequence_number, self._writer_id = 0, 0, ""
        self.base_path: str | None = None

    def begin_round(self) -> tuple[str, bool]:
        """Return the latest generation's path or "", and whether a node other than the first has ever saved a file."""
        self._repository = repository = self._repository or self._open_repository()
        self._sequence_number, self._writer_id = repository.allocate_writer()
        self.base_path = repository.find_latest()
        manifest = repository.read_manifest(self.base_path) if self.base_path else {}
        self._generation_count = manifest.get("step", 0)
        return self.base_path or "", manifest.get("is_sharded", False)

    def allocate_path(self) -> str:
        """This one does not block."""
        assert self._repository is not None
        self._sequence_number += 1
        return self._repository.get_checkpoint_path(self._sequence_number, self._writer_id)

    def commit(self, path: str, uploads: Sequence[NodeUpload], is_sharded: bool, keeps_base: bool) -> None:
        """With `keeps_base`, a node has yet to restore the generation with which the round began."""
        assert self._repository is not None
        self._generation_count += 1
        manifest = {
            "format": FORMAT,
            "step": self._generation_count,
            "mirror": [upload.index for upload in uploads],
            "packs": sorted({name for upload in uploads for name in upload.packs}),
            "is_sharded": is_sharded,
        }
        self._repository.commit(path, [upload.index[0] for upload in uploads], manifest)
        pinned_paths = [self.base_path] if keeps_base and self.base_path else []
        self._repository.prune(path, _KEPT_GENERATIONS, pinned_paths=pinned_paths)


def read_generation(repository: CheckpointRepository, path: str, manifest: Manifest) -> FileIndex:
    return merge_generation(read_indexes(repository, path, manifest["mirror"]))


def merge_generation(indexes: Sequence[FileIndex]) -> FileIndex:
    """Return what a shared volume would hold. Origins and deletions are the numbers of the generations that saw them.

    The latest version of a file counts, and of several in one generation the first node's.
    """
    entries: FileEntries = {}
    deleted: dict[str, int] = {}
    for index in indexes:
        entries |= {
            path: entry
            for path, entry in index.entries.items()
            if path not in entries or entry.origin > entries[path].origin
        }
        deleted |= {path: number for path, number in index.deleted.items() if number > deleted.get(path, 0)}

    def is_deleted(path: str) -> bool:
        """A node may delete its old copy of a file while another writes the new one. That is not so for a directory."""
        origin = entries[path].origin
        containers = [*list_parents(path), *([path] if stat.S_ISDIR(entries[path].mode) else [])]
        return (path in deleted and (deleted[path],) > origin) or any(
            (deleted[container],) >= origin for container in containers if container in deleted
        )

    return make_index({path: entry for path, entry in entries.items() if not is_deleted(path)}, indexes)
