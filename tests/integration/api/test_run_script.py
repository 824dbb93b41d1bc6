"""Existing scripts, run in the ranks of a task."""

import gzip
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from tasks import plain_python
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import JobFailedError, run_script

ARGPARSE = """
import argparse, gzip, json, os, sys
import torch, torch.distributed as dist
from sibling import NAME

parser = argparse.ArgumentParser()
for name, kind in (("data", open), ("rate", float), ("epochs", int), ("out", str)):
    parser.add_argument(name, type=kind)
options = parser.parse_args()
log = gzip.open(f"{options.out}/log-{os.environ['RANK']}", "wt")

def main():
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    script = [__name__, os.path.basename(sys.argv[0]), NAME]
    json.dump([*script, options.data.read(), options.rate, options.epochs, int(total)], log)
    return 0

if __name__ == "__main__":
    sys.exit(main())
"""
HYDRA = """
import os, sys
import hydra

@hydra.main(version_base=None, config_path="conf", config_name="run")
def main(config):
    if config.rate < 0:
        raise ValueError("a negative rate")
    open(f"{out}/rate-{os.environ['RANK']}", "w").write(f"{config.rate} {config.name}")

*sys.argv[1:], _, _, _, out = sys.argv[1:]
main()
"""
ACCELERATE = """
import sys, torch
from accelerate import Accelerator

accelerator = Accelerator()
model = accelerator.prepare(torch.nn.Linear(1, 1))
ranks = accelerator.gather(torch.tensor([accelerator.process_index]))
if accelerator.is_main_process:
    open(f"{sys.argv[-1]}/ranks", "w").write(f"{ranks.tolist()} {type(model).__name__}")
accelerator.end_training()
"""
WORKERS = """
import os, sys, torch

class Squares(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return index**2

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Squares(), sampler=range(4), num_workers=1)
    open(f"{sys.argv[-1]}/sum-{os.environ['RANK']}", "w").write(str(int(sum(loader))))
"""
FAULTY = """
import os, sys, time
import torch.distributed as dist

def load_batch():
    {}

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    load_batch()
dist.barrier()
"""


@pytest.fixture
def script(tmp_path):
    """Return a function that writes a script and returns the task inputs that run it."""

    def write(source, *arguments):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code" / "train.py").write_text(source)
        (tmp_path / "code" / "sibling.py").write_text("NAME = 'a module next to it'")
        (tmp_path / "data").write_text("rows")
        return {"command": [str(tmp_path / "code" / "train.py"), *arguments], "data": str(tmp_path / "data")}

    return write


def read_logs(directory, ranks):
    return [json.loads(gzip.decompress(Path(directory, f"log-{rank}").read_bytes())) for rank in range(ranks)]


@pytest.mark.parametrize("shape", ["1x1", "2x1"])
def test_argparse_script_runs_as_main(run_task, script, shape, monkeypatch):
    monkeypatch.delitem(sys.modules, "sibling", raising=False)
    directory, ranks = run_task(with_topology(plain_python.run_user_script, shape), **script(ARGPARSE)), int(shape[0])
    assert (
        read_logs(directory, ranks) == [["__main__", "train.py", "a module next to it", "rows", 0.5, 3, ranks]] * ranks
    )
    assert Path(directory, "after-0").exists()


def test_module_runs_twice_with_a_new_group(script, tmp_path, monkeypatch):
    inputs = script(ARGPARSE) | {"command": ["-m", "train"]}
    monkeypatch.chdir(tmp_path / "code")
    assert [log[:2] for log in read_logs(plain_python.run_user_script(**inputs, times=2), 2)] == [
        ["__main__", "train.py"]
    ] * 2


def test_loader_workers_can_import_script_classes(script):
    directory = plain_python.run_user_script(**script(WORKERS))
    assert [Path(directory, f"sum-{rank}").read_text() for rank in (0, 1)] == ["14"] * 2


def test_hydra_script_finds_its_config_and_raises_its_error(script, tmp_path):
    (tmp_path / "code" / "conf").mkdir(parents=True)
    (tmp_path / "code" / "conf" / "run.yaml").write_text("rate: 1\nname: base\n")
    run_directory = f"hydra.run.dir={tmp_path}/hydra"
    directory = plain_python.run_user_script(**script(HYDRA, run_directory, "rate=0.25"))
    assert [Path(directory, f"rate-{rank}").read_text() for rank in (0, 1)] == ["0.25 base"] * 2
    with pytest.raises(ValueError, match="a negative rate"):
        plain_python.run_user_script(**script(HYDRA, run_directory, "rate=-1"))


@pytest.mark.thorough
def test_accelerate_script_sees_all_ranks(script):
    assert (
        Path(plain_python.run_user_script(**script(ACCELERATE)), "ranks").read_text()
        == "[0, 1] DistributedDataParallel"
    )


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        ("sys.exit(3)", "train.py exited with status 3"),
        ("sys.exit('no data')", "train.py exited with status 1: no data"),
        ("raise KeyError('label')", "KeyError: 'label'"),
    ],
)
def test_script_failure_is_the_root_cause(submit, script, fault, expected_text):
    message = submit(plain_python.run_user_script, script(FAULTY.format(fault))).start().get_failure().message
    assert expected_text in message.partition("Rank 1 (node 1, pod worker-0) raised")[2].partition("\n")[0]
    assert 'train.py", line 6, in load_batch' in message
    assert "rank 0 in barrier (train.py:12)" in message


def test_stalled_script_is_located_and_crashed_script_is_restarted(script):
    inputs = script(FAULTY.format("time.sleep(1000)"))
    with pytest.raises(JobFailedError, match=r"rank 0 in barrier \(train.py:12\); rank 1 in load_batch \(train.py:6\)"):
        with_topology(plain_python.run_user_script, "2x1", stall_timeout=2)(**inputs)
    directory = with_topology(plain_python.run_user_script, "2x1", max_restarts=1)(
        **script(FAULTY.format("os._exit(1)"))
    )
    assert sorted(os.listdir(directory)) == ["after-0", "after-1"]


@pytest.mark.parametrize("shape", ["1x1", "1x2"])
def test_script_that_exits_with_zero_on_sigterm_fails_the_job(submit, script, tmp_path, shape):
    source = "import signal, sys, time\nfrom tasks.common import write_marker\n"
    source += (
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\nwrite_marker(sys.argv[1], 'ready')\ntime.sleep(1000)"
    )
    job = submit(with_topology(plain_python.run_user_script, shape), script(source, str(tmp_path))).start()
    job.wait_until(lambda: len(read_markers(tmp_path, "ready")) == int(shape[-1]), "the script")
    job.signal(0, signal.SIGTERM)
    assert "got SIGTERM" in job.get_failure().message


@pytest.mark.parametrize(
    ("arguments", "kind", "expected_text"),
    [
        (["train.py --epochs 3"], FileNotFoundError, "Pass each argument separately"),
        (["-m"], ValueError, "name of a module"),
        (["-m", "no_such_module"], ImportError, "no_such_module"),
        ([__file__, ["--epochs", 3]], ValueError, "unpacked"),
        ([__file__, None], ValueError, "strings, numbers and paths"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, kind, expected_text):
    with pytest.raises(kind, match=expected_text):
        run_script(*arguments)
