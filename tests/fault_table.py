"""The faults of ranks and of pods. Each runs against both front ends, and the main ones also on a real cluster."""

import json
from dataclasses import dataclass, field

import pytest
from programs import TIMEOUT_SECONDS, wait_until
from tasks.shared import faults

from flytekitplugins.pytorch import JobFailedError

CAUSE_MESSAGE = "the root cause"
# The fault, what the other ranks do, the exception type in a local call, or None for the SDK's retryable one,
# whether Flyte 1 retries, and substrings of the message. Flyte 2 retries them all.
RANK_FAULTS = [
    ("raise", "collective", ValueError, False, [CAUSE_MESSAGE, "in barrier (faults.py:"]),
    ("raise", "wrap", ValueError, False, [CAUSE_MESSAGE]),
    ("raise", "return", ValueError, False, [CAUSE_MESSAGE, "had returned"]),
    ("raise", "ignore sigterm", ValueError, False, [CAUSE_MESSAGE, "in inject_fault (faults.py:"]),
    ("close first", "collective", ValueError, False, [CAUSE_MESSAGE]),
    ("cleanup", "wrap", ValueError, False, [CAUSE_MESSAGE]),
    ("endless cleanup", "collective", ValueError, False, [CAUSE_MESSAGE]),
    ("recoverable", "collective", None, True, [CAUSE_MESSAGE]),
    ("torch-like message", "hang", ValueError, False, [CAUSE_MESSAGE]),
    ("user connection error", "hang", ConnectionResetError, False, [CAUSE_MESSAGE]),
    ("sigkill", "collective", JobFailedError, True, ["SIGKILL", "memory", "last output"]),
    ("segfault", "collective", JobFailedError, True, ["SIGSEGV", "in string_at", "faults.py"]),
    ("exit 0", "return", JobFailedError, False, ["exit(0) without returning"]),
    ("hard exit 0", "hang", JobFailedError, False, ["status 0 without returning"]),
    ("hard exit 3", "collective", JobFailedError, False, ["status 3 without returning"]),
    ("base exception", "collective", faults.CustomBaseException, False, [CAUSE_MESSAGE]),
    ("unpicklable", "collective", faults.LockedError, False, [CAUSE_MESSAGE]),
    ("huge", "collective", ValueError, False, [CAUSE_MESSAGE, "its last output"]),
]
MEMORY_ADVICE = "its container was killed. This usually means that it ran out of memory"


def format_fault_id(row):
    return f"{row[0]}, peers {row[1]}"


@dataclass(frozen=True)
class Scenario:
    """Each event is an action and the indexes of its pods. It takes place once the training has started again."""

    name: str
    events: list[tuple]
    config: dict = field(default_factory=lambda: {"num_workers": 1})
    failure: str = ""  # A substring of the final error, if the execution must fail.
    is_main: bool = True  # Whether it needs only what a real cluster allows.
    is_thorough: bool = False


RESTART = {"num_workers": 1, "max_restarts": 1}
QUICK_HEARTBEAT = {"num_workers": 1, "heartbeat_timeout": 4}
SCENARIOS = [
    Scenario("each pod is evicted and deleted", [("evict", 1), ("evict", 0), ("delete", 1), ("delete", 0)]),
    Scenario("all pods are evicted", [("evict", 0, 1)], is_thorough=True),
    Scenario("five evictions", [("evict", 0)] * 5, is_thorough=True),
    Scenario("a plain pod is evicted", [("evict", 0)], {"num_workers": 0}),
    Scenario("a worker is killed", [("kill", 1)], failure=MEMORY_ADVICE),
    Scenario("the leader is killed", [("kill", 0)], failure=MEMORY_ADVICE, is_thorough=True),
    Scenario("a kill within max_restarts", [("kill", 1)], RESTART, is_thorough=True),
    Scenario("kills beyond max_restarts", [("kill", 0), ("evict", 1), ("kill", 0)], RESTART, "The job ran 3 rounds"),
    Scenario("a rank raises", [("raise", 1)], failure="raised ValueError: the root cause", is_thorough=True),
    Scenario("a suspension", [("suspend",)], is_main=False),
    Scenario("a worker's machine is lost", [("lose_machine", 1)], QUICK_HEARTBEAT, is_main=False, is_thorough=True),
    Scenario("the leader's machine is lost", [("lose_machine", 0)], QUICK_HEARTBEAT, is_main=False, is_thorough=True),
]


def parametrize_scenarios(scenarios):
    cases = [pytest.param(row, id=row.name, marks=[pytest.mark.thorough] * row.is_thorough) for row in scenarios]
    return pytest.mark.parametrize("scenario", cases)


def run_scenario(scenario, execution, filesystem, directory, timeout=TIMEOUT_SECONDS, poll_seconds=0.02):
    """`execution` runs `train_until_released(directory)` without retries. It has a method for each action.

    Its `poll` returns None until Flyte has the final result.
    """

    def read_starts():
        filesystem.invalidate_cache()
        return sorted(filesystem.glob(f"{directory}/start-*"))

    def wait_for(condition, description):
        wait_until(
            lambda: execution.poll() or condition(),
            lambda: description + execution.format_logs(),
            timeout,
            poll_seconds,
        )

    for start_count, (action, *indexes) in enumerate([*scenario.events, ("go",)], 1):
        wait_for(lambda count=start_count: len(read_starts()) >= count, f"start {start_count}")
        if action == "go" and scenario.failure:
            break
        assert not execution.poll(), f"{execution.poll()}{execution.format_logs()}"
        if action in ("go", "raise"):
            filesystem.pipe_file(f"{directory}/" + "-".join(map(str, [action, *indexes])), b"")
        else:
            getattr(execution, action)(*indexes)
    if scenario.failure:
        result = execution.poll()
        assert result and scenario.failure in result.message, f"{result}{execution.format_logs()}"
        return
    wait_for(lambda: False, "the end")
    assert execution.poll().succeeded, f"{execution.poll()}{execution.format_logs()}"
    first_steps = [json.loads(filesystem.cat_file(path)) for path in read_starts()]
    assert len(first_steps) == len(scenario.events) + 1, execution.format_logs()
    for path, next_step, (action, *_) in zip(read_starts(), first_steps[1:], scenario.events, strict=False):
        if action in ("evict", "delete", "suspend"):
            assert json.loads(filesystem.cat_file(path.replace("start-", "end-"))) + 1 == next_step
