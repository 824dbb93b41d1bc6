"""`flyte-pytorch checkpoint`. Most tests call it in this process, because a new one would import torch again."""

import argparse
import json
import shutil
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from programs import BIN, TESTS, run_command
from safetensors.torch import load_file
from tasks import resumable_trainings, stored_trainings
from tasks.common import with_topology

from flytekitplugins.pytorch.checkpoint import Checkpoints, FolderCheckpoints, weight_export
from flytekitplugins.pytorch.checkpoint.tensors import StoredTensor
from flytekitplugins.pytorch.cli import main

DATA = TESTS / "data"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, ["checkpoint", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(actual, dict(expected), rtol=0, atol=0)


@pytest.fixture(scope="module", params=["ddp", "fsdp"])
def training(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli") / "run"
    with_topology(stored_trainings.save_model, "2x1")(folder=str(directory), kind=request.param)
    return directory


def test_training_is_listed_shown_verified_and_exported(training, tmp_path):
    [checkpoint] = training.glob("default/*-*")
    assert invoke("list", training).splitlines()[1].split() == ["default", "5", "training", str(checkpoint)]
    shown = " ".join(invoke("show", checkpoint / "manifest.json").split())
    assert "World size 2" in shown and "0.weight torch.float32 [7, 5]" in shown and "Output files: 2, 8B" in shown
    assert f"{checkpoint}:  intact" in invoke("verify", training / "default")
    expected = torch.load(f"{training}-0.pt")
    assert "100%" in invoke("export", training, tmp_path / "model.safetensors")
    assert_equal_weights(load_file(tmp_path / "model.safetensors"), expected)
    invoke("export", checkpoint, tmp_path / "dcp", "--format", "DCP")
    dcp.load(state := stored_trainings.make_model().state_dict(), checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert_equal_weights(dict(state), expected)
    invoke("export", training, tmp_path / "output", "--format", "output")
    assert {path.name: path.read_text() for path in (tmp_path / "output").iterdir()} == dict.fromkeys(
        ["rank-0", "rank-1"], "text"
    )


def test_damage_to_any_file_is_found(training, tmp_path):
    directory = shutil.copytree(training, tmp_path / "run")
    for path in (path for path in directory.glob("default/*/*") if path.stat().st_size):
        original = path.read_bytes()
        # Of equal indexes, only rank 0's is referred to.
        for position in (0,) if path.name == "rank-1.bin" else (0, len(original) // 2, len(original) - 1):
            path.write_bytes(original[:position] + bytes([original[position] ^ 1]) + original[position + 1 :])
            assert "corrupt" in invoke("verify", directory, status=1)
        path.write_bytes(original)


def test_real_command_reads_a_bucket_without_importing_torch(training, bucket):
    bucket.files.put(str(training), url := f"{bucket.url}/{training.parent.name}", recursive=True)
    output = run_command(BIN / "flyte-pytorch", "checkpoint", "verify", url, PYTHONPROFILEIMPORTTIME="1", **bucket.env)
    assert "intact" in output.stdout and "| torch\n" not in output.stdout


def test_archive_is_read(training, tmp_path):
    archive = shutil.make_archive(tmp_path / "archive", "zip", training.parent)
    invoke("export", f"zip://run::file://{archive}", tmp_path / "model.safetensors")
    assert_equal_weights(load_file(tmp_path / "model.safetensors"), torch.load(f"{training}-0.pt"))


def test_different_models_are_exported_by_rank(tmp_path):
    with_topology(stored_trainings.save_model, "1x2")(folder=str(tmp_path / "run"), kind="per rank")
    assert "Pass --rank" in invoke("export", tmp_path / "run", tmp_path / "new" / "model", status=1)
    assert not list((tmp_path / "new").iterdir())
    assert "has no rank 2" in invoke("show", tmp_path / "run", "--rank", 2, status=1)
    invoke("export", tmp_path / "run", tmp_path / "model", "--rank", 1)
    assert_equal_weights(load_file(tmp_path / "model"), torch.load(tmp_path / "run-1.pt"))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("format-1", "weight"),
        ("format-1-fsdp", "weight"),
        ("format-2/steps", "weight"),
        ("format-2/lightning", "net."),
        ("format-2/transformers", "transformer.wte.weight"),
    ],
)
def test_earlier_formats_are_exported(tmp_path, name, key):
    assert "corrupt" not in invoke("verify", DATA / name) + invoke("show", DATA / name)
    invoke("export", DATA / name, tmp_path / "model")
    assert any(key in stored_key and tensor.any() for stored_key, tensor in load_file(tmp_path / "model").items())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("task", "variant"),
    [
        (resumable_trainings.train_with_lightning, None),
        pytest.param(resumable_trainings.train_with_lightning, "fsdp", marks=pytest.mark.thorough),
        pytest.param(resumable_trainings.train_with_transformers, None, marks=pytest.mark.thorough),
        pytest.param(resumable_trainings.train_with_transformers, "lora", marks=pytest.mark.thorough),
    ],
)
def test_checkpoint_of_resumable_is_exported(tmp_path, task, variant):
    plan = {"directory": str(tmp_path / "run"), "log": str(tmp_path), "epochs": 1, "variant": variant, "save_every": 99}
    with_topology(task, "1x2" if variant == "fsdp" else "1x1")(plan=json.dumps(plan))
    invoke("export", tmp_path / "run", tmp_path / "model")
    weights = load_file(tmp_path / "model")
    if variant == "fsdp":
        expected_shapes = {
            f"net.{key}": value.shape for key, value in resumable_trainings.make_network().state_dict().items()
        }
        assert {key: value.shape for key, value in weights.items()} == expected_shapes
    else:  # An adapter's frozen base is omitted.
        expected = torch.load(tmp_path / "weights.pt")
        assert len(weights) > 1
        assert_equal_weights(weights, {key: expected[key] for key in weights})


def test_objects_beside_the_weights_are_not_loaded(tmp_path):
    with FolderCheckpoints(folder=tmp_path / "run").saving(1, wait=True) as directory:
        torch.save(
            {"state_dict": {"w": torch.ones(2)}, "hparams": argparse.Namespace(a=1)}, directory / "lightning.ckpt"
        )
    invoke("export", tmp_path / "run", tmp_path / "model")
    assert_equal_weights(load_file(tmp_path / "model"), {"w": torch.ones(2)})


@pytest.mark.parametrize("write", [weight_export.write_safetensors, weight_export.write_distributed_checkpoint])
def test_export_holds_one_tensor_at_a_time(tmp_path, write):
    references, live_counts = [], []

    def read():
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(tensor := torch.ones(3)))
        return tensor

    write({str(index): StoredTensor((3,), torch.float32, read) for index in range(5)}, tmp_path / "out", lambda _: None)
    assert live_counts == [0] * 5


def test_bad_input_names_the_remedy(tmp_path):
    assert "There is no complete checkpoint" in invoke("list", tmp_path / "missing", status=1)
    assert "Protocol not known" in invoke("list", "unknown://bucket", status=1)
    for name in ("first", "second"):
        Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path, name=name).save(3)
    assert "has the trainings ['first', 'second']" in invoke("show", tmp_path, status=1)
    assert "has no training 'third'" in invoke("show", tmp_path, "--name", "third", status=1)
    assert "only of the steps [3]" in invoke("show", tmp_path / "first", "--step", 4, status=1)
    assert "has been deleted" in invoke("show", tmp_path / "first" / "100000000-00000000", status=1)
    assert "does not exist yet" in invoke("export", tmp_path / "first", tmp_path, status=2)
    assert "has no output files" in invoke("export", tmp_path / "first", tmp_path / "x", "--format", "output", status=1)
    with FolderCheckpoints(folder=tmp_path, name="files").saving(1, wait=True) as directory:
        (directory / "\x1b[2J").write_text("text")
    assert "\\x1b[2J" in invoke("show", tmp_path / "files")
    assert "Export the files instead" in invoke("export", tmp_path / "files", tmp_path / "x", status=1)
    invoke("export", tmp_path / "files", tmp_path / "x", "--format", "files")
    assert (tmp_path / "x" / "\x1b[2J").read_text() == "text"
