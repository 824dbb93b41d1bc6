"""What is recorded for each fault of a rank, locally and as pods."""

import re
import traceback

import network_hosts
import pytest
from fault_table import CAUSE_MESSAGE, RANK_FAULTS, format_fault_id
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.types.error import FlyteError
from programs import run_python
from tasks import faults
from tasks.common import with_topology

from flytekitplugins.pytorch import JobFailedError


@pytest.mark.parametrize("row", RANK_FAULTS, ids=format_fault_id)
def test_local_caller_gets_the_root_cause(row):
    fault, peers, kind, retryable, expected_text = row
    with pytest.raises(kind or faults.FlakyDiskError) as caught:
        with_topology(faults.inject_fault, "2x2")(fault=fault, rank=3, peers=peers)
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert all(part in text for part in expected_text), text[:3000]
    assert "rank 3 (node 1)" in text.lower()
    assert isinstance(caught.value, FlyteRecoverableException) == retryable
    if kind is not JobFailedError:
        assert any(frame.name == "inject_fault" for frame in traceback.extract_tb(caught.tb))


@pytest.mark.thorough
def test_error_aggregation_gives_the_same_record(submit):
    job = submit(with_topology(faults.inject_fault, "2x1"), {"fault": "recoverable"}, aggregation=True).start()
    result = job.get_failure()
    assert (result.retryable, result.code, CAUSE_MESSAGE in result.message) == (True, "USER:Recoverable", True)
    job.aggregation = False
    assert job.wait() == result
    assert [name for name in job.list_result_files() if name.endswith(".pb")] == ["error.pb"]


@pytest.mark.parametrize("fault", ["exit 0", "huge"])
def test_single_rank_pod_records_the_root_cause(submit, fault):
    job = submit(faults.inject_fault, {"fault": fault, "rank": 0}).start()
    assert f"Rank 0 (node 0, pod {job.name})" in job.get_failure().message


def test_single_rank_that_exits_fails_the_job():
    with pytest.raises(JobFailedError, match=r"Rank 0 .* exit\(0\)"):
        faults.inject_fault(fault="exit 0", rank=0)


def test_simultaneous_abort_of_all_ranks_is_reported():
    with pytest.raises(JobFailedError, match=r"Rank \d .* SIGABRT"):
        with_topology(faults.inject_fault, "2x2")(fault="abort", rank=-1)


def test_rank_that_returns_before_a_collective_is_named():
    with pytest.raises(RuntimeError, match=r"executing .*\n *Rank 1 never arrived at a collective: .* had returned"):
        with_topology(faults.inject_fault, "1x2")(fault="return")


@pytest.mark.usefixtures("short_root_cause_timeout")
def test_handled_exception_is_not_the_cause_of_a_timeout():
    with pytest.raises(RuntimeError, match=r"executing .*\n *Rank 1 never arrived at a collective") as caught:
        with_topology(faults.inject_fault, "1x2")(fault="hang in except", peers="collective in except", timeout=2)
    assert "KeyError" not in str(caught.value)


@pytest.mark.skipif(bool(network_hosts.get_skip_reason()), reason=str(network_hosts.get_skip_reason()))
def test_full_disk_is_reported_and_freed_for_the_restart(tmp_path):
    code = (
        "import pathlib, tempfile, flytekit\n"
        "from tasks import faults, common\n"
        # flytekit creates its sandbox on import, which in a forked process happened on another disk.
        "access = flytekit.FlyteContextManager.current_context().file_access\n"
        "access._local_sandbox_dir = pathlib.Path(tempfile.mkdtemp())\n"
        "task = common.with_topology(faults.inject_fault, '1x2', max_restarts=1)\n"
        "print('round', task(fault='full disk', rounds=1))\n"
        "common.with_topology(faults.inject_fault, '1x2')(fault='full disk', rank=0)"
    )
    script = 'mount -t tmpfs -o size=8m none "$TMPDIR" && exec "$@"'
    output = run_python(code, wrapper=["unshare", "--mount", "sh", "-c", script, "sh"], TMPDIR=str(tmp_path))
    assert "round 1" in output
    assert re.search(
        r"(?s)in fill_the_disk.*No space left on device.*Raised in rank 0.*directory .* is full", output
    ), output


def test_ignore_outputs_is_success():
    assert with_topology(faults.inject_fault, "2x2")(fault="ignore", peers="return") == 0


@pytest.mark.parametrize(
    ("fault", "shape", "message"),
    [
        ("kill", "1x2", "was killed by SIGKILL after the task had returned"),
        ("exit", "2x1", "exited with status 3 after returning"),
        ("hang", "1x2", "its threads or exit handlers still ran 1 s later"),
    ],
)
def test_rank_that_fails_after_returning_fails_the_job(set_constant, fault, shape, message):
    set_constant("supervisor.rank_group.EXIT_TIMEOUT_SECONDS", 1 if fault == "hang" else 100)
    with pytest.raises(JobFailedError, match=f"Rank 1 .*{message}"):
        with_topology(faults.fail_after_return, shape)(fault=fault)


@pytest.mark.parametrize("shape", ["1x1", "1x2"])
def test_failure_handler_gets_and_returns_a_flyte_error(submit, shape):
    error = FlyteError("the original error", "n0")
    job = submit(with_topology(faults.handle_failure, shape), {"err": error, "history": [error]}).start()
    assert job.get_outputs() == ("the original error ['n0']", error)
