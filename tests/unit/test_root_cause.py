import itertools
from dataclasses import replace

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from tasks.shared.faults import raise_store_timeout

from flytekitplugins.pytorch.diagnostics.classification import find_root_cause_exception
from flytekitplugins.pytorch.diagnostics.process_result import FailureRole, ProcessResult, ResultKind, truncate_text
from flytekitplugins.pytorch.diagnostics.root_cause import MAX_MESSAGE_BYTES, Round, format_failure_message
from flytekitplugins.pytorch.diagnostics.stacks import StackLocation, format_rank_ranges

GLOO = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.1]:4000"


def chain_exceptions(*errors):
    for outer, inner in itertools.pairwise(errors):
        outer.__context__ = inner
    return errors[0]


@pytest.mark.parametrize(
    ("error", "reported", "failure_role"),
    [
        (RuntimeError(GLOO), RuntimeError, FailureRole.SECONDARY),
        (
            dist.DistBackendError("NCCL communicator was aborted on rank 2"),
            dist.DistBackendError,
            FailureRole.SECONDARY,
        ),
        (dist.DistNetworkError("Failed to recv, got 0 bytes"), dist.DistNetworkError, FailureRole.SECONDARY),
        (chain_exceptions(KeyError("wrapped"), RuntimeError(GLOO)), KeyError, FailureRole.SECONDARY),
        (chain_exceptions(RuntimeError(GLOO), ValueError("interrupted")), ValueError, FailureRole.POSSIBLE_CAUSE),
        (ConnectionResetError(104, "Connection reset by peer"), ConnectionResetError, FailureRole.ROOT_CAUSE),
        (
            dist.DistBackendError("NCCL error: Cuda failure 'out of memory'"),
            dist.DistBackendError,
            FailureRole.ROOT_CAUSE,
        ),
    ],
)
def test_secondary_errors_are_distinguished_from_root_causes(error, reported, failure_role):
    actual, actual_role = find_root_cause_exception(error)
    assert (type(actual), actual_role) == (reported, failure_role)


def capture_exception(function):
    try:
        function()
    except Exception as error:
        return error


def raise_user_error(kind):
    raise kind("NCCL_TIMEOUT must be a number, or gloo has timed out")


@pytest.mark.parametrize("kind", [ValueError, RuntimeError, TimeoutError])
def test_user_error_text_does_not_make_an_error_secondary(kind):
    assert find_root_cause_exception(capture_exception(lambda: raise_user_error(kind)))[1] is FailureRole.ROOT_CAUSE


def time_out_in_except():
    try:
        {}["cache"]
    except KeyError:
        raise_store_timeout()


def time_out_in_finally():
    try:
        {}["cache"]
    finally:
        raise_store_timeout()


def time_out_before_reraise():
    try:
        {}["cache"]
    except KeyError:
        raise_store_timeout()
        raise


def time_out_in_nested_finally():
    try:
        int("")
    except ValueError:
        time_out_in_finally()


@pytest.mark.parametrize(
    ("function", "reported", "failure_role"),
    [
        (time_out_in_except, dist.DistStoreError, FailureRole.SECONDARY),
        (time_out_in_finally, KeyError, FailureRole.POSSIBLE_CAUSE),
        (time_out_before_reraise, KeyError, FailureRole.POSSIBLE_CAUSE),
        (time_out_in_nested_finally, KeyError, FailureRole.POSSIBLE_CAUSE),
    ],
)
def test_interrupted_exception_is_a_possible_cause_unless_handled(function, reported, failure_role):
    actual, actual_role = find_root_cause_exception(capture_exception(function))
    assert (type(actual), actual_role) == (reported, failure_role)


@given(st.lists(st.floats(0, 1e6), min_size=2, max_size=9), st.randoms(use_true_random=False))
def test_root_cause_wins_regardless_of_time_and_order(times, random):
    results = [
        ProcessResult(ResultKind.RAISED, FailureRole.SECONDARY, "secondary", rank=i, end_time=time)
        for i, time in enumerate(times)
    ]
    cause = results[0] = replace(results[0], failure_role=FailureRole.ROOT_CAUSE, rank=random.randrange(99))
    random.shuffle(results)
    assert Round(results).cause is cause


@given(st.lists(st.sampled_from(ResultKind), min_size=1))
def test_round_succeeds_only_if_all_ranks_returned(kinds):
    assert Round([ProcessResult(kind) for kind in kinds]).succeeded == (set(kinds) == {ResultKind.RETURNED})


@given(st.text(st.characters()), st.integers(10, 50))
def test_truncated_text_is_valid_and_bounded(text, limit):
    assert len(truncate_text(text, limit).encode()) <= limit + 40


def test_ranks_are_formatted_as_ranges():
    assert [format_rank_ranges(r) for r in ([3], [2, 0, 1, 5])] == ["rank 3", "ranks 0-2, 5"]
    assert format_rank_ranges(range(0, 100, 2)).endswith("12, 14 and 42 more")


@pytest.mark.parametrize("location_count", [2, 1024])
def test_failure_message_is_bounded_at_1024_ranks(location_count):
    def make_stopped_result(rank):
        stack_location = StackLocation(f"barrier (train.py:{rank % location_count})", "frame\n" * 12, True)
        return ProcessResult(ResultKind.STOPPED, rank=rank, node=rank // 8, pod="pod", stack_location=stack_location)

    cause = ProcessResult(
        ResultKind.RAISED,
        FailureRole.ROOT_CAUSE,
        "raised ValueError: boom",
        "Traceback",
        rank=1023,
        node=127,
        pod="pod",
    )
    message = format_failure_message([Round([*map(make_stopped_result, range(1023)), cause])])
    assert message.startswith("Rank 1023 (node 127, pod pod) raised ValueError: boom")
    assert len(message) < 1000
    assert len(format_failure_message([Round([replace(cause, detail="\n" * 10**6)])] * 500)) < MAX_MESSAGE_BYTES
