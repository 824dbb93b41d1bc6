"""A store that fails, stalls or denies access."""

from dataclasses import replace

import pytest
from tasks import faults, stores
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import Elastic, PyTorch, with_config
from flytekitplugins.pytorch.diagnostics.process_result import make_sigterm_result
from flytekitplugins.pytorch.errors import StorageError
from flytekitplugins.pytorch.flyte import result_files
from flytekitplugins.pytorch.job_context import JobContext
from flytekitplugins.pytorch.repository.layout import CheckpointRepository


@pytest.fixture(autouse=True)
def short_backoff(set_constant):
    set_constant("storage.FIRST_BACKOFF_SECONDS", 0.005)


def read_step(directory):
    return int(read_markers(directory, "step").get(0, 0))


def start_training(submit, bucket, directory, shape="1x1"):
    job = submit(with_topology(stores.train_until_released, shape), {"directory": str(directory)}, bucket=bucket)
    job.start().run_until(lambda: read_step(directory) > 8, "two saves")
    return job


@pytest.mark.parametrize(
    ("shape", "pattern", "fault"),
    [("1x2", "PUT .*rank-1", 403), pytest.param("1x1", ".", 500, marks=pytest.mark.thorough)],
)
def test_training_continues_during_an_outage(submit, bucket, tmp_path, shape, pattern, fault):
    job = start_training(submit, bucket, tmp_path, shape)
    with bucket.inject_fault(pattern, fault):
        job.run_until(lambda: "has failed, and is tried again" in job.read_log(0), "a failed save")
        first_step = read_step(tmp_path)
        job.run_until(lambda: read_step(tmp_path) > first_step + 20, "more steps")
    (tmp_path / "go").touch()
    assert job.finish().succeeded, job.format_logs()
    assert b"while the object store failed" in job.read("deck.html")


@pytest.mark.parametrize("limit", ["BACKGROUND", "BLOCKING"])
def test_long_outage_is_a_system_error(submit, bucket, tmp_path, set_constant, limit):
    set_constant(f"checkpoint.outages.{limit}_TIMEOUT_SECONDS", 1)
    job = start_training(submit, bucket, tmp_path)
    with bucket.inject_fault("PUT .*rank-0", 403):
        if limit == "BLOCKING":
            (tmp_path / "go").touch()
        result = job.get_failure()
    assert (result.retryable, result.is_system_error, "rank-0.bin" in result.message) == (True, True, True)


def test_access_that_is_denied_from_the_start_is_final(submit, bucket, tmp_path):
    job = submit(
        stores.train_until_released, {"directory": str(tmp_path), "folder": "s3://flyte/private"}, bucket=bucket
    )
    with bucket.inject_fault("private", 403):
        result = job.start().get_failure()
    assert (result.retryable, result.is_system_error) == (False, False)
    assert "s3://flyte/private, because access is denied" in result.message


def test_stalled_request_times_out(bucket, set_constant):
    set_constant("storage.REQUEST_TIMEOUT_SECONDS", 0.2)
    repository = CheckpointRepository(bucket.files, ["s3://flyte/stalled"])
    with bucket.inject_fault("PUT .*stalled", "stall"), pytest.raises(StorageError, match="did not answer within"):
        repository.write_file("s3://flyte/stalled/file", [b"data"])


def test_unreadable_result_file_is_not_overwritten(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("flytekitplugins.pytorch.launcher.result_files.WRITE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(JobContext, "get_filesystem", lambda *_: bucket.files)
    files, interruption = (
        result_files.FlyteResultFiles(JobContext(), f"s3://flyte/{tmp_path.name}"),
        make_sigterm_result(),
    )
    files.write_error("the real error", replace(interruption, is_system_error=False, error_code=""))
    with bucket.inject_fault("GET ", 403):
        assert not files.has_result(is_poll=True)
        for operation in (files.has_result, files.read_failure, lambda: files.write_error("interrupted", interruption)):
            with pytest.raises(StorageError):
                operation()
    files.write_error("interrupted", interruption)
    assert "the real error" in files.read_failure().summary


def test_error_file_is_written_after_an_outage(submit, bucket):
    job = submit(with_topology(faults.inject_fault, "1x2"), {"fault": "raise"}, bucket=bucket)
    with bucket.inject_fault(f"PUT .*{job.name}.*error.pb", 403):
        job.start().run_until(lambda: bucket.requests.read_text().count(f"fault PUT /flyte/{job.name}") > 12, "retries")
    assert "the root cause" in job.get_failure().message


def test_worker_that_is_evicted_in_its_final_upload_causes_an_uncounted_restart(submit, bucket):
    job = submit(with_topology(stores.resume_after_kill, "2x1", max_restarts=1), bucket=bucket)
    with bucket.inject_fault(f"PUT .*{job.name}/raw/output-.*/1-6", "stall"):
        job.start().run_until(lambda: f"fault PUT /flyte/{job.name}" in bucket.requests.read_text(), "the upload")
        job.drain(1)
        job.lose_machine(1)
    assert job.finish().succeeded, job.format_logs()
    assert "Starting round 3. Pod worker-0" in job.read_log(0)


@pytest.mark.parametrize("kind", ["static", pytest.param("elastic", marks=pytest.mark.thorough)])
def test_leader_that_is_evicted_in_its_final_upload_causes_an_uncounted_restart(submit, bucket, kind):
    config = Elastic(nnodes=2, max_restarts=1) if kind == "elastic" else PyTorch(num_workers=1, max_restarts=1)
    job = submit(with_config(stores.resume_after_kill, config), bucket=bucket)
    with bucket.inject_fault(f"PUT .*{job.name}/raw/output-.*/0-6", "stall"):
        job.start().run_until(lambda: f"fault PUT /flyte/{job.name}" in bucket.requests.read_text(), "the upload")
        job.drain(0)
        job.lose_machine(0)
    assert job.finish().succeeded, job.format_logs()
    assert len(bucket.files.glob(f"{job.prefix}/raw/output-*/round-2/*")) == 12


@pytest.mark.parametrize(("fault", "is_retryable"), [(403, False), ("stall", True)])
def test_output_upload_that_is_denied_or_stalls_fails_the_job(submit, bucket, set_constant, fault, is_retryable):
    set_constant("storage.REQUEST_TIMEOUT_SECONDS", 3)
    job = submit(stores.return_file, bucket=bucket)
    with bucket.inject_fault(f"PUT .*{job.name}.*model.txt", fault):
        result = job.start().get_failure()
    assert result.retryable == is_retryable
    assert ("did not answer within" if is_retryable else "because access is denied") in result.message
