"""A fake of Flyte's backend and the Kubeflow operator.

A task is serialized as for registration. Each pod is a process that runs the template's command, with the template's
and the operator's environment variables and its own temporary directory. The attempt's result is read from the result
files at the moment when the operator would mark the job as finished, as propeller does.

`start`, `signal` and `kill` act on a pod's container. `drain`, `lose_machine`, `suspend`, `delete` and `delay_master`
are cluster events, with the effects that were observed under the real backend and operator.
"""

import re
import shutil
import time
import uuid
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import fake_backend
import fsspec
import pytest
from fake_pods import AttemptResult, Loopback, PodGroup
from flyteidl.core import errors_pb2, execution_pb2, literals_pb2
from flytekit import FlyteContextManager
from flytekit.configuration import Image, ImageConfig, SerializationSettings
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import LiteralMap
from flytekit.tools.translator import get_serializable
from forked_processes import start_process
from programs import MARK, build_program_env, find_free_port, list_marked_processes

INIT_CONTAINER_TIMEOUT_SECONDS = 200


def make_serialization_settings(**settings):
    image = Image(name="default", fqn="registry.example/train", tag="v1")
    return SerializationSettings(ImageConfig(image, [image]), project="ml", domain="dev", version="v1", **settings)


def parametrize_topologies(*shapes):
    """Parametrize `run_task` and `shape`. In pods, `make test` runs only the last of `shapes`."""
    thorough_cases = [pytest.param("pods", shape, marks=pytest.mark.thorough) for shape in shapes[:-1]]
    cases = [*(("local", shape) for shape in shapes), *thorough_cases, ("pods", shapes[-1])]
    return pytest.mark.parametrize(("run_task", "shape"), cases, indirect=["run_task"])


def serialize_task(task, **settings):
    return get_serializable(OrderedDict(), make_serialization_settings(**settings), task).template


def add_default_policies(custom, backoff_limit):
    """Return kfpytorch's job spec plus the policies that this plugin registers by default."""
    defaults = {role: {"restartPolicy": "RESTART_POLICY_ON_FAILURE"} for role in custom if role.endswith("Replicas")}
    defaults["runPolicy"] = {"cleanPodPolicy": "CLEANPOD_POLICY_RUNNING", "backoffLimit": backoff_limit}
    return custom | {key: values | custom.get(key, {}) for key, values in defaults.items()}


class Job(PodGroup):
    def __init__(
        self,
        task,
        inputs,
        directory,
        *,
        template=None,
        overrides=None,
        aggregation=False,
        previous=None,
        recovered=None,
        network=None,
        bucket=None,
        env=None,
        operator=True,
        name=None,
    ):
        self.task, self.template, self.overrides = task, template or serialize_task(task), overrides
        self.aggregation, self.network, self.previous = aggregation, network or Loopback(), previous
        # A recovered execution is told of the checkpoint of the other execution's last attempt, and of nothing else.
        self.checkpoint_source = previous or recovered
        self.env, self.operator = env or {}, operator
        self.name = name or f"job{uuid.uuid4().hex[:6]}"
        self.attempt = previous.attempt + 1 if previous else 0
        self.execution = previous.execution if previous else uuid.uuid4().hex[:12]
        self.directory = Path(directory) / self.name
        self.directory.mkdir(parents=True)
        self.files = bucket.files if bucket else fsspec.filesystem("file", auto_mkdir=True)
        self.prefix = f"{bucket.url}/{self.name}" if bucket else str(self.directory / "store")
        self.first_attempt = previous.first_attempt if previous else self
        self.outputs = f"{self.first_attempt.prefix}/data/{self.attempt}"
        self.env = {**(bucket.env if bucket else {}), **self.env}
        self.port = find_free_port()
        self.processes, self.restarts_pods = {}, True
        self.terminating, self.cleaned_up, self.container_restarts, self.has_failed = {}, set(), Counter(), False
        self._extra_env, self._pod_uids = {}, defaultdict(lambda: str(uuid.uuid4()))

        custom = (self.template.custom or {}) if self.template.type == "pytorch" and operator else {}
        self.elastic = custom.get("elasticConfig")
        workers = [f"{self.name}-worker-{i}" for i in range(int(custom.get("workerReplicas", {}).get("replicas", 0)))]
        self.pods = workers if self.elastic else [f"{self.name}-master-0", *workers] if custom else [self.name]
        self.custom = custom
        if not isinstance(inputs, LiteralMap):
            types = task.python_interface.inputs
            defaults = task.python_interface.default_inputs_as_kwargs
            inputs = TypeEngine.dict_to_literal_map(FlyteContextManager.current_context(), defaults | inputs, types)
        self.files.pipe_file(f"{self.prefix}/inputs.pb", inputs.to_flyte_idl().SerializeToString())

    def _get_pod_spec(self, index):
        pods = fake_backend.build_pod_specs(
            self.template.to_flyte_idl(), self.overrides, fake_backend.Platform(operator=self.operator)
        )
        return pods["worker" if "-worker-" in self.pods[index] else "master"]

    def _build_operator_env(self, index):
        if not self.custom:
            return {}
        leader_address, env = self.network.get_address(self.pods[0]), {"PYTHONUNBUFFERED": "1"}
        if "-worker-" in self.pods[index]:
            env |= {"_F_WN": self.pods[index]} | ({"_F_DES": "Earliest"} if self.aggregation else {})
        if self.elastic:
            return env | {
                "PET_NNODES": f"{self.elastic['minReplicas']}:{self.elastic['maxReplicas']}",
                "PET_NPROC_PER_NODE": str(self.elastic["nprocPerNode"]),
                "PET_RDZV_ENDPOINT": f"{leader_address}:{self.port}",
                "PET_RDZV_BACKEND": self.elastic["rdzvBackend"],
                "PET_MAX_RESTARTS": str(self.elastic.get("maxRestarts", 0)),
            }
        env |= {"MASTER_ADDR": leader_address, "MASTER_PORT": str(self.port), "WORLD_SIZE": str(len(self.pods))}
        env |= {"RANK": str(index), "PET_NODE_RANK": str(index), "PET_NNODES": str(len(self.pods))}
        return env | {
            "PET_MASTER_ADDR": leader_address,
            "PET_MASTER_PORT": str(self.port),
            "PET_NPROC_PER_NODE": "auto",
        }

    def start(self, *indexes, **env):
        """Start the pods with these indexes, or all pods, with extra environment variables."""
        for index in indexes or range(len(self.pods)):
            pod_directory = self.directory / f"pod{index}"
            shutil.rmtree(pod_directory / "tmp", ignore_errors=True)  # A restarted container has an empty disk.
            (pod_directory / "tmp").mkdir(parents=True, exist_ok=True)
            self._extra_env[index] = env
            placeholders = {
                "input": f"{self.prefix}/inputs.pb",
                "outputPrefix": self.outputs,
                "rawOutputDataPrefix": f"{self.prefix}/raw",
                "checkpointOutputPrefix": f"{self.prefix}/raw/_flytecheckpoints",
                "prevCheckpointPrefix": f"{self.checkpoint_source.prefix}/raw/_flytecheckpoints"
                if self.checkpoint_source
                else '""',
            }
            container = fake_backend.get_primary_container(self._get_pod_spec(index))
            args, container_env = container["args"], fake_backend.get_env(container, self._pod_uids[index])
            command = [re.sub(r"{{\s*\.(\w+)\s*}}", lambda m, values=placeholders: values[m[1]], arg) for arg in args]
            flyte_ids = {
                "EXECUTION_ID": self.execution,
                "EXECUTION_PROJECT": "ml",
                "EXECUTION_DOMAIN": "dev",
                "EXECUTION_WORKFLOW": "ml:dev:wf",
                "TASK_PROJECT": "ml",
                "TASK_DOMAIN": "dev",
                "TASK_NAME": self.template.id.name,
                "TASK_VERSION": "v1",
            }
            pod_env = container_env | {f"FLYTE_INTERNAL_{name}": value for name, value in flyte_ids.items()}
            pod_env |= {"FLYTE_ATTEMPT_NUMBER": str(self.attempt), "HOSTNAME": self.pods[index]}
            pod_env["TORCHINDUCTOR_CACHE_DIR"] = str(pod_directory / f"compile-cache-{uuid.uuid4().hex[:8]}")
            pod_env |= {"TMPDIR": str(pod_directory / "tmp"), MARK: f"{self.name}/{index}/"}
            pod_env |= self._build_operator_env(index) | self.env | env
            wrapper = self.network.get_wrapper(self.pods[index])
            with open(pod_directory / "log", "ab") as log:
                self.processes[index] = start_process(
                    command, build_program_env(**pod_env), log.fileno(), cwd=pod_directory, wrapper=wrapper
                )
        return self

    def drain(self, *indexes):
        """Delete these pods, as a node drain or a spot preemption does."""
        for index in indexes:
            self.has_failed |= bool(self.custom) and not self._is_restarted(index)
            self.terminating[index] = time.monotonic() + self._get_pod_spec(index)["terminationGracePeriodSeconds"]
            self.signal(index)

    def lose_machine(self, index):
        """Remove the pod without SIGTERM."""
        self.terminating[index] = 0
        self.kill(index)

    def suspend(self):
        """Delete all pods and ignore their exit statuses, as the operator does. `start` resumes the job."""
        self.drain(*self.processes)
        self.wait_until(lambda: None not in self._poll_exit_codes().values(), "the suspended pods to end")
        for index in list(self.processes):
            self._replace_pod(index)
        self.has_failed = False

    def delete(self):
        """Delete the job, as Flyte does at a task's timeout. Its retry may start while the pods are still ending."""
        self.drain(*self.processes)
        self.restarts_pods, self.has_failed = False, True

    def delay_master(self, seconds):
        """Apply the effect of a master that starts `seconds` late on the workers' init containers."""
        for index in range(1, len(self.pods)):
            self.container_restarts[index] += seconds // INIT_CONTAINER_TIMEOUT_SECONDS
            self.has_failed |= seconds > INIT_CONTAINER_TIMEOUT_SECONDS and not self._is_restarted(index)

    def _is_restarted(self, index):
        role = "workerReplicas" if "-worker-" in self.pods[index] else "masterReplicas"
        return "restartPolicy" in self.custom.get(role, {})

    def _replace_pod(self, index):
        """Delete the pod. The next pod with its name runs on the same machine, and differs only in its UID."""
        self.kill(index)
        del self.processes[index], self.terminating[index], self.container_restarts[index]
        del self._pod_uids[index]

    def _reconcile(self):
        """Run one iteration of the kubelets and the operator. Return the job's final phase, or None."""
        codes = self._poll_exit_codes()
        if not self.has_failed and (0 in codes.values() if self.elastic else codes.get(0) == 0):
            return "Succeeded"
        for index in [index for index, code in codes.items() if code]:
            self.has_failed |= not self._is_restarted(index)
            if self.restarts_pods and not self.has_failed:
                self.kill(index)
                self.container_restarts[index] += 1
                if index in self.terminating:
                    self._replace_pod(index)
                self.start(index, **self._extra_env[index])
        limit = self.custom.get("runPolicy", {}).get("backoffLimit")
        self.has_failed |= bool(limit) and sum(self.container_restarts[i] for i in self.processes) >= limit
        return "Failed" if self.has_failed else None

    def _clean_up(self):
        if "cleanPodPolicy" in self.custom.get("runPolicy", {}):
            live_pods = {index for index, code in self._poll_exit_codes().items() if code is None}
            self.cleaned_up |= live_pods
            has_failed = self.has_failed
            self.drain(*live_pods - set(self.terminating))
            self.has_failed = has_failed

    def wait(self):
        phase = self.wait_until(self._reconcile, "the job to end")
        if not self.custom and self.terminating:
            return AttemptResult(False, "The pod was deleted.", retryable=True, is_system_error=True)
        if phase == "Failed":
            return AttemptResult(False, "The job failed.", retryable=True, job_failed=True)
        names = self.list_result_files()
        pattern = r"error.*\.pb" if self.aggregation else r"error\.pb"
        documents = [self.read(name) for name in names if re.fullmatch(pattern, name)]
        assert all(len(document) < 2 << 20 for document in documents), "propeller rejects an error file this large"
        if errors := [errors_pb2.ErrorDocument.FromString(document).error for document in documents]:
            error = min(errors, key=lambda e: e.timestamp.ToNanoseconds())
            message = error.message.encode()[: 100 << 10].decode(errors="ignore")
            is_system_error = error.origin == execution_pb2.ExecutionError.SYSTEM
            return AttemptResult(
                False, message, error.kind == error.RECOVERABLE, error.code, is_system_error=is_system_error
            )
        if "outputs.pb" in names:
            return AttemptResult(
                True, literals=LiteralMap.from_flyte_idl(literals_pb2.LiteralMap.FromString(self.read("outputs.pb")))
            )
        if self.template.interface.outputs and "futures.pb" not in names:
            return AttemptResult(False, "OutputsNotFound", retryable=True)
        return AttemptResult(True)

    def finish(self):
        """Wait for the result, and for all processes to end, by themselves or through the clean-up policy."""
        result = self.wait()
        self._clean_up()
        self.wait_until(
            lambda: self._poll_exit_codes() and not list_marked_processes(f"{self.name}/"), "all processes to end"
        )
        return result

    def get_outputs(self):
        result = self.finish()
        assert result.succeeded, result.message + self.format_logs()
        types = self.task.python_interface.outputs
        outputs = TypeEngine.literal_map_to_kwargs(FlyteContextManager.current_context(), result.literals, types)
        return next(iter(outputs.values())) if len(outputs) == 1 else tuple(outputs[name] for name in types)

    def get_failure(self):
        result = self.finish()
        assert not result.succeeded, self.format_logs()
        assert not result.job_failed, self.format_logs()
        assert "outputs.pb" not in self.list_result_files()
        return result
