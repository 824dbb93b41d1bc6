"""Preloading never changes what a program does."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from programs import TESTS, find_free_port, run_command
from tasks import plain_python

pytestmark = pytest.mark.real_processes
DISABLE = {"TORCH_COMPILE_DISABLE": "1"}
TAIL = """
import json, os
from flytekit import task
from flytekitplugins.pytorch import PyTorch

@task(task_config=PyTorch(nproc_per_node=2))
def train() -> None:
    with open(f"seen-{os.environ['RANK']}", "w") as file:
        json.dump(observe(), file)

if __name__ == "__main__":
    train.task_function() if "RANK" in os.environ else train()
"""
ABOVE_THE_IMPORTS = """
import logging, os
RANK = os.environ.get("RANK")
os.environ["TORCH_LOGS"] = "+distributed" if RANK == "1" else "fsdp"
os.environ["HF_HOME"] = f"/cache/{RANK}"
os.environ.setdefault("TRITON_CACHE_DIR", f"/triton/{RANK}")
import torch
from huggingface_hub import constants

def observe():
    return [logging.getLogger("torch.distributed").level, constants.HF_HOME, os.environ["TRITON_CACHE_DIR"]]
"""
IN_THE_FUNCTION = """
import logging, os, pickle, sys
import torch
os.environ.setdefault("OWN_CACHE", f"cache-{os.environ.get('RANK')}")

class Net(torch.nn.Module): ...

def observe():
    loaded = [name in sys.modules for name in ("torch._dynamo", "transformers")]
    os.environ.update(TORCH_COMPILE_DISABLE="1", TORCHINDUCTOR_MAX_AUTOTUNE="1")
    from torch._inductor import config
    names = [__name__, logging.getLogger(__name__).name, b"__main__" in pickle.dumps(Net())]
    compiler = [torch._dynamo.config.disable, config.max_autotune]
    return [loaded, os.environ["OWN_CACHE"], *compiler, names, list(set("abcdefgh"))]
"""
WITH_FRAMEWORKS = """
import logging, os
RANK = os.environ.get("RANK")
os.environ["TRANSFORMERS_VERBOSITY"] = "info" if RANK == "0" else "error"
logging.basicConfig(filename=f"log-{RANK}", level=logging.INFO)
import lightning, transformers

def observe():
    logging.getLogger("lightning.pytorch.trainer").warning("MARK")
    return [transformers.logging.get_verbosity(), "MARK" in open(f"log-{RANK}").read()]
"""
NOTHING_UNTIL_THE_FUNCTION = """
import os, sys

def observe():
    loaded = ["torch" in sys.modules]
    import torch
    loaded += ["torch._dynamo" in sys.modules, "TORCHINDUCTOR_CACHE_DIR" in os.environ]
    torch.optim.SGD([torch.ones(1)])
    return [loaded, "TORCHINDUCTOR_CACHE_DIR" in os.environ, type(torch.__spec__.loader).__name__]
"""


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        pytest.param(
            ABOVE_THE_IMPORTS, [10, "/cache/1", "/triton/1"], id="above the imports", marks=pytest.mark.thorough
        ),
        pytest.param(IN_THE_FUNCTION, [[False, False], "cache-1", True, True], id="in the function"),
        pytest.param(WITH_FRAMEWORKS, [40, True], id="with frameworks", marks=pytest.mark.thorough),
        pytest.param(NOTHING_UNTIL_THE_FUNCTION, [[False] * 3, True], id="late imports", marks=pytest.mark.thorough),
    ],
)
def test_program_observes_the_same_state_as_under_torchrun(tmp_path, monkeypatch, program, expected):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")

    def observe_with(name, *command, **env):
        (tmp_path / name).mkdir()
        (tmp_path / name / "program.py").write_text(program + TAIL)
        run_command(*command, "program.py", cwd=tmp_path / name, **env)
        return [json.loads((tmp_path / name / f"seen-{rank}").read_text()) for rank in (0, 1)]

    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=localhost", f"--master-port={find_free_port()}"]
    with ThreadPoolExecutor() as pool:
        reference = pool.submit(observe_with, "torchrun", *torchrun, PYTHONHASHSEED="0")
        actual = observe_with("plugin", "python")
    assert actual == reference.result()
    assert actual[1][: len(expected)] == expected


def test_speculative_import_is_hidden_until_imported():
    assert tuple(plain_python.compile_with_env(before={}, after=DISABLE)) == (False, True)


def test_late_hidden_configuration_fails_with_advice():
    with pytest.raises(RuntimeError, match=r"TORCH_COMPILE_DISABLE was set while .* Move it to the top"):
        plain_python.compile_with_env(before=DISABLE, after={})


@pytest.mark.thorough
def test_hidden_configuration_on_import_reexecutes_the_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set-up-on-import").touch()
    assert tuple(plain_python.compile_with_env(before={}, after={})) == (False, False)


def test_pod_supervisor_imports_neither_torch_nor_user_module(submit, tmp_path, monkeypatch):
    (tmp_path / "per_rank.py").write_text(
        "import os\nimport torch\nfrom flytekit import task\nfrom flytekitplugins.pytorch import PyTorch\n"
        "from tasks.plain_python import describe_supervisor\n"
        "os.environ.setdefault('CACHE', f\"cache-{os.environ.get('RANK')}\")\n"
        "@task(task_config=PyTorch(nproc_per_node=2))\n"
        "def inspect_pod() -> tuple[str, str]:\n    return os.environ['CACHE'], describe_supervisor.task_function()\n"
    )
    monkeypatch.setenv("CACHE", "")  # Undone below, once this process has imported the module.
    monkeypatch.syspath_prepend(tmp_path)
    job = submit(__import__("per_rank").inspect_pod, env={"PYTHONPATH": f"{tmp_path}:{TESTS}"})
    monkeypatch.delenv("CACHE")
    cache, first = job.start().get_outputs()
    assert (cache, json.loads(first)) == ("cache-0", {"has torch": False, "forked the server": True})
