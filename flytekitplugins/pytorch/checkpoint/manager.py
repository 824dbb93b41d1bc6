"""`CheckpointManager`: coordinates the ranks' saves and loads of one training run, whatever its checkpoints contain."""

import os
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from .. import resume_trace, validation
from ..api.pending_collectives import raise_if_collective_failed
from ..errors import TrainingConflictError
from ..log import log
from ..rank_context import get_job_context, get_rank_context
from ..report.metrics import Phase
from ..report.recorder import get_recorder
from ..repository import attempts
from ..repository.commit import Commit
from ..repository.discovery import DEFAULT_NAME, StepSelector, make_missing_step_error
from ..repository.layout import (
    CheckpointRepository,
    is_best_checkpoint,
    is_newer,
    list_references,
)
from ..repository.lease import Lease, Writer
from ..repository.manifest import FORMAT, CorruptionError, Manifest
from ..storage import redact_url
from . import identity, locations
from .best import BestCheckpoint, make_reference
from .finder import CheckpointFinder, ReadFiles
from .group import CheckpointGroup
from .identity import Access
from .output_files import OutputFiles
from .output_history import LoadPurpose
from .save import Contents, Save
from .save_costs import SaveCosts
from .save_pipeline import SavePipeline
from .stager import Stager


class CheckpointManager:
    def __init__(
        self, name: str | None, folder: Any, keep: int, accept_changes: Any = (), trained_objects: Sequence[Any] = ()
    ) -> None:
        """`trained_objects` are the model and the optimizers, which tell an unnamed training from a second one."""
        self.name = DEFAULT_NAME if name is None else locations.parse_name(name)
        self.accepted_changes = identity.parse_accepted_changes(accept_changes)
        self._keep = validation.parse_int("keep", keep, 1)
        self._folder = None if folder is None else locations.parse_directory(folder)
        # Outside a job, as in a notebook, one process runs a training many times.
        needs_claim = name is None and (folder is None or identity.is_in_job())
        self._claim = identity.Claim(list(map(weakref.ref, trained_objects))) if needs_claim else None
        self.group, self._upload_group = CheckpointGroup(), CheckpointGroup()
        self.saves, self.costs = SavePipeline(), SaveCosts()
        roots, writer, self._inputs = self.group.run_on_rank_zero(self._describe_job)
        self._writer = Writer.from_dict(writer)
        self.trace = resume_trace.open_trace(roots[0] if self._folder else "", self.name)
        self.repository = locations.open_repository([self.trace.checkpoint_root] if self.trace else roots, self.name)
        self.output_files = OutputFiles(
            self.group, identity.get_registry().output_histories, self.repository.directories[0]
        )
        self.best, self.stager = BestCheckpoint(self.repository), Stager(self.group, self.repository)
        self.finder = CheckpointFinder(self.repository, self.best, self.stager, self.group, self._writer)
        self.is_only_in_memory = False  # Whether no upload of the latest resumable save has started.
        self._allows_memory_only_save = self._is_uploading_best = False
        self._latest_names: set[str] = set()  # That checkpoint's name, and that of its best checkpoint.
        self.sequence_number, self.writer_id = 0, ""  # In a `folder`, they are allocated with the lease.
        if self._folder is None:
            self.sequence_number, self.writer_id = self.group.run_on_rank_zero(self.repository.allocate_writer)
        self._lease: Lease | None = None  # Only in rank 0.
        self._may_write = self._folder is None  # Only one execution can name the task's own storage.
        self.loaded_path: str | None = None
        self.loaded_manifest: Manifest | None = None  # It is empty after a load that found no checkpoint.
        self.has_saved = False  # A best checkpoint does not count.

    def _describe_job(self) -> tuple[list[str], dict[str, Any], dict[str, str]]:
        attempts.wait_for_previous_attempt(get_job_context())
        roots = locations.find_roots(self._folder, self.name)
        return roots, identity.get_writer().to_dict(), identity.get_registry().input_descriptions

    def claim(self, access: Access) -> None:
        """Raise if this is a second training without a name."""
        if self._claim:
            is_recorded = access is not Access.LOAD or self._folder is None
            identity.claim_unnamed_training(self.repository.directories[0], self._claim, access, is_recorded)

    def acquire_lease(self) -> None:
        """All ranks call this before they write. A loop calls it before its load, so that a second job fails early."""
        if not self._may_write:
            self.wait()
            self.sequence_number, self.writer_id = self.group.run_on_rank_zero(self._acquire_lease)
            self._may_write = True

    def _acquire_lease(self) -> tuple[int, str]:
        leases, directory = identity.get_registry().leases, self.repository.directories[0]
        lease = leases.get(directory)
        if lease is None or not lease.is_held():
            lease = leases[directory] = Lease(self.repository, self._writer)
            if identity.is_in_job():
                get_rank_context().cleanups.callback(lease.release)
            self._reject_newer_checkpoint()
        self._lease = lease
        return self.repository.allocate_writer()  # Only now can no other job save.

    def _reject_newer_checkpoint(self) -> None:
        """Raise if a job that has already released its lease has saved what this one would overwrite."""
        path = self.repository.find_latest(self.finder.corrupt_paths)
        with suppress(CorruptionError):
            stored_writer = self.repository.read_manifest(path).get("writer") if path else None
            writer = Writer.from_dict(stored_writer) if stored_writer else self._writer
            is_unseen = self.loaded_manifest is not None and is_newer(path, self.loaded_path)
            if writer.supersedes(self._writer) or (is_unseen and writer.run_id != self._writer.run_id):
                raise TrainingConflictError(
                    f"Another job (run_id={writer.run_id}) has saved {path} in the meantime. "
                    "Run one job at a time, or give each its own `name` or `folder`."
                )

    def load(
        self,
        read: ReadFiles,
        get_purpose: Callable[[Manifest], LoadPurpose],
        is_read_only: bool = False,
        step: StepSelector = None,
    ) -> Manifest | None:
        """Call `read` in every rank for the latest checkpoint. If any rank finds corruption, try the previous one.

        Depending on the load's purpose, `output_files` fetches the files that it is to restore.
        """

        def read_all(repository: CheckpointRepository, path: str, manifest: Manifest) -> None:
            read(repository, path, manifest)
            if repository is self.repository:
                self.output_files.download(repository, path, manifest, get_purpose(manifest))

        self.wait()
        load_from = partial(
            self.finder.load_first_intact, read=read_all, discard=self.output_files.forget_download, step=step
        )
        with (recorder := get_recorder()).record_duration(Phase.LOADING):
            found = load_from(self.repository)
            # A verification writes only to scratch storage, but the task may start from another training's weights.
            if found is None and is_read_only and self.trace and self._folder:
                found = load_from(locations.open_repository([self._folder], self.name))
        path, manifest, is_in_memory = found or ("", {}, False)
        if step is not None:
            if not found:
                raise make_missing_step_error(self.repository, step)
            if self.group.rank == 0:
                log.warning("Loaded step %d: %s", manifest["step"], redact_url(path))
            return manifest
        self.loaded_path, self.loaded_manifest = path or None, manifest
        if not (is_read_only or self.best.is_known):
            # A loop of the user's skips the whole step, in which `save_best` may have followed `save`.
            is_own_loop = found and get_purpose(manifest) is not LoadPurpose.LOOP
            newest = is_own_loop and self.group.run_on_rank_zero(lambda: self.best.look_up(manifest["step"]))
            self.best.assign(newest or manifest.get("best"))
        if not found:
            return None
        self._latest_names = {os.path.basename(path), *list_references(manifest)}
        if not (self.has_saved or self.costs.resume_count):
            self.costs.resume_count = manifest.get("resumptions", 0) + 1
            self.costs.run_start_time -= manifest.get("age", 0)
        if not recorder.progress.step_count:
            recorder.progress.step = manifest.get("counted", recorder.progress.step)
        if self.group.rank == 0:
            source = "a snapshot in memory" if is_in_memory else redact_url(path)
            log.warning("Resuming from step %d: %s", manifest["step"], source)
            if not (is_read_only or is_in_memory):
                self._record_latest(path, manifest["step"])
            if not is_read_only and (differences := self._list_input_differences()):
                log.warning("Another execution saved that checkpoint: %s.", identity.format_differences(differences))
        if is_in_memory:
            self._upload_loaded_snapshot(path, manifest)
        return manifest

    def _upload_loaded_snapshot(self, path: str, manifest: Manifest) -> None:
        """It may be the training's last, or one that the program has asked for."""
        self.acquire_lease()
        slot = self.stager.get_slot(path)
        stored_commit = slot.table and slot.table.commit
        commit = Commit(**stored_commit) if stored_commit else self._make_commit(path, manifest)
        save = Save(self.repository, commit, self.costs, slot.read_rank_file())
        future = self.saves.submit_upload(self._prepare_upload(save, is_first=False), save.tolerance, is_retained=True)
        self.stager.record_save(slot, future, is_upload=True)

    def _record_latest(self, path: str, step: int) -> None:
        get_recorder().progress.checkpoint_path = redact_url(path)
        if paths := self.output_files.paths:
            paths.record_checkpoint(step, path)

    def is_from_this_execution(self, manifest: Manifest) -> bool:
        """A recovered execution counts as the one that it continues. It is the only other that finds its storage."""
        stored_run_id = manifest.get("writer", {}).get("run_id")
        return self._folder is None or (identity.is_in_job() and stored_run_id == self._writer.run_id)

    @property
    def has_loaded_own_checkpoint(self) -> bool:
        return self.is_from_this_execution(self.loaded_manifest or {})

    def _list_input_differences(self) -> list[identity.Difference]:
        stored_inputs = {} if self.has_loaded_own_checkpoint else (self.loaded_manifest or {}).get("inputs", {})
        return identity.list_input_differences(self._inputs, stored_inputs)

    @property
    def has_same_input_names(self) -> bool:
        return set((self.loaded_manifest or {}).get("inputs", ())) == set(self._inputs)

    def reject_differences(
        self, path: str, manifest: Manifest, differences: Sequence[identity.Difference], is_same_world_size: bool
    ) -> None:
        """Within one execution, a difference after a resize follows from the world size, and is accepted."""
        if is_same_world_size or not self.is_from_this_execution(manifest):
            identity.reject_differences(path, differences, self.accepted_changes)

    def reject_reused_name(self) -> None:
        """Call this if a loop has taken no step. Raise if that is because another loop of this call has taken them."""
        manifest = self.loaded_manifest or {}
        if identity.is_in_job() and manifest.get("writer") == self._writer.to_dict() and not self.has_saved:
            raise TrainingConflictError(
                f"An earlier training of this task has saved {self.loaded_path}, so this one would take no step. "
                f"Give each training its own `name`, instead of {self.name!r}."
            )

    def reject_foreign_result(self, differences: Sequence[identity.Difference] = ()) -> None:
        """Call this if the loaded training has taken no step. Raise if another execution trained it differently."""
        if self.loaded_manifest and not self.has_loaded_own_checkpoint:
            identity.reject_differences(
                str(self.loaded_path),
                [*differences, *self._list_input_differences()],
                self.accepted_changes,
                "would be returned after no step, but is from a different training",
            )

    def look_up_best(self) -> None:
        if not self.best.is_known:
            self.best.assign(self.group.run_on_rank_zero(self.best.look_up))

    @property
    def can_save_to_memory(self) -> bool:
        """A snapshot must not refer to a best checkpoint that a restart would not find."""
        return self.stager.retains_snapshots and not (self.trace or (self._is_uploading_best and self.saves.is_busy()))

    @contextmanager
    def allow_memory_only_save(self, is_allowed: bool) -> Iterator[None]:
        self._allows_memory_only_save = is_allowed
        try:
            yield
        finally:
            self._allows_memory_only_save = False

    def begin_save(self, wait: bool) -> None:
        """Call this before the state is read."""
        self.saves.wait(includes_upload=not self._allows_memory_only_save, limits_outage=wait)
        self.claim(Access.SAVE)
        self.acquire_lease()

    def save(self, step: int, contents: Contents, wait: bool, score: float | None = None) -> None:
        """Call `begin_save` first. With `score`, this is the new best checkpoint, from which no training resumes."""
        raise_if_collective_failed()
        self.look_up_best()
        self.sequence_number, is_best = self.sequence_number + 1, score is not None
        path = self.repository.get_checkpoint_path(self.sequence_number, self.writer_id, is_best)
        is_first, metadata = not (self.has_saved or self.loaded_path or is_best), self._describe_save(step)
        if score is None:
            self.has_saved, metadata = True, metadata | self.best.get_manifest_fields()
            self._latest_names = {os.path.basename(path), *list_references(metadata)}
            self.output_files.capture(self.sequence_number, step != (self.loaded_manifest or {}).get("step"))
        else:
            self.best.assign(make_reference(path, score))
            metadata["score"] = score
        trace = None if is_best else self.trace
        is_kill_due = trace is not None and self.group.is_true_in_any_rank(trace.is_kill_due(step))
        snapshot, wait = contents.snapshot, wait or is_kill_due
        staged = self.stager.stage(snapshot, wait, is_resumable=not is_best) if snapshot else None
        is_retained = bool(staged and staged.is_retained)
        is_uploaded = not (is_retained and self._allows_memory_only_save)
        save = Save(self.repository, self._make_commit(path, metadata), self.costs)
        stage = partial(
            save.stage, staged, contents.write_other_files, None if is_best else self.output_files, self.group
        )
        # A snapshot in memory is older than a best checkpoint and has no manifest, but is still needed.
        upload = self._prepare_upload(save, is_first, self._latest_names if is_best else ())
        self.costs.latest_snapshot = save.cost
        self.is_only_in_memory = self.is_only_in_memory if is_best else not is_uploaded
        if is_uploaded:
            self.saves.wait(limits_outage=wait)  # An upload is pending only if the room for snapshots has just run out.
            self._is_uploading_best = is_best
        if wait:
            save.tolerance.limit_wait()
            stage()
            upload()
            return trace.kill() if trace and is_kill_due else None
        future = self.saves.submit_staging(stage, save.tolerance)
        if is_uploaded:
            future = self.saves.submit_upload(upload, save.tolerance, is_retained)
        if staged:
            self.stager.record_save(staged.slot, future, is_uploaded)

    def _make_commit(self, path: str, manifest: Manifest) -> Commit:
        return Commit(path, [], manifest, self.repository.directories, self._keep, self._folder is not None)

    def _prepare_upload(self, save: Save, is_first: bool, pinned_names: Collection[str] = ()) -> Callable[[], None]:
        lease, recorder, path = self._lease, get_recorder(), save.commit.path
        step, counted_step = save.commit.manifest["step"], save.commit.manifest.get("counted")

        def write_commit() -> None:
            save.commit.write(self.repository, lease)
            if not is_best_checkpoint(path):
                recorder.record_checkpoint(validate_step(counted_step or step))
                self._record_latest(path, step)
            if is_first and get_job_context().get_attempt_prefixes():  # Only in a pod.
                log.warning("Checkpoints are saved in %s", redact_url(self.repository.directories[0]))

        def upload() -> None:
            save.upload(self._upload_group, write_commit)
            self._upload_group.run_on_rank_zero(
                lambda: self.repository.prune(path, self._keep, self.finder.corrupt_paths, pinned_names=pinned_names)
            )

        return upload

    def _describe_save(self, step: int) -> Manifest:
        recorder = get_recorder()
        return {
            "format": FORMAT,
            "step": step,
            "writer": self._writer.to_dict(),
            "inputs": self._inputs,
            "resumptions": self.costs.resume_count,
            "age": time.monotonic() - self.costs.run_start_time,
        } | ({"counted": recorder.progress.step} if recorder.is_open else {})  # The user's `step` may be an epoch.

    def wait(self) -> None:
        self.saves.wait()

    def wait_for_group(self) -> None:
        """Call this before the main thread uses `group`, which the staging of a background save uses too."""
        self.saves.wait(includes_upload=False, limits_outage=False)

    def close(self, is_clean_exit: bool) -> None:
        """End the training. A pending save is not waited for, because after an error the other ranks may be gone."""
        self.saves.detach()
        self.stager.close(keeps_snapshots=self.is_only_in_memory or not (is_clean_exit and self.has_saved))
        self._lease, self._may_write = None, self._folder is None
        self.output_files.close()
        if self._claim:
            self._claim.is_open = False


def validate_step(step: Any) -> int:
    return validation.parse_int("step", step, maximum=2**63)
