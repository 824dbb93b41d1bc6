"""How a rank finds the task: under `pyflyte run`, in a script and in a notebook."""

import textwrap

import pytest
from programs import run_command, run_notebook

pytest.importorskip("flytekit")

SCRIPT = """
import enum, os, threading
from dataclasses import dataclass
import torch, torch.distributed as dist
from flytekit import task
from flytekitplugins.pytorch import PyTorch

RANK = os.environ.get("RANK")
LOCK = threading.Lock()

class Mode(enum.Enum):
    FAST = "fast"

@dataclass
class Score:
    total: int

class Diverged(Exception):
    pass

@task(task_config=PyTorch(num_workers=1))
def train(mode: Mode) -> Score:
    import helper
    dist.init_process_group()
    assert mode is Mode.FAST
    with LOCK:
        total = torch.tensor(helper.plus_one(int(RANK)))
    dist.all_reduce(total)
    return Score(int(total))

@task(task_config=PyTorch(num_workers=1))
def fail():
    raise Diverged

@task(task_config=PyTorch(num_workers=1))
def with_hydra() -> float:
    import hydra
    rates = []
    hydra.main(version_base=None, config_path="conf", config_name="run")(lambda config: rates.append(config.rate))()
    return rates[0]

class Opaque:
    pass

@task(task_config=PyTorch(num_workers=1))
def same_class(value: Opaque) -> Opaque:
    assert type(value) is Opaque
    return value
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "tmp").mkdir()
    (tmp_path / "project" / "helper.py").write_text("def plus_one(x):\n    return x + 1\n")
    return tmp_path / "project" / "flow.py"


def test_pyflyte_run_imports_sibling_modules_and_unpicklable_globals(project, tmp_path):
    project.write_text(SCRIPT)
    process = run_command(
        "pyflyte", "run", "project/flow.py", "train", "--mode", "fast", cwd=tmp_path, TMPDIR=str(tmp_path / "tmp")
    )
    assert "Score(total=3)" in process.stdout
    assert not list((tmp_path / "tmp").glob("flyte-pytorch-*"))


def test_pyflyte_run_with_one_rank_imports_sibling_modules(project, tmp_path):
    project.write_text(SCRIPT.replace("int(RANK)", "0"))  # The caller imports the module before it is a rank.
    command = "pyflyte", "run", "project/flow.py", "train", "--mode", "fast"
    assert "Score(total=1)" in run_command(*command, cwd=tmp_path, FLYTE_PYTORCH_LOCAL_SHAPE="1x1").stdout


def test_script_classes_and_hydra_config_work_in_ranks(project, tmp_path):
    (project.parent / "conf").mkdir()
    (project.parent / "conf" / "run.yaml").write_text("rate: 0.5")
    main = """
    if __name__ == "__main__":
        assert train(mode=Mode.FAST) == Score(3)
        assert with_hydra() == 0.5
        assert type(same_class(value=Opaque())) is Opaque
        try:
            fail()
        except Diverged:
            print("caught")

        @task(task_config=PyTorch(nproc_per_node=2))
        def under_the_guard(mode: Mode) -> Score:
            return Score(int(os.environ["WORLD_SIZE"]) * (mode is Mode.FAST))

        assert under_the_guard(mode=Mode.FAST) == Score(2)
    """
    project.write_text(SCRIPT + textwrap.dedent(main))
    assert "caught" in run_command("python", project, cwd=tmp_path).stdout


def test_script_without_main_guard_gets_a_clear_error(project):
    project.write_text(
        "from flytekit import task\nfrom flytekitplugins.pytorch import PyTorch\n"
        "@task(task_config=PyTorch(max_restarts=1))\ndef train(): ...\ntrain()\n"
    )
    assert "Put the call under" in run_command("python", project, check=False, FLYTE_SDK_RICH_TRACEBACKS="0").stdout


def test_notebook_classes_work_in_ranks(tmp_path):
    cells = [
        "import torch, torch.distributed as dist\nfrom flytekit import task",
        "from flytekitplugins.pytorch import PyTorch",
        "class Net(torch.nn.Module):\n    def forward(self, x):\n        return x * 2\nclass Diverged(Exception): pass",
        "@task(task_config=PyTorch(nproc_per_node=2))\n"
        "def train(fail: bool) -> float:\n"
        "    dist.init_process_group()\n"
        "    print('in a rank')\n"
        "    if fail: raise Diverged\n"
        "    x = Net()(torch.ones(1))\n"
        "    dist.all_reduce(x)\n"
        "    return x.item()",
        "print('result', train(fail=False))\ntry: train(fail=True)\nexcept Diverged: print('caught')",
    ]
    printed = run_notebook(cells, tmp_path)
    assert all(text in printed for text in ("result 4.0", "caught", "[rank 1] in a rank"))
