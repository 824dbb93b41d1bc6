"""Injects faults into each contender's training, which saves to `slow_store.py`.

The arguments are "rank", "pod" or "share", the state's megabytes, and optionally the contenders' names.
"""

import itertools
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from contenders import report_figures
from programs import BIN, MARK, find_free_port, kill_marked_processes, wait_until
from slow_store import URL, run_slow_store

MEASURE, MEGABYTES, NAMES = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
# The lengths differ, so that the faults fall at different points between two saves.
SECONDS_BEFORE_FAULTS = [seconds * max(1, MEGABYTES / 1000) for seconds in (17.3, 12.1, 14.7)]
MINUTES = int(os.environ.get("BENCH_MINUTES", 10))
LAUNCH = ["--nproc-per-node=2", "--max-restarts=100", "--monitor-interval=0.1"]
RENDEZVOUS = ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{find_free_port()}"]
COMMANDS = {
    "this plugin": ["python", "fault_flow.py"],
    "torchrun": ["torchrun", *LAUNCH, *RENDEZVOUS, "fault_training.py"],
    "ft_launcher": ["ft_launcher", *LAUNCH, *RENDEZVOUS, "--ignore-missing-fault-tol-cfg", "fault_training.py"],
    "Ray Train": ["python", "fault_training.py"],
    **(
        {}
        if MEASURE == "pod"
        else {"DLRover": ["python", "dlrover_run.py", "--standalone", *LAUNCH, "fault_training.py", "dlrover"]}
    ),
}
COMMANDS = {
    name: command for name, command in COMMANDS.items() if (BIN / command[0]).exists() and name in (NAMES or COMMANDS)
}


class Training(ExitStack):
    def __init__(self, name):
        super().__init__()
        self.directory, self._command = Path(tempfile.mkdtemp()), COMMANDS[name]
        self.callback(shutil.rmtree, self.directory, ignore_errors=True)
        (self.directory / "steps").touch()
        env = {"BENCH_DIRECTORY": str(self.directory), "BENCH_MEGABYTES": str(MEGABYTES), MARK: f"{self.directory}/"}
        env |= {"BENCH_STORE_URL": f"{URL}/run", "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/tmp"}
        # Without the first, torchrun's second round finds the first one's addresses.
        env |= {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "OMP_NUM_THREADS": "1",
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }
        self._env = os.environ | env | self.enter_context(run_slow_store())
        self.callback(kill_marked_processes, f"{self.directory}/")

    def start(self):
        self._process = subprocess.Popen([BIN / self._command[0], *self._command[1:]], env=self._env)

    def read_steps(self):
        assert self._process.poll() is None, "The contender has exited."
        lines = (self.directory / "steps").read_text().split("\n")[:-1]
        return [(int(step), float(timestamp)) for step, timestamp in map(str.split, lines)]

    def wait_for_step(self, step):
        """Return the time at which it has finished."""
        return wait_until(lambda: next((t for s, t in self.read_steps() if s == step), 0), f"step {step}", 400)

    def inject_fault(self):
        if MEASURE == "pod":
            kill_marked_processes(f"{self.directory}/")
            self.start()
        else:
            os.kill(int((self.directory / "pid-1").read_text()), signal.SIGKILL)


def measure_time_lost(training):
    """Return the mean time from a fault until the interrupted step has finished, including repeated steps."""
    losses = []
    for seconds in SECONDS_BEFORE_FAULTS:
        time.sleep(seconds)
        fault_time = time.time()
        training.inject_fault()
        time.sleep(0.2)
        losses.append(training.wait_for_step(max(training.read_steps())[0] + 1) - fault_time)
    print("seconds lost:", losses, flush=True)
    return statistics.mean(losses)


def measure_useful_share(training):
    first, start_time = training.read_steps()[-1]
    for minute in range(MINUTES):
        time.sleep(start_time + 60 * minute + 30 - time.time())
        training.inject_fault()
    time.sleep(start_time + 60 * MINUTES - time.time())
    steps = training.read_steps()
    step_time = statistics.median(later[1] - earlier[1] for earlier, later in itertools.pairwise(steps))
    return 100 * (steps[-1][0] - first) * step_time / (steps[-1][1] - start_time)


def measure(name):
    with Training(name) as training:
        training.start()
        training.wait_for_step(1)
        return measure_useful_share(training) if MEASURE == "share" else measure_time_lost(training)


report_figures(**{"useful, %" if MEASURE == "share" else "seconds lost": {name: measure(name) for name in COMMANDS}})
