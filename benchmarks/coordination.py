"""Times the rendezvous and the job result with the real leader and followers, and ranks that return immediately."""

import os
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

from contenders import report_figures
from programs import find_free_port

from flytekitplugins.pytorch import PyTorch
from flytekitplugins.pytorch.cluster.topology import Topology
from flytekitplugins.pytorch.diagnostics.process_result import ProcessResult, ResultKind
from flytekitplugins.pytorch.flyte.config import get_settings
from flytekitplugins.pytorch.signals import SigtermMonitor
from flytekitplugins.pytorch.supervisor import loop as supervisor
from flytekitplugins.pytorch.supervisor.job import Job
from flytekitplugins.pytorch.supervisor.messages import Action, PodStatus


class InstantNode:
    progress_time = float("inf")
    wait = staticmethod(time.sleep)

    def __init__(self):
        self._status = PodStatus(str(os.getpid()), 8)

    def get_status(self):
        return self._status

    def upload_snapshots(self, paths):
        pass

    def stop_without_leader(self):
        return True

    def apply_desired_state(self, desired_state):
        if desired_state.action is Action.RUN and self._status.results is None:
            ranks = [
                ProcessResult(
                    ResultKind.RETURNED,
                    rank=desired_state.node_rank * 8 + i,
                    node=desired_state.node_rank,
                    has_rendezvoused=True,
                )
                for i in range(8)
            ]
            self._status = replace(self._status, round=desired_state.round, results=ranks)


def make_job(index):
    topology = Topology(
        8, pod_index=index, min_pod_count=POD_COUNT, pod_names=tuple(map(str, range(POD_COUNT))), port=PORT
    )
    storage = SimpleNamespace(read_failure=lambda: None, has_result=lambda **_: False, save_job_state=lambda _: None)
    return Job(get_settings(PyTorch(num_workers=POD_COUNT - 1)), topology, "run", {}, storage)


POD_COUNT, PORT = int(sys.argv[1]), find_free_port()
start_reader, start_writer = os.pipe()
cost_reader, cost_writer = os.pipe()
for index in range(1, POD_COUNT):
    if os.fork() == 0:
        os.close(start_writer)
        os.read(start_reader, 1)
        start_cpu_time = time.process_time()
        supervisor.run_follower(make_job(index), InstantNode(), SigtermMonitor())
        os.write(cost_writer, f"{time.process_time() - start_cpu_time}\n".encode())
        os._exit(0)
os.close(cost_writer)
os.close(start_writer)
start_time, start_cpu_time = time.perf_counter(), time.process_time()
assert supervisor.run_leader(make_job(0), InstantNode(), SigtermMonitor(), None, lambda *_: None)[-1].succeeded
seconds, leader = time.perf_counter() - start_time, time.process_time() - start_cpu_time
with open(cost_reader) as lines:
    followers = [float(line) for line in lines]
assert len(followers) == POD_COUNT - 1
report_figures(seconds=seconds, leader_cpu_ms=leader * 1000, cpu_ms_per_follower=sum(followers) / len(followers) * 1000)
