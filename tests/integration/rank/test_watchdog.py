"""Stall detection."""

import re
import threading
import time

import pytest
from programs import wait_until
from tasks import console, faults
from tasks.common import with_topology

from flytekitplugins.pytorch import JobFailedError
from flytekitplugins.pytorch.diagnostics import stalls
from flytekitplugins.pytorch.rank import watchdog


@pytest.mark.parametrize(("fault", "function_name"), [("hang", "load_batch"), ("gil", "hold_the_gil")])
def test_stall_timeout_fails_a_stalled_job(fault, function_name):
    with pytest.raises(
        JobFailedError, match=rf"(?s)has stalled.*ranks 0-2 in barrier \(faults.py:\d+\); rank 3 in {function_name}"
    ):
        with_topology(faults.inject_fault, "2x2", stall_timeout=3)(fault=fault, rank=3)


@pytest.mark.thorough
def test_stall_across_pods_is_restarted(submit):
    task = with_topology(faults.inject_fault, "2x1", stall_timeout=3, max_restarts=1)
    assert submit(task, {"fault": "hang", "rounds": 1}).start().get_outputs() == 1


def test_slow_job_is_not_stalled():
    assert console.run_slow_steps() == 1


def test_deadlock_on_return_is_a_stall():
    with pytest.raises(JobFailedError, match=r"(?s)has stalled.*in deadlock_on_return"):
        console.deadlock_on_return()


def test_process_group_closes_while_ddp_model_is_alive():
    assert [console.close_group_with_live_ddp() for _ in range(5)] == [1] * 5


def test_stall_is_only_logged_by_default(monkeypatch, caplog, tmp_path):
    def release():
        wait_until(lambda: "Stack locations" in caplog.text, "the report")
        (tmp_path / "go").touch()

    monkeypatch.setattr(stalls, "WARNING_TIMEOUT_SECONDS", 2)
    threading.Thread(target=release, daemon=True).start()
    assert with_topology(faults.keep_rank_zero_running, "1x2")(directory=str(tmp_path)) == 7
    assert "seems to have stalled and is left running" in caplog.text
    assert re.search(r"rank 0 in wait_for_file \(common.py:\d+\); rank 1 had returned", caplog.text)


def test_in_process_rank_logs_its_own_stall(monkeypatch, caplog):
    def wait_for_warning():
        while "seems to have stalled" not in caplog.text:
            time.sleep(3)

    monkeypatch.setattr(stalls, "WARNING_TIMEOUT_SECONDS", 1)
    with watchdog.log_stalls():
        wait_for_warning()
    assert "Rank 0 is in wait_for_warning (test_watchdog.py:" in caplog.text
