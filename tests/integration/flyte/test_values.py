"""Inputs and outputs."""

import gzip
import io
import json
import os
import pickle
from pathlib import Path

import pandas
import pytest
import torch
from flytekit import FlyteContextManager
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.models.core.types import BlobType
from flytekit.models.literals import Blob, BlobMetadata, Literal, LiteralMap, Scalar
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile
from tasks import basics, features, values
from tasks.common import with_topology


@pytest.mark.parametrize("shape", ["1x1", "1x2"])
def test_large_and_wrapped_outputs_are_converted(shape):
    context = FlyteContextManager.current_context()
    # flytekit cannot load an `nn.Module` literal, so this stops at the literals.
    literals = with_topology(basics.return_unusual_values, shape).sandbox_execute(context, LiteralMap({})).literals
    large, with_grad, model = (
        torch.load(literals[n].scalar.blob.uri, weights_only=False) for n in ("large", "with_grad", "model")
    )
    many, nested = (pickle.loads(Path(literals[name].scalar.blob.uri).read_bytes()) for name in ("many", "nested"))
    assert torch.equal(large, torch.arange(20_000_000))
    assert [int(tensor[0]) for tensor in many.values()] == list(range(5000))
    assert with_grad.tolist() == [3, 3]
    assert type(model) is type(nested[0].model) is torch.nn.Linear


@pytest.mark.thorough
def test_large_and_wrapped_outputs_are_stored_by_a_pod(submit):
    literals = submit(with_topology(basics.return_unusual_values, "2x1")).start().finish().literals.literals
    assert type(torch.load(literals["model"].scalar.blob.uri, weights_only=False)) is torch.nn.Linear
    assert len(torch.load(literals["large"].scalar.blob.uri)) == 20_000_000


@pytest.mark.parametrize(
    ("sharded", "expected_text"), [(False, "(?s)at position 1.*lock"), (True, "DTensor holds only")]
)
def test_unconvertible_output_is_named(sharded, expected_text):
    with pytest.raises(TypeError, match=expected_text):
        with_topology(basics.return_unconvertible_value, "1x2")(sharded=sharded)


def test_each_rank_has_a_copy_of_the_inputs():
    assert with_topology(basics.add_in_place, "1x4")(values=torch.zeros(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("mode", ["local", "pods"])
@pytest.mark.frameworks
def test_remote_inputs_are_lazy_and_downloaded_once_per_node(submit, bucket, tmp_path, mode):
    url = f"{bucket.url}/{mode}-inputs"
    bucket.files.pipe({f"{url}/big": b"x" * 20_000_000, f"{url}/dir/inner/part": b"part", f"{url}/unused.csv": b"a"})
    with bucket.use_in_flytekit(tmp_path):
        inputs = {
            "bundle": features.Bundle(FlyteFile(f"{url}/big"), "in"),
            "directory": FlyteDirectory(f"{url}/dir"),
            "unused": FlyteFile(f"{url}/unused.csv"),
            "frame": pandas.DataFrame({"a": [1, 2]}),
        }
        results = (
            features.transfer_files(**inputs)
            if mode == "local"
            else submit(features.transfer_files, inputs, bucket=bucket).start().get_outputs()
        )
        sizes, bundle, frame, forwarded, directory = results
        assert json.loads(sizes) == [[20_000_000, 4]] * 4
        assert Path(bundle.file).read_text() == "made by a rank"
        assert frame["a"].tolist() == [2, 4]
        assert forwarded.remote_source == f"{url}/unused.csv"
        assert sorted(os.listdir(directory)) == ["rank0", "rank1", "rank2", "rank3"]
    requests = bucket.requests.read_text()
    downloads = [
        requests.count(f"GET /flyte/{mode}-inputs/{name} ") for name in ("big", "dir/inner/part", "unused.csv")
    ]
    assert downloads == [2, 2, 0]


@pytest.mark.thorough
def test_output_directory_is_stored_if_only_a_worker_writes(submit, bucket):
    result = submit(features.write_only_in_worker, bucket=bucket).start().finish()
    assert result.succeeded, result.message
    assert bucket.files.cat_file(result.literals.literals["o0"].scalar.blob.uri + "/inner/part") == b"from the worker"


def test_relative_paths_resolve_in_the_ranks_directory(run_task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.txt").write_text("an older model")
    file, as_path, directory = run_task(values.return_relative_paths, root=str(tmp_path))
    assert [Path(file).read_text(), Path(as_path).read_text(), os.listdir(directory)] == [
        "trained",
        "trained",
        ["model.txt"],
    ]


def test_returned_temporary_files_outlive_the_rank(run_task, tmp_path):
    assert [Path(file).read_text() for file in run_task(values.return_temporary_files, root=str(tmp_path))] == [
        "kept"
    ] * 4


def test_files_are_uploaded_after_all_ranks_exit(run_task):
    directory = Path(run_task(values.finish_files_after_return))
    assert [gzip.decompress((directory / f"{rank}.gz").read_bytes()) for rank in (0, 1)] == [b"rows"] * 2


@pytest.mark.frameworks
def test_output_directory_is_merged_for_every_output_type(run_task, tmp_path):
    outputs = values.OutputPaths(
        *run_task(values.return_output_directory_as_each_type, remote_directory=str(tmp_path / "named"))
    )
    directories = [
        outputs.plain,
        outputs.data.directory,
        outputs.model.directory,
        *outputs.listed,
        outputs.keyed["key"],
        outputs.named,
    ]
    assert [sorted(os.listdir(directory)) for directory in directories] == [["part-0", "part-1"]] * 6
    assert outputs.named.path == str(tmp_path / "named")
    assert sorted(outputs.table.open(pandas.DataFrame).all()["rank"]) == [0, 1]
    assert (
        Path(outputs.worker_file).read_text() == Path(outputs.worker_directory, "file").read_text() == "from the worker"
    )
    assert outputs.file_count_in_rank_zero == 1


@pytest.mark.thorough
def test_output_directory_is_merged_in_an_object_store(submit, bucket):
    remote_directory = f"{bucket.url}/named-directory"
    result = (
        submit(values.return_output_directory_as_each_type, {"remote_directory": remote_directory}, bucket=bucket)
        .start()
        .finish()
    )
    assert result.succeeded, result.message
    actual = result.literals.literals
    for uri in (actual["plain"].scalar.blob.uri, actual["table"].scalar.structured_dataset.uri, remote_directory):
        assert [path.rpartition("/")[2] for path in bucket.files.ls(uri)] == ["part-0", "part-1"]
    assert bucket.files.cat_file(actual["worker_file"].scalar.blob.uri) == b"from the worker"


@pytest.mark.parametrize(
    ("task", "expected_text"), [(values.return_missing_file, "never-written"), (values.return_wrong_type, "seven")]
)
def test_conversion_error_is_not_retried(submit, tmp_path, task, expected_text):
    result = submit(task, {"marker_directory": str(tmp_path / "marker_directory")}).start().get_failure()
    assert (result.code, result.retryable, expected_text in result.message) == ("SYSTEM", False, True)
    assert os.listdir(tmp_path / "marker_directory") == ["round-0"]


def test_download_error_is_recorded_as_in_a_plain_task(submit):
    blob = Blob(BlobMetadata(BlobType("PyTorchTensor", 0)), "no-such-scheme://bucket/weights")
    inputs = LiteralMap({"values": Literal(Scalar(blob=blob))})
    actual, plain = (
        submit(t, inputs).start().get_failure()
        for t in (with_topology(basics.add_in_place, "1x2"), values.accept_tensor)
    )
    assert (actual.code, actual.retryable) == (plain.code, plain.retryable)
    assert "Failed to get data" in actual.message


@pytest.mark.frameworks
def test_upload_error_is_a_retryable_system_error(submit, set_constant):
    set_constant("storage.FIRST_BACKOFF_SECONDS", 0.005)
    result = (
        submit(values.return_output_directory_as_each_type, {"remote_directory": "/dev/null/directory"})
        .start()
        .get_failure()
    )
    assert (result.code, result.retryable, "Failed to put data" in result.message) == ("SYSTEM", True, True)


@pytest.mark.parametrize("shape", ["1x1", "2x1"])
def test_iterator_inputs_and_generators_run_in_every_rank(run_task, shape):
    sums = run_task(with_topology(values.sum_over_ranks, shape), numbers=iter([1, 2, 3]))
    assert list(sums) == [number * int(shape[0]) for number in (1, 2, 3)]


def test_generator_error_is_raised_to_the_caller():
    with pytest.raises(FlyteRecoverableException, match="a negative number"):
        with_topology(values.sum_over_ranks, "1x1", max_restarts=1)(numbers=iter([1, -1]))


def test_generator_can_delete_yielded_files(submit):
    assert [Path(file).read_text() for file in submit(values.yield_and_delete_files).start().get_outputs()] == [
        "first",
        "second",
    ]


@pytest.mark.parametrize("as_path", [False, True])
def test_local_file_is_copied_only_as_in_a_plain_task(tmp_path, as_path):
    first, second = (values.return_given_path(path=str(tmp_path / "m"), text=text, as_path=as_path) for text in "12")
    assert (first.path == str(tmp_path / "m")) is not as_path
    assert [Path(first).read_text(), Path(second).read_text()] == ["1" if as_path else "2", "2"]


def test_ranks_of_a_node_share_downloads(submit, bucket):
    url = f"{bucket.url}/shared-inputs"
    torch.save(torch.ones(2), buffer := io.BytesIO())
    bucket.files.pipe({f"{url}/directory/archive": b"", f"{url}/weights": buffer.getvalue()})
    blobs = {"directory": BlobType("", 1), "weights": BlobType("PyTorchTensor", 0)}
    inputs = {name: Literal(Scalar(blob=Blob(BlobMetadata(kind), f"{url}/{name}"))) for name, kind in blobs.items()}
    observed = submit(values.write_into_input_directory, LiteralMap(inputs), bucket=bucket).start().get_outputs()
    assert json.loads(observed) == [[["archive", "unpacked"], False, [1, 1]]] * 3
    assert bucket.requests.read_text().count("GET /flyte/shared-inputs/weights ") == 1


def test_large_output_is_offloaded_with_its_type(submit):
    job = submit(
        with_topology(basics.repeat_own_rank, "1x2"), {"times": 2 << 20}, env={"_F_L_MIN_SIZE_MB": "1"}
    ).start()
    assert (
        job.finish().literals.literals["o0"].offloaded_metadata.inferred_type == job.task.interface.outputs["o0"].type
    )
