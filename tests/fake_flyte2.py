"""A fake of Flyte 2's backend and the JobSet controller, for one action with all of its attempts.

Each pod is a process that runs the serialized task's command. The outcome of each ending is the one observed
under the real backend, and `make test-cluster` checks the main ones there.
"""

import asyncio
import re
import shutil
import signal
import time
import uuid
from pathlib import Path

import flyte
import fsspec
from fake_pods import AttemptResult, PodGroup
from flyte._context import internal_ctx
from flyte._internal.runtime import convert
from flyte._internal.runtime.task_serde import translate_task_to_wire
from flyte.models import RawDataPath, SerializationContext
from flyteidl2.core.execution_pb2 import ErrorDocument, ExecutionError
from flyteidl2.task.common_pb2 import Outputs
from forked_processes import start_process
from google.protobuf.json_format import MessageToDict
from programs import MARK, TESTS, build_program_env, find_free_port, kill_marked_processes, list_marked_processes

MAX_SYSTEM_FAILURES = 3


def serialize_task(task, **context):
    flyte.init()
    return translate_task_to_wire(task, SerializationContext("v1", root_dir=TESTS, **context)).task_template


def get_pod_spec(template):
    return MessageToDict(template.k8s_pod.pod_spec)


class Action(PodGroup):
    """Use it through the fixture `submit_action`, which resolves the leader's host name to this machine."""

    def __init__(self, task, inputs, directory, *, bucket=None, env=None, controller=True, **context):
        self.task, self.template, self.name = task, serialize_task(task, **context), f"a{uuid.uuid4().hex[:6]}"
        self.directory, self.env = Path(directory) / self.name, {**(bucket.env if bucket else {}), **(env or {})}
        self.files = bucket.files if bucket else fsspec.filesystem("file", auto_mkdir=True)
        self.prefix = f"{bucket.url}/{self.name}" if bucket else str(self.directory / "store")
        self.spec = MessageToDict(self.template.custom) if controller else {}
        self.pod_spec = get_pod_spec(self.template)
        self.pods = [f"{self.name}-workers-0-{index}" for index in range(int(self.spec.get("replicas", 1)))]
        self.attempt, self.system_failures, self.failures, self.result = 1, 0, [], None
        self.processes, self.terminating, self.generation = {}, {}, 0
        self.restarts = self.counted_restarts = 0
        with self._use_store():
            converted = asyncio.run(convert.convert_from_native_to_inputs(task.native_interface, **inputs))
        self.files.pipe_file(f"{self.prefix}/inputs.pb", converted.proto_inputs.SerializeToString())

    def _use_store(self):
        return internal_ctx().new_raw_data_path(RawDataPath(path=f"{self.prefix}/inputs"))

    @property
    def outputs(self):
        return f"{self.prefix}/{self.attempt}"

    def start(self, *indexes):
        """Start a new set of pods. With `indexes`, start only these, and the others with `start_pod`."""
        self.generation, self.port = self.generation + 1, find_free_port()
        self.processes, self.terminating, self.is_restarting = {}, {}, False
        self.evicted, self.lost_pods = set(), set()
        for index in indexes or range(len(self.pods)):
            self.start_pod(index)
        return self

    def start_pod(self, index, **env):
        pod_directory = self.directory / f"pod{index}"
        shutil.rmtree(pod_directory / f"disk{self.generation - 2}", ignore_errors=True)
        (disk := pod_directory / f"disk{self.generation}").mkdir(parents=True)
        placeholders = {
            "input": f"{self.prefix}/inputs.pb",
            "outputPrefix": self.outputs,
            "rawOutputDataPrefix": f"{self.outputs}/raw",
            "checkpointOutputPrefix": f"{self.outputs}/raw/_flytecheckpoints",
            "prevCheckpointPrefix": f"{self.prefix}/{self.attempt - 1}/raw/_flytecheckpoints"
            if self.attempt > 1
            else '""',
        }
        [container] = self.pod_spec["containers"]
        command = [re.sub(r"{{\.(\w+)}}", lambda m: placeholders.get(m[1], m[0]), arg) for arg in container["args"]]
        pod_env = {entry["name"]: entry.get("value", "") for entry in container["env"]}
        pod_env |= {"RUN_NAME": "run", "ACTION_NAME": self.name, "_U_RUN_BASE": self.prefix, "_U_ORG_NAME": "org"}
        pod_env |= {"FLYTE_INTERNAL_EXECUTION_PROJECT": "ml", "FLYTE_INTERNAL_EXECUTION_DOMAIN": "dev"}
        pod_env["TORCHINDUCTOR_CACHE_DIR"] = str(disk / "compile-cache")
        pod_env |= {"FLYTE_ATTEMPT_NUMBER": str(self.attempt - 1), "HOSTNAME": self.pods[index], "TMPDIR": str(disk)}
        pod_env |= {"_U_EP_OVERRIDE": f"localhost:{self.port}", MARK: f"{self.name}/{index}/{self.generation}/"}
        if self.spec:
            pod_env |= {"JOBSET_NAME": self.name, "JOB_COMPLETION_INDEX": str(index), "NNODES": str(len(self.pods))}
            pod_env |= {"MASTER_PORT": str(self.port), "JOBSET_RESTART_ATTEMPT": str(self.restarts)}
        with open(pod_directory / "log", "ab") as log:
            program_env = build_program_env(**pod_env | self.env | env)
            self.processes[index] = start_process(command, program_env, log.fileno(), cwd=disk)
        return self

    def delete(self, *indexes):
        for index in indexes:
            deadline = time.monotonic() + self.pod_spec.get("terminationGracePeriodSeconds", 30)
            if self.terminating.setdefault(index, deadline) == deadline:
                self.signal(index)

    def evict(self, *indexes):
        self.evicted.update(indexes)
        self.delete(*indexes)

    def suspend(self):
        """The next pods start while these are in their grace period."""
        self.delete(*self.processes)
        self.start()

    def lose_machine(self, index):
        """Its connections stay open. Kubernetes removes its pod when the set restarts."""
        self.lost_pods.add(index)
        for process in list_marked_processes(f"{self.name}/{index}/"):
            process.send_signal(signal.SIGSTOP)

    def _reconcile(self):
        if self.result:
            return self.result
        codes = self._poll_exit_codes()
        for index in [index for index, code in codes.items() if code is not None]:
            kill_marked_processes(f"{self.name}/{index}/{self.generation}/")  # A container ends with process 1.
        failed = {index for index, code in codes.items() if code}
        if self.spec and failed and not self.is_restarting:
            self.is_restarting = True
            self.counted_restarts += not failed & self.evicted
            self.terminating |= dict.fromkeys(self.lost_pods, 0)
            self.delete(*self.processes)
        if None in codes.values() or (len(codes) < len(self.pods) and not failed):
            return None
        if not failed:
            self._end_attempt(self._read_result_files())
        elif self.spec and self.counted_restarts <= self.spec["failurePolicy"]["maxRestarts"]:
            self.restarts += 1
            self.start()
        else:
            is_eviction = bool(self.evicted and not self.spec)
            self._end_attempt(AttemptResult(False, "A pod failed.", True, job_failed=True, is_system_error=is_eviction))
        return self.result

    poll = _reconcile

    def _read_result_files(self):
        names = self.list_result_files()
        if "error.pb" in names:
            error = ErrorDocument.FromString(self.read("error.pb")).error
            is_retryable, is_system_error = error.kind == error.RECOVERABLE, error.origin == ExecutionError.SYSTEM
            return AttemptResult(False, error.message, is_retryable, error.code, is_system_error=is_system_error)
        return AttemptResult(
            True, literals=Outputs.FromString(self.read("outputs.pb")) if "outputs.pb" in names else None
        )

    def _end_attempt(self, result):
        self.failures += [result] * (not result.succeeded)
        self.system_failures += result.is_system_error
        if result.retryable and not result.is_system_error and self.attempt <= self.template.metadata.retries.retries:
            self.attempt, self.system_failures = self.attempt + 1, 0
        elif not (result.retryable and result.is_system_error) or self.system_failures > MAX_SYSTEM_FAILURES:
            self.result = result
            return
        self.restarts = self.counted_restarts = 0
        self.start()

    def finish(self):
        return self.wait_until(self._reconcile, "the action to end")

    def get_outputs(self):
        assert self.finish().succeeded, self.result.message + self.format_logs()
        return asyncio.run(
            convert.convert_outputs_to_native(self.task.native_interface, convert.Outputs(self.result.literals))
        )

    def get_failure(self):
        assert not (self.finish().succeeded or self.result.job_failed), f"{self.result}{self.format_logs()}"
        return self.result
