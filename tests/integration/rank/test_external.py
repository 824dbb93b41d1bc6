"""Local calls under real torchrun and real srun."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import network_hosts
import pytest
from programs import find_free_port, run_command, wait_until
from terminal import Terminal

pytest.importorskip("flytekit")

SCRIPT = """
import json, os, sys
import torch, torch.distributed as dist
from flytekitplugins.pytorch import get_world
from flytekitplugins.pytorch import process_group
from tasks import basics, common, faults

def print_line(*values):
    os.write(1, f"{get_world().rank}: {' '.join(map(str, values))}\\n".encode())

with process_group() as world:
    print_line("outside", dist.get_world_size(), world.shape)
for _ in range(2):
    ranks = json.loads(common.with_topology(basics.describe_ranks, "1x2")())
    print_line("inside", [rank["group"] for rank in ranks], ranks[get_world().rank]["pid"] == os.getpid())
print_line("large", common.with_topology(basics.repeat_own_rank, "1x2")(times=20_000_000) == "0" * 20_000_000)
try:
    common.with_topology(basics.describe_ranks, "2x2")()
except ValueError as error:
    print_line(" ".join(str(error).split()[5:]))
for rank in (0, 1):
    try:
        common.with_topology(faults.inject_fault, "1x2")(fault="raise", rank=rank, peers="return")
    except Exception as error:
        print_line("failed", "the root cause" in str(error))
    with process_group():
        dist.barrier()
"""


def check_launcher(tmp_path, *launcher, **env):
    (tmp_path / "script.py").write_text(SCRIPT)
    lines = run_command(*launcher, tmp_path / "script.py", cwd=tmp_path, **env).stdout.splitlines()
    for rank in (0, 1):
        assert f"{rank}: outside 2 1x2" in lines
        assert lines.count(f"{rank}: inside [[0, 2], [1, 2]] True") == 2
        assert f"{rank}: large True" in lines
        assert lines.count(f"{rank}: failed True") == 2
    assert sum("world of 1x2" in line and "shape is 2x2" in line for line in lines) == 2


def test_tasks_run_under_torchrun(tmp_path):
    check_launcher(
        tmp_path, "torchrun", "--nproc-per-node=2", "--master-addr=localhost", f"--master-port={find_free_port()}"
    )


@pytest.mark.skipif(bool(network_hosts.get_skip_reason()), reason=str(network_hosts.get_skip_reason()))
@pytest.mark.thorough
def test_unreachable_value_raises_on_the_other_machine(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "script.py").write_text(
        "import torch\nfrom tasks import basics, common\n"
        "try:\n    print('got', common.with_topology(basics.add_in_place, '2x1')(values=torch.zeros(1)))\n"
        "except Exception as error:\n    print(error)"
    )
    private_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$TMPDIR" && exec "$@"', "sh"]
    torchrun = ["torchrun", "--nnodes=2", "--master-addr=localhost", f"--master-port={find_free_port()}"]
    options = {"cwd": tmp_path, "TMPDIR": str(tmp_path / "tmp")}
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(
            lambda i: run_command(*private_disk, *torchrun, f"--node-rank={i}", "script.py", **options), (0, 1)
        )
    assert "got tensor([1.])" in first.stdout
    assert "got tensor" not in second.stdout
    assert "Set TMPDIR to one that all machines share" in second.stdout


@pytest.fixture
def slurm():
    """A cluster of this one machine, on loopback."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "srun"))):
        pytest.skip("needs root, slurm-wlm and munge")
    with tempfile.TemporaryDirectory() as name:
        directory, host = Path(name), socket.gethostname().partition(".")[0]
        (directory / "key").write_bytes(os.urandom(128))
        (directory / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmUser={getpass.getuser()}\n"
            f"SlurmctldPort={find_free_port()}\nSlurmdPort={find_free_port()}\nAuthInfo=socket={directory}/munge\n"
            f"StateSaveLocation={directory}\nSlurmdSpoolDir={directory}\n"
            f"SlurmctldPidFile={directory}/ctld.pid\nSlurmdPidFile={directory}/d.pid\n"
            "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\nSlurmdParameters=config_overrides\n"
            f"NodeName={host} NodeAddr=127.0.0.1 CPUs=2\nPartitionName=all Nodes=ALL Default=YES\n"
        )
        env = {"SLURM_CONF": str(directory / "slurm.conf")}
        files = [
            f"--{o}={directory}/{f}"
            for o, f in (("socket", "munge"), ("key-file", "key"), ("pid-file", "m.pid"), ("seed-file", "seed"))
        ]
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
        try:
            wait_until((directory / "munge").exists, "munged")
            daemons += [subprocess.Popen([daemon, "-D"], env=os.environ | env) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: "idle" in run_command("sinfo", check=False, **env).stdout, "the node", 60)
            yield env
        finally:
            for daemon in reversed(daemons):
                daemon.kill()
                daemon.wait()


@pytest.mark.thorough
def test_tasks_run_under_srun(tmp_path, slurm):
    check_launcher(tmp_path, "srun", "--ntasks=2", "python", **slurm)


@pytest.mark.thorough
def test_interactive_srun_shell_is_not_a_rank(slurm, mark):
    srun = ["srun", "--ntasks=2", "--pty", "bash", "--norc"]
    terminal = Terminal(f"import os, pty; os.environ.update({slurm}); pty.spawn({srun})", mark)
    wait_until(lambda: "bash-" in terminal.text, lambda: terminal.text)
    code = "from tasks import basics, common; print('ranks:', common.with_topology(basics.count_ranks, '1x3')())"
    os.write(terminal.master_fd, f'python -c "{code}"; exit\n'.encode())
    assert "ranks: 3" in terminal.finish()
