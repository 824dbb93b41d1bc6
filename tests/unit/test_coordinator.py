"""The real `Coordinator` and `Node`s, with fake ranks and a fake clock, under events that Hypothesis generates."""

import itertools
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from flytekitplugins.pytorch import Elastic, PyTorch, RestartPolicy, Worker
from flytekitplugins.pytorch.cluster.topology import Topology
from flytekitplugins.pytorch.diagnostics.process_result import FailureRole, ProcessResult, ResultKind
from flytekitplugins.pytorch.flyte.config import get_settings
from flytekitplugins.pytorch.supervisor import node
from flytekitplugins.pytorch.supervisor.coordinator import Coordinator
from flytekitplugins.pytorch.supervisor.job import Job
from flytekitplugins.pytorch.supervisor.job_state import JobState
from flytekitplugins.pytorch.supervisor.messages import Action, Heartbeat
from flytekitplugins.pytorch.version import VERSION

POD_COUNT = 3
CONNECTION_ERROR = "lost its connection to a peer"
NO_LAST_CALL = {"last_call_timeout": 0}
CONFIGS = [
    PyTorch(num_workers=POD_COUNT - 1),
    PyTorch(num_workers=POD_COUNT - 1, max_restarts=2, stall_timeout=60),
    PyTorch(worker=Worker(replicas=POD_COUNT - 1, restart_policy=RestartPolicy.NEVER), max_restarts=1),
    Elastic(nnodes=f"1:{POD_COUNT}", rdzv_configs=NO_LAST_CALL),
    Elastic(nnodes=f"2:{POD_COUNT}", rdzv_configs=NO_LAST_CALL),
    Elastic(nnodes=f"2:{POD_COUNT}", max_restarts=1),
]


class FakeRankGroup:
    """A `RankGroup` of one rank, which finishes only when the test calls `finish` or `advance`."""

    progress_time, elapsed_seconds, store_exit_code, metrics_json = 0.0, 0.0, None, ""

    last_round = None

    def __init__(self, cluster):
        self.cluster, self.world, self.result, self.is_stopping = cluster, None, None, False

    @property
    def is_ready(self):
        return self.world is None and not self.is_stopping

    @property
    def is_running(self):
        return self.world is not None and self.result is None

    def reset(self, is_in_round):
        self.close()
        self.world, self.result, self.is_stopping = None, None, False
        return 29500

    def close(self):
        if self.is_running:
            self.finish(ResultKind.STOPPED)

    def poll(self, timeout):
        pass

    def start(self, worlds, store_port):
        [self.world] = worlds
        self.cluster.started_ranks.append((self.world.restart_count, self.world.rank))

    def stop(self, grace_seconds):
        self.is_stopping = True

    def monitor(self):
        return [self.result] if self.result else []

    def reap(self):
        return self.result is not None or (self.is_stopping and self.world is None)

    def report_results(self, worlds):
        return [self.result or ProcessResult(ResultKind.STOPPED, rank=worlds[0].rank, node=worlds[0].node_rank)]

    def collect_stacks(self):
        return []

    def finish(self, kind, failure_role=FailureRole.NONE, summary=""):
        round_number, rank = self.world.restart_count, self.world.rank
        if kind is ResultKind.RETURNED:
            self.cluster.returned_ranks.setdefault(round_number, []).append(rank)
        else:
            self.cluster.broken_rounds.add(round_number)
        self.result = ProcessResult(kind, failure_role, summary, rank=rank, node=rank, has_rendezvoused=True)

    def advance(self, may_return):
        """Do what a real rank would do next: exit on SIGTERM, fail in a collective that lacks a peer, or return."""
        if self.is_running and self.is_stopping:
            self.finish(ResultKind.STOPPED)
        elif self.is_running and self.world.restart_count in self.cluster.broken_rounds:
            self.finish(ResultKind.RAISED, FailureRole.SECONDARY, CONNECTION_ERROR)
        elif self.is_running and may_return:
            self.finish(ResultKind.RETURNED)


NO_SNAPSHOTS = SimpleNamespace(is_uploading=False, begin_round=list, end_round=list, list_shares=dict)


class Pod:
    """One incarnation of a pod: a `Node`, and the messages in flight to and from the leader."""

    def __init__(self, cluster, index):
        self.index, self.ranks = index, FakeRankGroup(cluster)
        job = replace(cluster.job, topology=replace(cluster.job.topology, pod_index=index))
        self.node = node.Node(job, self.ranks, NO_SNAPSHOTS, cluster.pod_uids.get(index, "first"))
        self.inbox, self.outbox = deque(), deque()
        self.is_alive, self.is_partitioned, self.idle_seconds = True, False, 0

    def receive(self, desired_state):
        if desired_state.incarnation == self.node.get_status().incarnation:
            self.node.apply_desired_state(desired_state)
            self.is_alive &= desired_state.action is not Action.EXIT

    def advance(self, may_return):
        self.ranks.advance(may_return)
        self.node.wait(0)


class Cluster:
    def __init__(self, config):
        self.settings, self.now, self.machine_numbers = get_settings(config), 1000.0, itertools.count()
        topology = Topology(1, min_pod_count=self.settings.min_nodes, pod_names=tuple(map(str, range(POD_COUNT))))
        storage = SimpleNamespace(
            read_failure=lambda is_poll: None,
            read_checkpoint=lambda: self.checkpoint,
            has_output=lambda: False,
            upload_node_outputs=lambda *_: None,
        )
        self.job, self.job_state, self.pod_uids = Job(self.settings, topology, "run", {}, storage), None, {}
        self.checkpoint, self.is_suspended = "", False
        self.pods, self.dead_pods, self.started_ranks = {}, [], []
        self.returned_ranks, self.broken_rounds = {}, set()
        self.start_pod(0)

    def start_pod(self, index, is_replaced=False):
        """Start the pod's next incarnation: a restarted container, or with `is_replaced` a new pod."""
        self.kill_pod(index)
        if is_replaced:
            self.pod_uids[index] = f"machine {next(self.machine_numbers)}"
        self.pods[index] = Pod(self, index)
        if index == 0:
            pod_uid = self.pods[0].node.get_status().pod_uid
            self.coordinator = Coordinator(self.job, self.now, pod_uid, self.job_state)
            self.heartbeats, self.dead_pods = {}, []
            for pod in self.pods.values():
                pod.inbox.clear()
                pod.node.stop_without_leader()
                pod.advance(may_return=False)
            self.step()

    def suspend_and_resume(self):
        for pod in self.pods.values():
            pod.node.terminate()
        self.is_suspended = True
        self.run_steps(may_return=False, step_count=3)
        self.is_suspended, has_result = False, self.coordinator.is_finished and not self.coordinator.is_handed_over
        if has_result and self.coordinator.rounds[-1].succeeded:
            return
        if not has_result or self.coordinator.rounds[-1].cause.kind is ResultKind.TERMINATED:
            for index in range(POD_COUNT):
                self.kill_pod(index)
            for index in range(POD_COUNT):
                self.start_pod(index, is_replaced=True)

    def kill_pod(self, index):
        if pod := self.pods.pop(index, None):
            pod.ranks.close()
            self.dead_pods.append(pod)

    def deliver_heartbeat(self, pod):
        """Deliver the pod's oldest message in flight to the leader."""
        if pod.outbox:
            self.heartbeats[pod.index] = Heartbeat(pod.outbox.popleft(), self.now, self.now - pod.idle_seconds)

    def step(self, seconds=0.1, delayed_pods=(), idle_seconds=0):
        """Run one iteration of every supervisor's loop. The messages of `delayed_pods` stay in flight."""
        self.now += seconds
        for pod in self.pods.values():
            pod.idle_seconds = idle_seconds
            if pod.is_alive:
                pod.node.wait(0)
                pod.outbox.append(pod.node.get_status())
            while pod.outbox and not pod.is_partitioned and pod.index not in delayed_pods:
                self.deliver_heartbeat(pod)
        if self.coordinator.is_finished:
            return
        self.coordinator.step(self.heartbeats, self.now)
        self.job_state = JobState.from_json(self.coordinator.job_state.to_json())
        for index, pod in self.pods.items():
            if index in self.heartbeats:
                pod.inbox.append(self.coordinator.get_desired_state(index, self.heartbeats[index].status))
            while pod.inbox and pod.is_alive and not pod.is_partitioned and index not in delayed_pods:
                pod.receive(pod.inbox.popleft())
        if self.coordinator.is_handed_over and not self.is_suspended:
            self.start_pod(0, is_replaced=True)

    def run_steps(self, may_return, step_count=5, seconds=0.1):
        for _ in range(step_count):
            for pod in self.pods.values():
                pod.advance(may_return)
            self.step(seconds)


def start_cluster(config, followers=(1, 2)):
    cluster = Cluster(config)
    for index in followers:
        cluster.start_pod(index)
    cluster.run_steps(may_return=False)
    return cluster


follower_indexes, pod_indexes = st.integers(1, POD_COUNT - 1), st.integers(0, POD_COUNT - 1)


class Membership(RuleBasedStateMachine):
    @initialize(config=st.sampled_from(CONFIGS), followers=st.sampled_from([(1, 2), (1,), ()]))
    def start(self, config, followers):
        # A user fault is one that may count against `max_restarts`, such as a crash or a stall.
        self.cluster, self.fault_count, self.user_fault_count = start_cluster(config, followers), 0, 0

    def get_pod(self, index):
        """Return the pod, or a detached one if it is not running."""
        return self.cluster.pods.get(index) or Pod(self.cluster, index)

    @rule(index=pod_indexes, is_replaced=st.booleans())
    def start_restart_or_replace_pod(self, index, is_replaced):
        if not self.cluster.coordinator.is_finished:
            self.fault_count += index in self.cluster.pods
            self.user_fault_count += not is_replaced
            self.cluster.start_pod(index, is_replaced)

    @rule()
    def suspend_and_resume_job(self):
        if not self.cluster.coordinator.is_finished:
            self.fault_count += 1
            self.cluster.suspend_and_resume()

    @rule(index=follower_indexes)
    def kill_pod(self, index):
        self.fault_count += 1
        self.cluster.kill_pod(index)

    @rule(index=follower_indexes)
    def toggle_network_partition(self, index):
        self.fault_count += 1
        self.get_pod(index).is_partitioned ^= True

    @rule(index=pod_indexes)
    def send_sigterm(self, index):
        self.fault_count += 1
        self.get_pod(index).node.terminate()

    @rule(index=pod_indexes)
    def fail_rank(self, index):
        ranks = self.get_pod(index).ranks
        if ranks.is_running:
            self.fault_count += 1
            self.user_fault_count += 1
            ranks.finish(ResultKind.RAISED, FailureRole.ROOT_CAUSE, "failed")

    @rule(index=pod_indexes, may_return=st.booleans())
    def advance_rank(self, index, may_return):
        self.get_pod(index).advance(may_return)

    @rule()
    def deliver_heartbeats_of_dead_pods(self):
        for pod in self.cluster.dead_pods:
            self.cluster.deliver_heartbeat(pod)

    @rule(
        seconds=st.sampled_from([0.1, 0.1, 6, 31]),
        delayed_pods=st.sets(follower_indexes),
        idle_seconds=st.sampled_from([0, 0, 100]),
    )
    def advance_clock(self, seconds, delayed_pods, idle_seconds):
        self.fault_count += bool(delayed_pods and seconds > 0.1) + bool(idle_seconds)
        self.user_fault_count += bool(idle_seconds)
        self.cluster.step(seconds, delayed_pods, idle_seconds)

    @rule(index=follower_indexes, delayed_pods=st.sets(follower_indexes, min_size=1))
    def join_pod_while_messages_are_delayed(self, index, delayed_pods):
        if index not in self.cluster.pods:
            self.cluster.start_pod(index, is_replaced=True)
            for indexes in (delayed_pods - {index}, delayed_pods):
                self.cluster.step(delayed_pods=indexes)
                for pod in self.cluster.pods.values():
                    pod.advance(may_return=False)

    @rule()
    def run_without_faults(self):
        self.cluster.run_steps(may_return=False)

    @invariant()
    def check_success_needs_every_rank_of_the_last_round(self):
        rounds = self.cluster.coordinator.rounds
        assert not any(round.succeeded for round in rounds[:-1])
        if rounds and rounds[-1].succeeded:
            node_count = int(rounds[-1].world_shape.partition("x")[0])
            assert self.cluster.coordinator.is_finished
            assert node_count >= self.cluster.settings.min_nodes
            assert sorted(self.cluster.returned_ranks[len(rounds) - 1]) == list(range(node_count))

    @invariant()
    def check_secondary_error_is_never_the_root_cause(self):
        causes = [round.cause for round in self.cluster.coordinator.rounds if round.cause]
        assert CONNECTION_ERROR not in [cause.summary for cause in causes]
        assert self.fault_count or all(cause.kind is ResultKind.NOT_STARTED for cause in causes)

    @invariant()
    def check_restarts_are_bounded(self):
        cause_kinds = [round.cause.kind for round in self.cluster.coordinator.rounds if round.cause]
        assert cause_kinds.count(ResultKind.RAISED) <= self.cluster.settings.max_restarts + 1

    @invariant()
    def check_cluster_faults_cost_neither_restarts_nor_retries(self):
        coordinator = self.cluster.coordinator
        cause = coordinator.rounds[-1].cause if coordinator.is_finished else None
        assert self.user_fault_count or coordinator.job_state.restart_counts.restarts == 0
        assert self.user_fault_count or not cause or cause.is_system_error or cause.kind is ResultKind.NOT_STARTED

    @invariant()
    def check_round_numbers_are_never_reused(self):
        assert len(self.cluster.started_ranks) == len(set(self.cluster.started_ranks))

    def teardown(self):
        """Every job ends once the faults stop, and a failed one has a root cause."""
        if not hasattr(self, "cluster"):
            return
        self.cluster.run_steps(may_return=True, step_count=10)
        for _ in range(150):
            if not self.cluster.coordinator.is_finished:
                self.cluster.run_steps(may_return=True, step_count=1, seconds=25)
        last_round = self.cluster.coordinator.rounds[-1]
        assert self.cluster.coordinator.is_finished
        assert last_round.succeeded or last_round.cause
        self.check_success_needs_every_rank_of_the_last_round()
        self.check_secondary_error_is_never_the_root_cause()


TestMembership = Membership.TestCase
TestMembership.settings = settings(max_examples=400, stateful_step_count=25)


def test_joining_pod_causes_an_uncounted_restart_despite_connection_errors():
    cluster = start_cluster(Elastic(nnodes="2:3", rdzv_configs=NO_LAST_CALL), followers=[1])
    cluster.start_pod(2)
    cluster.step(delayed_pods={1})
    for index in (0, 1):
        cluster.pods[index].advance(may_return=False)
    assert cluster.pods[1].node.get_status().failure_role is FailureRole.SECONDARY
    cluster.run_steps(may_return=True, step_count=8)
    rounds = [(round.world_shape, round.cause, round.succeeded) for round in cluster.coordinator.rounds]
    assert rounds == [("2x1", None, False), ("3x1", None, True)]


def test_unresponsive_pod_is_lost_only_after_heartbeat_timeout():
    cluster = start_cluster(PyTorch(num_workers=2, heartbeat_timeout=30))
    cluster.pods[2].is_partitioned = True
    cluster.run_steps(may_return=False, step_count=29, seconds=1)
    assert not cluster.pods[0].ranks.is_stopping
    cluster.run_steps(may_return=False, step_count=4, seconds=1)
    [cause] = [round.cause for round in cluster.coordinator.rounds]
    assert (cause.kind, cause.pod, cause.retryable) == (ResultKind.LOST, "2", True)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_returning_pod_is_classified_as_crashed_or_replaced(is_replaced):
    cluster = start_cluster(PyTorch(num_workers=2))
    cluster.kill_pod(2)
    cluster.run_steps(may_return=False, step_count=60, seconds=1)
    cluster.start_pod(2, is_replaced)
    cluster.run_steps(may_return=True)
    last_round = cluster.coordinator.rounds[-1]
    if is_replaced:
        assert last_round.succeeded
    else:
        assert "out of memory" in last_round.cause.summary
        assert not last_round.cause.is_system_error


def test_unresponsive_pod_is_a_system_error_within_three_minutes():
    cluster = start_cluster(PyTorch(num_workers=2))
    cluster.kill_pod(2)
    cluster.run_steps(may_return=False, step_count=180, seconds=1)
    cause = cluster.coordinator.rounds[-1].cause
    assert cluster.coordinator.is_finished
    assert cause.is_system_error
    assert "Pod 2 was lost" in cause.summary


@pytest.mark.parametrize(
    ("config", "pod_index", "is_replaced", "round_count"),
    [
        (PyTorch(num_workers=2), 1, True, 4),
        (PyTorch(num_workers=2), 0, True, 4),
        (PyTorch(num_workers=2, max_restarts=5), 0, False, 6),
        (Elastic(nnodes="2:3"), 1, True, 101),
        (Elastic(nnodes="2:3", max_restarts=1), 1, False, 5),
        (Elastic(nnodes="2:3"), 0, False, 1),
    ],
)
def test_repeated_pod_loss_ends_the_job(config, pod_index, is_replaced, round_count):
    cluster = start_cluster(config)
    while not cluster.coordinator.is_finished:
        cluster.start_pod(pod_index, is_replaced)
        cluster.run_steps(may_return=False, step_count=8)
    rounds = cluster.coordinator.rounds
    assert (len(rounds), rounds[-1].cause.is_system_error) == (round_count, is_replaced)


@pytest.mark.parametrize("config", [PyTorch(num_workers=2), Elastic(nnodes=3)])
@pytest.mark.parametrize("pod_index", [0, 1])
@pytest.mark.parametrize("makes_progress", [False, True])
def test_evictions_end_only_a_job_without_progress(config, pod_index, makes_progress):
    cluster = start_cluster(config)
    for number in range(20):
        if not cluster.coordinator.is_finished:
            cluster.checkpoint = f"step {number}" * makes_progress
            cluster.pods[pod_index].node.terminate()
            cluster.run_steps(may_return=False)
            if pod_index and not cluster.coordinator.is_finished:
                cluster.start_pod(pod_index, is_replaced=True)
            cluster.run_steps(may_return=False)
    cluster.run_steps(may_return=True)
    rounds = cluster.coordinator.rounds
    assert (len(rounds), rounds[-1].succeeded) == ((21, True) if makes_progress else (4, False))
    assert all(round.cause.is_system_error for round in rounds if not round.succeeded)


def test_suspensions_are_unlimited():
    cluster = start_cluster(PyTorch(num_workers=2))
    for _ in range(10):
        cluster.suspend_and_resume()
        cluster.run_steps(may_return=False)
    cluster.run_steps(may_return=True)
    assert [round.succeeded for round in cluster.coordinator.rounds] == [False] * 10 + [True]


def test_version_mismatch_names_both_versions(monkeypatch):
    cluster = Cluster(PyTorch(num_workers=2))
    cluster.start_pod(1)
    monkeypatch.setattr(node, "VERSION", "9.9")
    cluster.start_pod(2)
    cluster.step()
    assert f"2 has 9.9, 0 has {VERSION}" in cluster.coordinator.rounds[-1].cause.summary
