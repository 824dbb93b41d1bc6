"""Uploads the newest snapshot that all ranks have left in memory, when no further round can load it from there."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable
from concurrent.futures import Future, wait
from contextlib import ExitStack

from ..log import log
from ..repository.blocks import write_rank_file
from ..repository.commit import Commit
from ..repository.layout import CheckpointRepository, get_parent, is_newer, parse_sequence_number
from ..repository.lease import Lease, Writer
from ..repository.node_memory import NodeMemory
from ..signals import SigtermMonitor
from ..storage import redact_url
from .job import Job
from .messages import PodStatus, SnapshotShares
from .mirror_coordinator import FINAL_UPLOAD_TIMEOUT_SECONDS, is_upload_overdue
from .serial_executor import SerialExecutor

PEER_TIMEOUT_SECONDS = 30.0  # How long the leader waits without seeing a new part from another pod.
_POLL_SECONDS = 0.1


def select_snapshots(statuses: Collection[PodStatus], has_job_failed: bool) -> list[str]:
    """Return each training's newest complete snapshot, if the job has failed or a pod that holds it is stopping."""
    rank_counts, world_sizes, endangered_paths = Counter[str](), {}, set()
    for status in statuses:
        for path, (rank_count, world_size) in status.snapshots.items():
            rank_counts[path] += rank_count
            world_sizes[path] = world_size
            if has_job_failed or status.received_sigterm:
                endangered_paths.add(path)
    return _select_newest(path for path in endangered_paths if rank_counts[path] == world_sizes[path])


def _select_newest(paths: Iterable[str]) -> list[str]:
    return sorted({get_parent(path): path for path in sorted(paths, key=parse_sequence_number)}.values())


class SnapshotUploader(ExitStack):
    """It owns the memory of the pod's nodes. No rank may run during an upload."""

    def __init__(self, job: Job, sigterm: SigtermMonitor) -> None:
        super().__init__()
        self._job, self._sigterm, self._executor = job, sigterm, SerialExecutor()
        node_paths = map(job.storage.get_node_paths, range(job.topology.local_node_count))
        self._memories = list(filter(None, (self.enter_context(NodeMemory.create(paths)) for paths in node_paths)))
        self._shares: SnapshotShares = {}
        self._attempted_paths: set[str] = set()
        self._upload: Future[None] | None = None
        self._is_abandoned = False
        self.callback(self._wait_for_upload)

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None and not self._upload.done()

    def begin_round(self) -> None:
        self._shares, self._attempted_paths = {}, set()

    def end_round(self) -> None:
        """Call this once the pod's ranks have exited."""
        shares: SnapshotShares = {}
        for memory in self._memories:
            memory.free_unlisted_regions()
            for table in memory.read_tables():
                shares[table.path] = (shares.get(table.path, (0, 0))[0] + 1, table.world_size)
        self._shares = shares

    def list_shares(self) -> SnapshotShares:
        """A follower that is stopping may exit before the leader has chosen, so it offers one snapshot only."""
        return {path: self._shares[path] for path in self._list_early_uploads() or self._shares}

    def _list_early_uploads(self) -> list[str]:
        return _select_newest(self._shares) if self._sigterm.received and self._job.topology.pod_index else []

    def upload(self, paths: Collection[str]) -> None:
        """This does not block, and may be repeated."""
        for path in {*paths, *self._list_early_uploads()} & self._shares.keys() - self._attempted_paths:
            self._attempted_paths.add(path)
            self._upload = self._executor.submit(self._try_upload, path)

    def _wait_for_upload(self) -> None:
        deadline = time.monotonic() + FINAL_UPLOAD_TIMEOUT_SECONDS
        while self._upload and not wait([self._upload], _POLL_SECONDS).done:
            if time.monotonic() > deadline or is_upload_overdue(
                self._sigterm.receive_time, self._job.settings.shutdown_grace
            ):
                self._is_abandoned = True
                return log.warning("The upload of the latest snapshot has timed out. Raise `shutdown_grace`.")

    def _try_upload(self, path: str) -> None:
        try:
            self._upload_snapshot(path)
        except Exception as error:
            log.warning("The snapshot %s could not be uploaded: %r", redact_url(path), error)

    def _upload_snapshot(self, path: str) -> None:
        tables = [(memory, table) for memory in self._memories for table in memory.read_tables() if table.path == path]
        commit = next((Commit(**table.commit) for _, table in tables if table.commit), None)
        directories = commit.directories if commit else [get_parent(path)]
        repository = CheckpointRepository(self._job.storage.get_filesystem(path), directories)
        if not is_newer(path, repository.find_latest()):
            return
        existing_names = repository.list_file_sizes(path)  # The ranks may have begun the upload.
        for memory, table in tables:
            blocks = memory.map_rank_file(table)
            write_rank_file(repository, path, table.rank, blocks, table.part_size, existing_names)
        if commit:
            self._wait_for_files(repository, commit)
            self._commit(repository, commit)

    def _wait_for_files(self, repository: CheckpointRepository, commit: Commit) -> None:
        missing_count, deadline = math.inf, math.inf
        while missing_names := set(commit.file_names) - repository.list_file_sizes(commit.path).keys():
            if len(missing_names) < missing_count:
                missing_count, deadline = len(missing_names), time.monotonic() + PEER_TIMEOUT_SECONDS
            if time.monotonic() > deadline:
                raise TimeoutError(f"No pod has uploaded {min(missing_names)} within {PEER_TIMEOUT_SECONDS:g} s.")
            time.sleep(_POLL_SECONDS)

    def _commit(self, repository: CheckpointRepository, commit: Commit) -> None:
        with ExitStack() as cleanups:
            lease = Lease(repository, Writer.from_dict(commit.manifest["writer"])) if commit.needs_lease else None
            if lease:
                cleanups.callback(lease.release)
            if self._is_abandoned or not is_newer(commit.path, repository.find_latest()):
                return
            commit.write(repository, lease)
            self._job.storage.get_node_paths(0).record_checkpoint(commit.manifest["step"], commit.path)
            log.warning("Uploaded the snapshot of step %d: %s", commit.manifest["step"], redact_url(commit.path))
            repository.prune(commit.path, commit.keep)
