"""Each node's output directory, and how the directories of all nodes are merged."""

import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..job_context import JobContext
from ..node_paths import NodePaths
from ..repository import copies
from ..repository.stamps import has_entries, scan_directory
from ..storage import call_with_retries, link_or_copy
from .partial_upload import upload_until_deadline

_REQUEST_BYTES = 16 << 10  # Each file extends an upload's timeout as this many bytes would.


@dataclass(frozen=True)
class Upload:
    """A file or directory that rank 0 returned. The leader uploads it after all ranks have exited."""

    source: str
    destination: str
    options: dict[str, Any] = field(default_factory=dict)
    relative_path: str | None = None  # The path of `source` within the output directory, or None if it is outside.


@dataclass(frozen=True)
class NodeDirectories:
    local_root: str
    remote_root: str | None  # None in a local run, which merges the nodes' directories into that of node 0.

    def get_node_paths(self, node_rank: int) -> NodePaths:
        """They are the same in each round, also if a pod gets another node rank."""
        return NodePaths(Path(self.local_root, f"node-{0 if self.remote_root else node_rank}"))

    def _list_node_paths(self) -> list[NodePaths]:
        node_ranks = sorted(int(path.name.removeprefix("node-")) for path in Path(self.local_root).glob("node-*"))
        return list(map(self.get_node_paths, node_ranks))

    def get_merged_directory(self, round: int) -> str:
        return f"{self.remote_root}/round-{round}" if self.remote_root else str(self.get_node_paths(0).output)

    def has_output(self) -> bool:
        return any(has_entries(paths.output) for paths in self._list_node_paths())

    def delete_round_files(self) -> None:
        for paths in self._list_node_paths():
            shutil.rmtree(paths.output, ignore_errors=True)
            shutil.rmtree(paths.scratch, ignore_errors=True)

    def upload_node_outputs(self, job_context: JobContext, round: int, node_rank: int) -> None:
        """Upload a follower's whole output directory, because it cannot know which paths rank 0 will return."""
        if node_rank == 0:
            return
        copies.delete_unchanged_copies(paths := self.get_node_paths(node_rank))
        if has_entries(paths.output):
            upload = Upload(str(paths.output), self.get_merged_directory(round))
            upload_path(job_context, upload, has_written=True)  # The leader has stored the round there.

    def upload_partial_outputs(
        self, job_context: JobContext, round: int, get_deadline: Callable[[bool], float]
    ) -> None:
        if not self.remote_root:
            return self._merge_local_nodes()
        destination = self.get_merged_directory(round)
        filesystem = job_context.get_filesystem(destination)
        upload_until_deadline(self.get_node_paths(0).output, filesystem, destination, get_deadline)

    def upload_outputs(self, job_context: JobContext, round: int, uploads: Sequence[Upload], has_written: bool) -> None:
        """Upload the files that rank 0 returned. The leader calls this once every rank has succeeded."""
        if not self.remote_root and any(upload.relative_path for upload in uploads):
            self._merge_local_nodes()
        if self.remote_root and copies.read_copies(paths := self.get_node_paths(0)):
            merged_directory = self.get_merged_directory(round)
            uploaded_paths = job_context.get_filesystem(merged_directory).find(merged_directory)
            separator = merged_directory[merged_directory.rindex("/output-") :] + "/"
            copies.delete_unchanged_copies(paths, [path.partition(separator)[2] for path in uploaded_paths])
        for upload in uploads:
            if upload.relative_path is None:
                upload_path(job_context, upload, has_written)
                continue
            merged_path = "/".join([self.get_merged_directory(round), *Path(upload.relative_path).parts])
            if not self.remote_root:
                if upload.destination != merged_path or not os.path.exists(merged_path):
                    upload_path(job_context, upload, has_written)
                continue
            is_on_other_nodes = job_context.get_filesystem(merged_path).exists(merged_path)
            if is_on_other_nodes and upload.destination != merged_path:  # The user has chosen the destination.
                _copy_remote_path(job_context, merged_path, upload)
            if os.path.exists(upload.source) or not is_on_other_nodes:
                upload_path(job_context, upload, has_written)

    def _merge_local_nodes(self) -> None:
        def copy_if_missing(source: str, destination: str) -> None:
            if not os.path.exists(destination):  # As in pods, node 0's file takes precedence.
                link_or_copy(source, destination)

        first_paths = self.get_node_paths(0)
        for paths in self._list_node_paths():
            if paths != first_paths and paths.output.exists():
                copies.delete_unchanged_copies(paths)
                copies.delete_unchanged_copies(first_paths, scan_directory(paths.output))
                shutil.copytree(paths.output, first_paths.output, copy_function=copy_if_missing, dirs_exist_ok=True)


def claim_pod_directory(run_id: str) -> str:
    """Return an empty directory whose path is the same in all pods and attempts, so that saved paths stay valid.

    Pods that share their temporary directory get different ones.
    """
    for index in itertools.count():
        directory = os.path.join(tempfile.gettempdir(), f"flyte-pytorch-{run_id}-{index}")
        descriptor = os.open(f"{directory}.lock", os.O_RDWR | os.O_CREAT, 0o600)  # It stays open until the pod exits.
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        os.close(descriptor)
    shutil.rmtree(directory, ignore_errors=True)  # A volume may outlive the container.
    return directory


def upload_path(job_context: JobContext, upload: Upload, has_written: bool = False) -> None:
    """`has_written` is whether the job has written under its `remote_prefix`, where a denial is then an outage."""
    source, destination = Path(upload.source), upload.destination
    if not source.exists():
        raise FileNotFoundError(f"The task returned the path {source}, but no rank created a file or directory there.")
    if destination == upload.source:
        return
    sizes = [stamp.size for stamp in scan_directory(source).values()] if source.is_dir() else [source.stat().st_size]
    call_with_retries(
        partial(job_context.upload, upload.source, destination, **upload.options),
        f"upload {source} to {destination}",
        byte_count=sum(sizes) + len(sizes) * _REQUEST_BYTES,
        is_denial_final=not (has_written and destination.startswith(job_context.remote_prefix)),
    )


def _copy_remote_path(job_context: JobContext, remote_path: str, upload: Upload) -> None:
    """Copy through this pod's disk, because `remote_path` and the destination may be in different object stores."""
    with tempfile.TemporaryDirectory() as directory:
        job_context.download(remote_path, f"{directory}/data", is_directory=os.path.isdir(upload.source))
        upload_path(job_context, replace(upload, source=f"{directory}/data"))
