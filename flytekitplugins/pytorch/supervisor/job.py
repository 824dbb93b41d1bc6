"""`Job`: everything that a supervisor needs to run its ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ..cluster.topology import Topology
from ..diagnostics.process_result import ProcessResult
from ..node_paths import NodePaths
from ..repository.layout import CheckpointRepository
from ..settings import Settings
from .job_state import JobState


class Storage(Protocol):
    """What pods share through the object store."""

    def read_failure(self, is_poll: bool = False) -> ProcessResult | None:
        """Return the error that a pod stored before it joined the job. Raise `StorageError` if that is unknown."""

    def has_result(self, include_interruption: bool = False, is_poll: bool = False) -> bool:
        """Return whether the job's outputs or error are stored. See `ResultFiles.has_result`."""

    def save_job_state(self, job_state: JobState) -> None: ...

    def read_checkpoint(self) -> str:
        """Return a description of the latest checkpoint that this pod's ranks have saved or loaded, or ""."""

    def get_node_paths(self, node_rank: int) -> NodePaths: ...

    def get_filesystem(self, path: str) -> Any: ...

    def open_generation_repository(self) -> CheckpointRepository:
        """Return the repository of the persistent directory. This may wait for the previous attempt."""

    def has_output(self) -> bool: ...

    def delete_round_files(self) -> None:
        """Delete the local output and scratch directories of a failed round."""

    def upload_node_outputs(self, round: int, node_rank: int) -> None:
        """Upload a follower's output directory after its ranks have returned."""


@dataclass(frozen=True)
class Job:
    settings: Settings
    topology: Topology
    run_id: str
    env: Mapping[str, str]
    storage: Storage
