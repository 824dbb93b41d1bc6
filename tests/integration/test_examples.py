"""The examples, and the code in the docs."""

import os
import re
from pathlib import Path

import pytest
import torch
from fake_cluster import parametrize_topologies
from flytekit import FlyteDirectory, FlyteFile
from programs import ROOT, run_command
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from tasks.common import with_topology

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def digits():
    import digits

    return digits


@parametrize_topologies("1x1", "1x4", "4x1", "2x2")
def test_digits_example_has_same_weights_in_every_topology(digits, run_task, shape):
    weights = run_task(with_topology(digits.train, shape), epochs=3)
    torch.testing.assert_close(weights, with_topology(digits.train, "1x1")(epochs=3))
    assert digits.evaluate(weights=weights) > 0.85


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("examples/*.py"))], ids=lambda page: page.name)
def test_examples_and_readme_request_memory(page):
    decorators = re.findall(r"^@task.*?^def ", page.read_text(), re.DOTALL | re.MULTILINE)
    assert all(re.search(r"requests=Resources\(.*mem=", decorator) for decorator in decorators)


@pytest.mark.real_processes
def test_demo_trains_with_pyflyte_run():
    output = run_command("pyflyte", "run", "examples/digits.py", "digits", cwd=ROOT, PYTHONPATH="").stdout
    assert "[rank 0] epoch 20/20 on 2x2" in output
    assert float(re.search(r"held-out digits: ([\d.]+)%", output)[1]) > 95


@pytest.mark.thorough
def test_lightning_example_trains():
    from lightning_digits import train

    assert train(epochs=5) > 0.9


@pytest.mark.thorough
def test_accelerate_example_trains():
    from accelerate_digits import accelerate_digits

    assert accelerate_digits() > 0.9


def test_script_example_trains():
    from existing_script import train

    assert float(Path(train(epochs=3), "accuracy.txt").read_text()) > 0.85


def test_fine_tuning_example_trains():
    from finetune import finetune

    accuracy, directory = finetune()
    assert accuracy > 0.9
    assert Path(directory, "model.safetensors").exists()


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
PAGES.remove(ROOT / "docs" / "flyte2.md")  # tests/flyte2 runs it.
SCRIPT = """import os, sys
directory = next(filter(os.path.isdir, sys.argv))
open(f"{directory}/{os.path.basename(sys.argv[2])}-{os.environ['RANK']}", "w")"""
EXPECTED_VALUES = {
    "README.md": {"train": "accuracy over 90%"},
    "checkpoints.md": {"train": [[0], [1] * 8]},
    "cluster.md": {"train": 2},
    "configuration.md": {"train": "1x2", "sizes": ("1x2", "1x2")},
    "files.md": {"predict": ["rows-0.csv", "rows-1.csv"], "train": None},
    "frameworks.md": {"together": 2, "sweep": 0.1},
    "long-jobs.md": {"train": [[1] * 8], "count": 3},
    "moving-over.md": {"static": 1, "elastic": 1},
    "ranks.md": {"predict": ["scores-0.pt", "scores-1.pt"], "train": [[1] * 4, [0]], "train_and_score": 4},
    "report.md": {"train": [3]},
    "scripts.md": {"train": ["0.001-0", "0.001-1"]},
}


def compute_accuracy(weights):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return (torch.nn.functional.linear(images.float(), **weights).argmax(1) == labels).float().mean()


def summarize_value(value):
    if isinstance(value, FlyteDirectory):
        return sorted(os.listdir(value))
    if isinstance(value, FlyteFile) and value.path.endswith(".safetensors"):
        weights = load_file(value.download())
        if weights["weight"].shape == (10, 64):
            return f"accuracy {'over' if compute_accuracy(weights) > 0.9 else 'under'} 90%"
        return [summarize_value(tensor.flatten()) for _, tensor in sorted(weights.items())]
    if isinstance(value, FlyteFile):
        return [tensor.flatten().tolist() for tensor in torch.load(value).values()]
    return value.round(decimals=1).tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_samples_in_docs_return_expected_values(page, tmp_path, monkeypatch):
    """A page's samples are one module. Each task or workflow without inputs in it is called, in the shape 1x2."""
    name = f"page_{page.stem.replace('-', '_')}"
    (tmp_path / f"{name}.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLYTE_PYTORCH_LOCAL_SHAPE", "1x2")
    (tmp_path / "train.py").write_text(SCRIPT)
    entities = {key: e for key, e in vars(__import__(name)).items() if hasattr(type(e), "python_interface")}
    values = {key: summarize_value(entity()) for key, entity in entities.items() if not entity.python_interface.inputs}
    assert values == EXPECTED_VALUES[page.name]
