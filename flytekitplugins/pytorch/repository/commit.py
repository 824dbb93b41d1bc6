"""`Commit`: what makes a checkpoint visible once its files are uploaded, by rank 0 or by its supervisor."""

from dataclasses import dataclass

from .layout import CheckpointRepository
from .lease import Lease
from .manifest import Manifest


@dataclass(frozen=True)
class Commit:
    path: str
    file_names: list[str]
    manifest: Manifest
    directories: list[str]  # The repository's.
    keep: int
    needs_lease: bool

    def write(self, repository: CheckpointRepository, lease: Lease | None) -> None:
        if lease:
            lease.validate()
        repository.commit(self.path, self.file_names, self.manifest)
