"""The fault table, against the fakes of both backends."""

import importlib.util

import fsspec
import pytest
from fake_pods import AttemptResult
from fault_table import RANK_FAULTS, SCENARIOS, format_fault_id, parametrize_scenarios, run_scenario

from flytekitplugins.pytorch import JobFailedError

needs_flytekit = pytest.mark.skipif(not importlib.util.find_spec("flytekit"), reason="needs flytekit")
for_both_versions = pytest.mark.parametrize(
    "version", [pytest.param(1, marks=needs_flytekit), pytest.param(2, marks=pytest.mark.flyte2)], ids="Flyte {}".format
)
# The other faults differ from these only inside the rank, not in what crosses between pods.
QUICK_FAULTS = {
    "raise, peers collective",
    "cleanup, peers wrap",
    "recoverable, peers collective",
    "sigkill, peers collective",
}


class Flyte1Execution:
    """The attempts of one task without `retries`, which Flyte 1 starts again only after a system failure."""

    def __init__(self, create_job):
        self._create_job, self._job, self._result = create_job, create_job().start(), None

    def __getattr__(self, name):
        return getattr(self._job, "drain" if name in ("evict", "delete") else name)

    def suspend(self):
        self._job.suspend()
        self._job.start()

    def poll(self) -> AttemptResult | None:
        if not self._result and self._job._reconcile():
            self._result = self._job.finish()
            if self._result.is_system_error and self._job.attempt < 3:
                self._job, self._result = self._create_job(previous=self._job).start(), None
        return self._result


@pytest.fixture
def start_execution(request, version):
    def start(name, config, **inputs):
        if version == 2:
            from tasks import flyte2_tasks

            task = getattr(flyte2_tasks, name).override(plugin_config=flyte2_tasks.PyTorch(**config))
            return request.getfixturevalue("submit_action")(task, inputs).start()
        from tasks import faults, shared_trainings

        from flytekitplugins.pytorch import PyTorch, with_config

        task = with_config(getattr(faults if name == "inject_fault" else shared_trainings, name), PyTorch(**config))
        return Flyte1Execution(lambda **options: request.getfixturevalue("submit")(task, inputs, **options))

    return start


@parametrize_scenarios(SCENARIOS)
@for_both_versions
def test_pod_fault_has_the_expected_outcome(start_execution, tmp_path, scenario, version):
    execution = start_execution("train_until_released", scenario.config, directory=str(tmp_path / "signals"))
    run_scenario(scenario, execution, fsspec.filesystem("file", auto_mkdir=True), str(tmp_path / "signals"))
    if version == 2 and scenario.config["num_workers"]:
        assert len(execution.failures) == bool(scenario.failure)
    if scenario.failure:
        assert (execution.poll().retryable, execution.poll().is_system_error) == (
            version == 2 or "raised" not in scenario.failure,
            False,
        )


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, marks=[pytest.mark.thorough] * (format_fault_id(row) not in QUICK_FAULTS))
        for row in RANK_FAULTS
    ],
    ids=format_fault_id,
)
@for_both_versions
def test_error_file_has_the_root_cause(start_execution, row, version):
    fault, peers, kind, retryable, expected_text = row
    job = start_execution("inject_fault", {"num_workers": 1, "nproc_per_node": 2}, fault=fault, rank=3, peers=peers)
    result, pod = job.get_failure(), "worker-0" if version == 1 else job.pods[1]
    assert all(part in result.message for part in expected_text), result.message[:5000]
    assert result.message.startswith(f"Rank 3 (node 1, pod {pod})")
    name = kind.__name__ if kind else "FlakyDiskError"
    assert kind is JobFailedError or (name in result.message and "in inject_fault" in result.message)
    assert (result.retryable, result.is_system_error) == (retryable or version == 2, False)
    assert result.message.count("Rank 3 (node 1") == 1
    assert "flytekit/" not in result.message
    assert "/flyte/" not in result.message
    assert len(job.read("error.pb")) < 100 << 10
    if version == 2 and fault in ("raise", "sigkill"):
        assert result.code == {"raise": "ValueError", "sigkill": "OOMKilled"}[fault]
