"""The stack locations of ranks in failure messages."""

import re
import signal

import pytest
from tasks import faults
from tasks.common import read_markers, with_topology


def test_stack_is_reported_for_a_rank_that_holds_the_gil():
    with pytest.raises(ValueError, match=r"ranks 0, 2 in hold_the_gil \(faults.py:\d+\)"):
        with_topology(faults.inject_fault, "1x3")(fault="raise", peers="gil", step=3, rank=1)


def test_stack_of_another_thread_is_not_reported():
    with pytest.raises(ValueError, match=r"rank 0 in \w+ \(faults.py:\d+\)"):
        with_topology(faults.inject_fault, "1x2")(fault="barrier and raise", peers="masked")


def test_rank_that_just_failed_is_located_by_its_traceback():
    with pytest.raises(ValueError, match=r"rank 0 in raise_store_timeout \(faults.py:\d+\)"):
        with_topology(faults.inject_fault, "1x2")(fault="barrier and raise", peers="slow exit")


@pytest.mark.usefixtures("short_root_cause_timeout")
def test_timeout_message_starts_with_the_absent_rank(submit):
    result = (
        submit(with_topology(faults.inject_fault, "2x2"), {"fault": "hang", "rank": 3, "timeout": 2})
        .start()
        .get_failure()
    )
    first_line = result.message.splitlines()[0]
    assert re.search(r"Rank 3 \(pod worker-0\) never arrived at a collective: rank 3 in load_batch", first_line)


@pytest.mark.thorough
def test_sigusr1_logs_the_stacks(submit, tmp_path):
    job = submit(
        with_topology(faults.run_until_released, "2x2"), {"directory": str(tmp_path), "style": "sleep"}
    ).start()
    job.wait_until(lambda: len(read_markers(tmp_path, "round0")) == 4, "the ranks to start")
    for pod, expected_text in ((0, "ranks 0-3 in wait_for_file"), (1, "ranks 2-3 in wait_for_file")):
        job.signal(pod, signal.SIGUSR1)
        job.wait_until(lambda pod=pod, expected_text=expected_text: expected_text in job.read_log(pod), expected_text)
    (tmp_path / "go").touch()
    assert job.finish().succeeded
