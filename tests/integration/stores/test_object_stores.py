"""Jobs on S3, Azure and GCS, and what deleting a checkpoint leaves behind there."""

import object_stores
import pytest
from azure.storage.blob import BlobServiceClient
from tasks import stores
from tasks.common import with_topology

from flytekitplugins.pytorch.repository.layout import CheckpointRepository
from flytekitplugins.pytorch.repository.manifest import FORMAT

MEBIBYTE = 1 << 20


@pytest.fixture
def store(request, tmp_path_factory):
    if request.param == "s3":
        yield request.getfixturevalue("bucket")
    else:
        with getattr(object_stores, f"open_{request.param}_bucket")(tmp_path_factory.mktemp("store")) as bucket:
            yield bucket


@pytest.mark.parametrize(
    ("store", "shape"),
    [
        ("azure", "1x1"),
        ("azure", "2x1"),
        ("gcs", "2x1"),
        *(pytest.param(*case, marks=pytest.mark.thorough) for case in [("gcs", "1x1"), ("s3", "1x1"), ("s3", "2x1")]),
    ],
    indirect=["store"],
)
def test_job_resumes_stores_its_report_and_exits(submit, store, shape):
    rank_count = int(shape[0])
    job = submit(with_topology(stores.resume_after_kill, shape, max_restarts=rank_count - 1), bucket=store).start()
    result = job.finish()
    assert result.succeeded, result.message + job.format_logs()
    assert result.literals.literals["o0"].scalar.primitive.integer == (5 if rank_count > 1 else 1)
    assert len(store.files.find(result.literals.literals["o1"].scalar.blob.uri)) == 6 * rank_count
    assert {"deck.html", "report.json"} <= set(job.list_result_files())
    assert sum(path.endswith("manifest.json") for path in store.files.find(job.prefix)) == 2
    assert "could not" not in job.format_logs()


def save(repository, number, buffers=(b"data",)):
    path = repository.get_checkpoint_path(10**8 + number, "0" * 8)
    repository.write_file(f"{path}/rank-0.bin", buffers)
    repository.commit(path, ["rank-0.bin"], {"format": FORMAT, "step": number})
    repository.prune(path, 2)
    return path


@pytest.mark.parametrize("store", ["azure"], indirect=True)
def test_prune_removes_real_directories(store):
    """Azurite has no hierarchical namespace, so this creates the blobs that ADLS lists for its directories."""
    repository = CheckpointRepository(store.files, [f"{store.url}/run"])
    service = BlobServiceClient.from_connection_string(store.connection)
    for number in range(1, 6):
        name = repository.get_checkpoint_path(10**8 + number, "0" * 8).removeprefix(f"{store.url}/")
        service.get_blob_client("flyte", name).upload_blob(b"", metadata={"hdi_isfolder": "true"})
        save(repository, number)
    assert len(set(store.files.ls("flyte/run"))) == 2
