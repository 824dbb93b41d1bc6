"""The arguments of `run_job`, as the three launchers receive them."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from ..cluster.base import ClusterEnvironment
from ..job_context import JobContext
from ..rank import library_patches
from ..report.publisher import ReportPublisher
from ..settings import Settings
from ..signals import SigtermMonitor
from ..supervisor import init_process
from ..supervisor.forkserver import ForkServer
from .entrypoint import Entrypoint


@dataclass(frozen=True)
class ProcessSetup:
    """What a pod's first process sets up before it imports any user code."""

    sigterm: SigtermMonitor = field(default_factory=SigtermMonitor)
    fork_server: ForkServer | None = None
    allows_in_process: bool = True  # Whether a lone rank may run in this process.


@dataclass(frozen=True)
class Launch:
    settings: Settings
    cluster: ClusterEnvironment
    job_context: JobContext
    entrypoint: Entrypoint
    process: ProcessSetup
    report: ReportPublisher
    cleanups: ExitStack = field(default_factory=ExitStack)  # It is closed once a failure is recorded.


def set_up_pod_process(
    settings: Settings, after_fork: Callable[[], None] = lambda: None, allows_in_process: bool = True
) -> ProcessSetup:
    """Call this in a pod's first process before it imports any user code.

    If the pod may run its only rank in-process, this forks and returns in the child, after calling `after_fork`.
    """
    may_run_in_process = (
        allows_in_process
        and settings.max_nodes == 1
        and settings.nproc_per_node in (1, "auto")
        and not settings.needs_child_process
    )
    if may_run_in_process and sys.platform == "linux":
        sigterm = SigtermMonitor(sigterm_pipe=init_process.fork_under_init())
        library_patches.reset_fsspec_thread()
        after_fork()
    else:
        sigterm = SigtermMonitor()
    # A fork inherits this interpreter's hash seed and output buffering, so they must be what the ranks need.
    can_fork = os.environ.get("PYTHONHASHSEED") and getattr(sys.stdout, "write_through", False)
    may_need_children = not (may_run_in_process and settings.nproc_per_node == 1)
    fork_server = ForkServer.fork_from_this_process() if can_fork and may_need_children else None
    sigterm.record_permanently()  # From here on, a preempted pod can write its error file.
    return ProcessSetup(sigterm, fork_server, allows_in_process)
