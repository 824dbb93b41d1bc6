"""Which modules are preloaded, given a program's source."""

import textwrap

import pytest

from flytekitplugins.pytorch.supervisor.preload_plan import plan_for_task

ALL = ("numpy", "torch", "torch._dynamo")
TASK = "\nfrom flytekit import task\n@task(task_config=dict(n=int('2')))\ndef train():\n"


@pytest.fixture
def make_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(head, body="pass", **others):
        for name, source in {"flow": head + TASK + textwrap.indent(body, "    "), **others}.items():
            path = tmp_path / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(source)
        actual = plan_for_task("flow", "train", root=str(tmp_path))
        return [module for module, _ in actual.imports], actual.speculative_imports

    return plan


@pytest.mark.parametrize(
    "statement",
    [
        '"""A docstring."""',
        "import os, tqdm\nRANK = int(os.environ.get('RANK', 0))",
        "from pathlib import Path\nHERE = Path(__file__).with_name('data')",
        "import logging\nlog = logging.getLogger(__name__)",
        "from dataclasses import dataclass, field\n@dataclass\nclass Options:\n    rate: float = field(default=1)",
        "def set_up():\n    import logging\n    logging.basicConfig()",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import scipy",
        "if __name__ == '__main__':\n    print(open('x'))",
    ],
)
def test_imports_after_side_effect_free_code_are_preloaded(make_plan, statement):
    assert make_plan(f"{statement}\nimport lightning", "import pandas") == (["lightning", "pandas"], ALL)


@pytest.mark.parametrize(
    "configuration",
    [
        "import os\nos.environ['HF_HOME'] = '/cache'",
        "import logging\nlogging.basicConfig()",
        "import logging\nlogging.getLogger().setLevel(10)",
        "import warnings\nwarnings.simplefilter('error')",
        "import sys\nsys.path.insert(0, 'vendored')",
        "import json\njson.loads = None",
        "def set_up(): ...\nset_up()",
        "def hook(f): ...\n@hook\ndef g(): ...",
        "class Early:\n    process = exec('')",
        "import pyte",  # A library that is not known to be free of side effects.
        "try:\n    import scipy\nexcept ImportError:\n    pass",
        "import settings",
    ],
)
def test_imports_after_configuration_are_not_preloaded(make_plan, configuration):
    others = {"settings": "import logging\nlogging.basicConfig()"}
    assert make_plan(f"import pandas\n{configuration}\nimport lightning", "import transformers", **others) == (
        ["pandas"],
        ALL,
    )


@pytest.mark.parametrize(
    ("head", "body", "speculative_imports"),
    [
        ("import os\nos.environ['TORCH_LOGS'] = 'all'\nimport torch", "pass", ("numpy",)),
        ("from os import environ as e\ne.setdefault('OMP_NUM_THREADS', '1')", "import torch", ()),
        ("import os, torch", "os.environ.update(TORCH_COMPILE_DISABLE='1')", ALL[:2]),
        ("import os, torch", "for k in ['TORCHINDUCTOR_FREEZING']: os.environ[k] = '1'", ALL[:2]),
        ("import os, torch", "os.environ['OMP_NUM_THREADS'] = os.environ['TORCH_NCCL_X'] = '1'", ALL),
        ("import os", "os.environ.update(settings)\nimport torch", ()),
        ("from dotenv import load_dotenv\nload_dotenv()\nimport torch", "pass", ()),
        ("import torch", "from helper import tune", ALL[:2]),
    ],
)
def test_configured_library_is_not_imported_speculatively(make_plan, head, body, speculative_imports):
    assert (
        make_plan(head, body, helper="import os\ndef tune():\n    os.putenv('TORCHDYNAMO_VERBOSE', '1')")[1]
        == speculative_imports
    )


def test_user_packages_are_analyzed_in_import_order(make_plan):
    files = {
        "nets____init__": "import numpy",
        "nets__big": "from . import parts\nimport scipy",
        "nets__parts": "import pandas",
    }
    assert make_plan("from nets import big\nimport sklearn", **files)[0] == ["numpy", "pandas", "scipy", "sklearn"]


@pytest.mark.parametrize("script", ["'fit.py'", "Path(__file__).with_name('fit.py')", "'-m', 'fit'"])
def test_run_script_target_is_analyzed(make_plan, script):
    head = "from pathlib import Path\nfrom flytekitplugins.pytorch import output_folder, run_script"
    fit = "import transformers\nif __name__ == '__main__':\n    set_up()\nimport pandas"
    assert make_plan(head, f"run_script({script}, output_folder())\nimport scipy", fit=fit) == (["transformers"], ALL)


def test_unparsable_file_ends_the_analysis(make_plan):
    assert make_plan("import broken, missing, pandas", broken="def (") == ([], ALL)


@pytest.mark.parametrize(
    ("source", "expected"),
    [("import torch\ntorch.optim.SGD", ALL), ("from torch.optim import SGD", ALL), ("import torch", ALL[:2])],
)
def test_lone_rank_preloads_the_compiler_only_for_an_optimizer(tmp_path, source, expected):
    (tmp_path / "flow.py").write_text(source)
    assert plan_for_task("flow", "train", root=str(tmp_path)).without_unused_compiler().speculative_imports == expected


def test_flyte2_decorator_is_side_effect_free(make_plan):
    head = "import flyte\nenv = flyte.TaskEnvironment('a')\n@env.task(retries=1)\nasync def other(): ...\nimport torch"
    assert make_plan(head)[0] == ["torch"]
