"""What the fakes of both backends share: a pod is a process with its own directory and log."""

import signal
import time
from dataclasses import dataclass, field
from types import MappingProxyType

from programs import kill_marked_processes, wait_until


class Loopback:
    """All pods share this machine's network."""

    def get_address(self, pod):
        return "localhost"

    def get_wrapper(self, pod):
        """Return the command prefix that puts the pod into its namespaces."""
        return []


class PrivateDisks(Loopback):
    """Each pod has a private /mnt. Give the job `ENV`, so that it is the pods' temporary directory."""

    ENV = MappingProxyType({"TMPDIR": "/mnt"})

    def get_wrapper(self, pod):
        return ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /mnt && exec "$@"', "sh"]


@dataclass
class AttemptResult:
    """What Flyte records for an attempt."""

    succeeded: bool
    message: str = ""
    retryable: bool = False
    code: str = ""
    job_failed: bool = False  # A pod failed, so propeller read no files.
    is_system_error: bool = False  # A system error does not count against `retries`.
    literals: object = field(default=None, repr=False)


class PodGroup:
    """A subclass has `_reconcile`, which runs its controllers once and returns a true value when they have ended."""

    def read_log(self, index):
        return (self.directory / f"pod{index}" / "log").read_text(errors="replace")

    def format_logs(self):
        return "".join(f"\n--- {self.pods[index]}\n{self.read_log(index)[-6000:]}" for index in sorted(self.processes))

    def wait_until(self, condition, description):
        return wait_until(condition, lambda: description + self.format_logs())

    def run_until(self, condition, description):
        """Like `wait_until`, but the operator runs meanwhile. Fail if the job ends first."""
        self.wait_until(lambda: condition() or self._reconcile(), description)
        assert condition(), f"The job ended before {description}{self.format_logs()}"

    def signal(self, index, number=signal.SIGTERM):
        self.processes[index].send_signal(number)

    def kill(self, index):
        """Kill all processes of the pod at once."""
        kill_marked_processes(f"{self.name}/{index}/")

    def _poll_exit_codes(self):
        for index, deadline in self.terminating.items():
            if time.monotonic() > deadline:
                self.kill(index)
        return {index: process.poll() for index, process in self.processes.items()}

    def list_result_files(self):
        self.files.invalidate_cache()
        return sorted(path.rpartition("/")[2] for path in self.files.glob(f"{self.outputs}/*"))

    def read(self, name):
        return self.files.cat_file(f"{self.outputs}/{name}")

    def close(self):
        kill_marked_processes(f"{self.name}/")
        for process in self.processes.values():
            process.wait()
