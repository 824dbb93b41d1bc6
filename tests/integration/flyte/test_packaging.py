"""`pyflyte package`."""

import tarfile

from flyteidl.admin.task_pb2 import TaskSpec
from programs import ROOT, run_command


def test_packaging_does_not_import_torch(tmp_path):
    (tmp_path / "flows").mkdir()
    (tmp_path / "flows" / "__init__.py").touch()
    (tmp_path / "flows" / "light.py").write_text(
        "import atexit, sys\nfrom flytekit import task\nfrom flytekitplugins.pytorch import Elastic, PyTorch\n"
        "atexit.register(lambda: print('torch imported:', 'torch' in sys.modules))\n"
        "@task(task_config=PyTorch(num_workers=2, nproc_per_node='auto'))\ndef a(): ...\n"
        "@task(task_config=Elastic(nnodes='1:2'))\ndef b(): ...\n"
    )
    process = run_command("pyflyte", "--pkgs", "flows", "package", "--image", "train:1", cwd=tmp_path)
    assert "torch imported: False" in process.stdout


def test_examples_can_be_packaged(tmp_path):
    modules = "digits,existing_script"
    package = ["package", "--image", "train:1", "--source", ROOT / "examples", "-o", tmp_path / "package.tgz"]
    run_command("pyflyte", "--pkgs", modules, *package, cwd=tmp_path)
    with tarfile.open(tmp_path / "package.tgz") as archive:
        specs = [TaskSpec.FromString(archive.extractfile(m).read()) for m in archive if m.name.endswith("_1.pb")]
    tasks = {spec.template.id.name: spec.template for spec in specs}
    assert {name: template.type for name, template in tasks.items()} == {
        "digits.train": "pytorch",
        "digits.evaluate": "python-task",
        "existing_script.train": "pytorch",
    }
    assert tasks["digits.train"].custom["workerReplicas"]["replicas"] == 1
