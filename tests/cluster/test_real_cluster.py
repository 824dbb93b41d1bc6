"""The fault table's main rows on a real cluster. `make test-cluster` runs them, and CONTRIBUTING.md has its variables.

Each row starts its own execution, and acts only on the pods that have that execution's name as a label.
"""

import os
import uuid
from contextlib import closing

import pytest
from fake_pods import AttemptResult
from fault_table import SCENARIOS, parametrize_scenarios, run_scenario
from kubernetes import client, config
from programs import TESTS

from flytekitplugins.pytorch.job_context import get_ambient_job_context

VERSION, CONFIG, CONTEXT, IMAGE, STORE = (
    os.environ.get(f"CLUSTER_{name}") for name in ("VERSION", "CONFIG", "CONTEXT", "IMAGE", "STORE")
)
PROJECT, DOMAIN = os.environ.get("CLUSTER_PROJECT", "flytesnacks"), os.environ.get("CLUSTER_DOMAIN", "development")
START_TIMEOUT_SECONDS = 900  # It includes pulling the image.

pytestmark = [
    pytest.mark.skipif(not (VERSION and CONFIG and CONTEXT and IMAGE and STORE), reason="needs `make test-cluster`"),
    pytest.mark.timeout(4 * START_TIMEOUT_SECONDS),
]


class Execution:
    def __init__(self):
        self.name, self._result = f"pytorch-test-{uuid.uuid4().hex[:6]}", None
        self.directory = f"{STORE.rstrip('/')}/{self.name}"
        self._api = client.CoreV1Api(config.new_client_from_config(context=CONTEXT))

    def _list_pods(self, indexes=None):
        pods = self._api.list_pod_for_all_namespaces(label_selector=f"{self.label}={self.name}").items
        running_pods = [
            pod.metadata for pod in pods if pod.status.phase == "Running" and not pod.metadata.deletion_timestamp
        ]
        ordered_pods = sorted(running_pods, key=lambda pod: pod.name)  # The leader's name sorts first.
        return ordered_pods if indexes is None else [ordered_pods[index] for index in indexes]

    def evict(self, *indexes):
        for pod in self._list_pods(indexes):
            eviction = client.V1Eviction(metadata=client.V1ObjectMeta(name=pod.name))
            self._api.create_namespaced_pod_eviction(pod.name, pod.namespace, eviction)

    def delete(self, *indexes):
        for pod in self._list_pods(indexes):
            self._api.delete_namespaced_pod(pod.name, pod.namespace)

    def kill(self, index):
        self.filesystem.pipe_file(f"{self.directory}/kill-{index}", b"")

    @property
    def filesystem(self):
        return get_ambient_job_context().get_filesystem(self.directory)

    def poll(self):
        self._result = self._result or self.fetch_result()
        return self._result

    def format_logs(self):
        return f"\nSee the execution {self.name}. Its running pods: {[pod.name for pod in self._list_pods()]}"

    def close(self):
        if not self.poll():
            self.abort()


class Flyte1Execution(Execution):
    label = "execution-id"

    def start(self, fields):
        from flytekit.configuration import Config, ImageConfig
        from flytekit.constants import CopyFileDetection
        from flytekit.remote import FlyteRemote
        from flytekit.tools.fast_registration import FastPackageOptions
        from tasks.shared_trainings import train_until_released

        from flytekitplugins.pytorch import PyTorch, with_config

        self._remote = remote = FlyteRemote(Config.auto(CONFIG), PROJECT, DOMAIN)
        task = remote.register_script(
            with_config(train_until_released, PyTorch(**fields)),
            ImageConfig.auto(img_name=IMAGE),
            self.name,
            source_path=str(TESTS),
            fast_package_options=FastPackageOptions([], copy_style=CopyFileDetection.LOADED_MODULES),
        )
        self._execution = remote.execute(task, {"directory": self.directory}, execution_name=self.name)

    def fetch_result(self):
        if (execution := self._remote.sync_execution(self._execution)).is_done:
            return AttemptResult(execution.is_successful, execution.error.message if execution.error else "")

    def abort(self):
        self._remote.terminate(self._execution, "The test has failed.")


class Flyte2Execution(Execution):
    label = "run"

    def start(self, fields):
        import flyte
        from tasks.flyte2_tasks import PyTorch, train_until_released

        flyte.init_from_config(CONFIG, root_dir=TESTS, project=PROJECT, domain=DOMAIN)
        self.submit(train_until_released.override(plugin_config=PyTorch(**fields)), self.directory)

    def submit(self, task, *arguments):
        import flyte

        self._run = flyte.with_runcontext(name=self.name).run(task, *arguments)

    def fetch_result(self):
        from flyte.remote import ActionDetails

        if (details := ActionDetails.get(run_name=self.name, name="a0")).done():
            return AttemptResult(details.phase.name == "SUCCEEDED", details.pb2.error_info.message)

    def abort(self):
        self._run.abort()


@parametrize_scenarios([scenario for scenario in SCENARIOS if scenario.is_main])
def test_pod_fault_has_the_expected_outcome(scenario):
    execution = {"1": Flyte1Execution, "2": Flyte2Execution}[VERSION]()
    execution.start(scenario.config)
    with closing(execution):
        run_scenario(scenario, execution, execution.filesystem, execution.directory, START_TIMEOUT_SECONDS, 1)
