"""What the pods of a job share through the object store."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..diagnostics.process_result import ProcessResult
from ..diagnostics.root_cause import Round
from ..job_context import JobContext
from ..node_paths import NodePaths
from ..repository import attempts
from ..repository.generations import DIRECTORY_NAME
from ..repository.layout import CheckpointRepository
from ..signals import SigtermMonitor
from ..storage import call_with_retries, read_json, write_json
from ..supervisor.job_state import JobState
from .output_directories import NodeDirectories, Upload, claim_pod_directory

# Kubernetes kills a pod 10 s after `shutdown_grace`, and the pod must exit before that.
_UPLOAD_SECONDS_AFTER_GRACE = 7.0
_SMALL_FILES_TIMEOUT_SECONDS = 120.0  # Unless the pod gets SIGTERM.


class JobStorage:
    """Implements the supervisor's `Storage` on a `JobContext`."""

    def __init__(self, job_context: JobContext, run_id: str, in_pod: bool) -> None:
        self._job_context, self._in_pod = job_context, in_pod
        remote_root = f"{job_context.remote_prefix}output-{run_id}" if in_pod else None
        local_root = (
            claim_pod_directory(job_context.create_run_id())
            if in_pod
            else os.path.join(job_context.local_directory, f"job-{run_id}")
        )
        self.directories = NodeDirectories(local_root, remote_root)
        self._job_state_path, self._has_saved_job_state = f"{remote_root}/history.json", False

    def has_result(self, include_interruption: bool = False, is_poll: bool = False) -> bool:
        return self._job_context.result_files.has_result(include_interruption, is_poll)

    def read_failure(self, is_poll: bool = False) -> ProcessResult | None:
        return self._job_context.result_files.read_failure(is_poll) if self._in_pod else None

    def load_job_state(self) -> JobState | None:
        path = self._job_state_path
        stored = call_with_retries(lambda: read_json(self._job_context.get_filesystem(path), path), f"read {path}")
        return stored and JobState.from_dict(stored)

    def save_job_state(self, job_state: JobState) -> None:
        path, stored = self._job_state_path, job_state.to_dict()
        call_with_retries(lambda: write_json(self._job_context.get_filesystem(path), path, stored), f"write {path}")
        self._has_saved_job_state = True

    def read_checkpoint(self) -> str:
        return self.get_node_paths(0).read_checkpoint()

    def get_node_paths(self, node_rank: int) -> NodePaths:
        return self.directories.get_node_paths(node_rank)

    def get_filesystem(self, path: str) -> Any:
        return self._job_context.get_filesystem(path)

    def open_generation_repository(self) -> CheckpointRepository:
        roots = []
        if self._in_pod:
            attempts.wait_for_previous_attempt(self._job_context)
            roots = attempts.find_checkpoint_roots(self._job_context)
        roots = roots or [self.directories.remote_root or self.directories.local_root]
        return CheckpointRepository(self.get_filesystem(roots[0]), [f"{root}/{DIRECTORY_NAME}" for root in roots])

    def has_output(self) -> bool:
        return self.directories.has_output()

    def delete_round_files(self) -> None:
        self.directories.delete_round_files()

    def upload_node_outputs(self, round: int, node_rank: int) -> None:
        self.directories.upload_node_outputs(self._job_context, round, node_rank)

    def upload_outputs(self, round: int, uploads: Sequence[Upload]) -> None:
        has_written = self._in_pod and (self._has_saved_job_state or bool(self.read_checkpoint()))
        self.directories.upload_outputs(self._job_context, round, uploads, has_written)

    def upload_partial_outputs(self, round: int, sigterm: SigtermMonitor, grace_seconds: float) -> None:
        start_time = time.monotonic()

        def get_deadline(has_small_files: bool) -> float:
            seconds = grace_seconds + _UPLOAD_SECONDS_AFTER_GRACE
            deadline = start_time + max(seconds, _SMALL_FILES_TIMEOUT_SECONDS * has_small_files)
            return min(deadline, (sigterm.receive_time or math.inf) + seconds)

        if self.has_output():
            self.directories.upload_partial_outputs(self._job_context, round, get_deadline)

    def add_locations(self, rounds: list[Round]) -> list[Round]:
        """Return `rounds` with notes on the root cause that name the output files and the latest checkpoint."""
        started_rounds = [number for number, round in enumerate(rounds) if round.world_shape]
        last_round, cause = rounds[-1], rounds[-1].cause
        if cause is None:
            return rounds
        annotated = cause.with_note(self.read_checkpoint())
        if started_rounds and any(result.has_output for result in rounds[started_rounds[-1]].results):
            location = self.directories.get_merged_directory(started_rounds[-1])
            annotated = annotated.with_note(f"What the ranks wrote to `output_folder()` is in {location}")
        results = [annotated if result is cause else result for result in last_round.results]
        return [*rounds[:-1], replace(last_round, results=results)]
