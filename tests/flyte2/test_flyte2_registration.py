"""What is registered for Flyte 2, and which configs are rejected."""

import inspect
import json
import pkgutil
import re

import flyte
import pytest
from fake_flyte2 import get_pod_spec, serialize_task
from google.protobuf.json_format import MessageToDict
from kubernetes.client import V1Container, V1PodSpec
from programs import run_command
from tasks import flyte2_tasks
from tasks.flyte2_tasks import count_ranks, resize

from flytekitplugins.pytorch.flyte2 import Elastic, PyTorch
from flytekitplugins.pytorch.flyte2.entrypoint import SDK_MODULES


def get_env(task):
    return {entry["name"]: entry["value"] for entry in get_pod_spec(serialize_task(task))["containers"][0]["env"]}


def get_settings(task):
    return json.loads(get_env(task)["FLYTE_PYTORCH_SETTINGS"])


@pytest.mark.parametrize(
    ("config", "replicas"),
    [
        (PyTorch(), None),
        (Elastic(nnodes="1", nproc_per_node=4), None),
        (PyTorch(use_job_set="True"), 1),
        (PyTorch(num_workers="3", nproc_per_node="AUTO"), 4),
        (Elastic(nnodes="2:2"), 2),
    ],
)
def test_config_is_a_plain_pod_or_a_job_set(config, replicas):
    template = serialize_task(count_ranks.override(plugin_config=config))
    assert (template.type, template.task_type_version) == (("clustered-task", 1) if replicas else ("python", 0))
    policy = {"maxRestarts": 100, "restartOnHostMaintenance": True, "resumeAfterPreemption": True}
    expected_spec = {"replicas": replicas, "nprocPerNode": 1, "failurePolicy": policy} if replicas else {}
    assert MessageToDict(template.custom) == expected_spec
    assert get_pod_spec(template)["containers"][0]["args"][0] == "flyte-pytorch-execute"


@pytest.mark.parametrize(
    ("config_class", "fields", "message"),
    [
        (Elastic, {"nnodes": "2:8"}, "is a range.*nnodes=8"),
        (Elastic, {"rdzv_backend": "etcd"}, "`rdzv_backend` cannot apply"),
        (Elastic, {"nccl_async_error_handling": False}, "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
        (PyTorch, {"worker": object()}, "`worker` cannot apply.*`num_workers`"),
        (PyTorch, {"master": object()}, "`master` cannot apply"),
        (PyTorch, {"run_policy": object()}, "`run_policy` cannot apply"),
        (PyTorch, {"num_workers": -1}, "`num_workers` must be"),
        (PyTorch, {"shutdown_grace": "soon"}, "`shutdown_grace` must be"),
    ],
)
def test_field_that_cannot_apply_is_rejected_by_name(config_class, fields, message):
    with pytest.raises(ValueError, match=message):
        config_class(**fields)


def test_override_resizes_one_call_and_derives_its_pod_again():
    large = resize(count_ranks, "3x2", shutdown_grace=100).override(env_vars={"PYTHONHASHSEED": "5"})
    small = resize(large, "1x1", increase_shared_mem=False)
    assert [get_settings(task)["max_nodes"] for task in (count_ranks, large, small)] == [2, 3, 1]
    pods = [get_pod_spec(serialize_task(task)) for task in (count_ranks, large, small)]
    assert [pod.get("terminationGracePeriodSeconds") for pod in pods] == [None, 110, None]
    assert [len(pod.get("volumes", [])) for pod in pods] == [1, 1, 0]
    assert [get_env(task)["PYTHONHASHSEED"] for task in (count_ranks, small)] == ["0", "5"]


def test_plain_task_becomes_a_job_set_by_override():
    assert serialize_task(resize(flyte2_tasks.drive, "2x1")).type == "clustered-task"


def test_pod_template_is_extended_and_never_changed():
    spec = V1PodSpec(containers=[V1Container(name="primary")], termination_grace_period_seconds=300)
    task = count_ranks.override(pod_template=flyte.PodTemplate(spec, labels={"kueue.x-k8s.io/queue-name": "gpus"}))
    assert dict(serialize_task(task).k8s_pod.metadata.labels) == {"kueue.x-k8s.io/queue-name": "gpus"}
    assert (get_settings(task)["shutdown_grace"], spec.volumes) == (290, None)


def test_named_pod_template_gets_shared_memory_from_the_backend():
    template = serialize_task(count_ranks.override(pod_template="gpu-nodes"))
    assert template.metadata.pod_template_name == "gpu-nodes"
    assert template.extended_resources.shared_memory.mount_path == "/dev/shm"


def test_cached_results_are_separate_for_each_shape():
    cached = count_ranks.override(cache="auto")
    tasks = [cached, resize(resize(cached, "3x1"), "2x1", max_restarts=1), resize(cached, "3x1")]
    first, same_shape, other_shape = (serialize_task(task).metadata.discovery_version for task in tasks)
    assert first == same_shape != other_shape


def test_idle_gpus_cause_a_warning():
    with pytest.warns(UserWarning, match="requests 8 GPUs but runs one rank"):
        task = count_ranks.override(resources=flyte.Resources(gpu="H100:8"))
    assert get_env(task)["FLYTE_PYTORCH_GPUS_ASKED"] == "8,8"


@pytest.mark.parametrize("config_class", [PyTorch, Elastic])
def test_docstring_has_every_supported_field(config_class):
    fields = {name for name, field in config_class.__dataclass_fields__.items() if not field.metadata}
    assert fields == set(re.findall(r"^ +(\w+): \S", config_class.__doc__, re.MULTILINE))


@pytest.mark.parametrize(
    "name",
    [
        "flyte._bin.runtime:_action_options",
        "flyte._context:internal_ctx",
        "flyte._initialize:_get_init_config",
        "flyte._initialize:init_in_cluster",
        "flyte._internal.image_cache:ImageCache.from_transport",
        "flyte._internal.resolvers.default:DefaultTaskResolver",
        "flyte._internal.runtime.convert:convert_from_native_to_outputs",
        "flyte._internal.runtime.convert:convert_inputs_to_native",
        "flyte._internal.runtime.entrypoints:load_class",
        "flyte._internal.runtime.entrypoints:load_pkl_task",
        "flyte._internal.runtime.io:load_inputs",
        "flyte._internal.runtime.io:report_path",
        "obstore.fsspec:FsspecStore._split_path",
        *SDK_MODULES,
    ],
)
def test_private_api_exists(name):
    value = pkgutil.resolve_name(name)
    assert callable(value) or inspect.ismodule(value)


def test_flytekit_names_say_why_they_are_missing():
    code = (
        "import sys; sys.modules['flytekit'] = None\n"
        "from flytekitplugins.pytorch import *\n"
        "from flytekitplugins.pytorch.flyte2 import Elastic\n"
        "print('torch imported:', 'torch' in sys.modules)\n"
        "from flytekitplugins.pytorch import PyTorch"
    )
    output = run_command("python", "-c", code, check=False).stdout
    assert "torch imported: False" in output
    assert "ImportError: `PyTorch` is for flytekit, which is not installed" in output
