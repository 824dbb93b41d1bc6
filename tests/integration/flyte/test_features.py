"""Flyte's own features work in a rank as in a plain task."""

import json
import multiprocessing
import shutil
import tarfile

import pytest
from fake_cluster import serialize_task
from flyteidl.core import tasks_pb2
from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flytekit import FlyteContextManager, dynamic, task, workflow
from flytekit.configuration import FastSerializationSettings
from flytekit.core.type_engine import TypeEngine
from flytekit.models.task import TaskTemplate
from programs import run_notebook
from tasks import basics, features
from tasks.common import with_topology

from flytekitplugins.pytorch import PyTorch

pytestmark = pytest.mark.frameworks  # The tasks' module imports pandas.


def check_ranks(gathered_json, plain):
    contexts, directories = zip(*json.loads(gathered_json), strict=True)
    assert list(contexts) == [plain] * 4
    assert directories[0] == directories[1] != directories[2] == directories[3]


def test_local_rank_context_equals_plain_task_context(monkeypatch):
    gathered_json, _ = features.get_rank_contexts()
    for name, value in features.OPTIONS["environment"].items():  # flytekit sets these only in a pod.
        monkeypatch.setenv(name, value)
    check_ranks(gathered_json, json.loads(features.get_plain_context()))


def test_pod_rank_context_equals_plain_task_context(submit):
    plain, job = submit(features.get_plain_context), submit(features.get_rank_contexts)
    job.execution = plain.execution
    plain.start()
    check_ranks(job.start().get_outputs()[0], json.loads(plain.get_outputs()))
    metadata = job.wait().literals.literals["o1"].metadata
    assert metadata["card"] == "about o1"
    assert "_uap" in metadata
    assert b"from rank 0" in job.read("deck.html")
    assert "logged through Flyte" in job.read_log(1)


def test_decorated_task_forks_loader_workers_with_a_lambda():
    assert features.sum_loader_batches(n=4) == 2 * (6 + 2)


def test_loader_workers_use_the_default_start_method(run_task):
    """From Python 3.14 the default is "forkserver", whose workers import the data set's module."""
    assert tuple(run_task(features.load_with_default_start_method)) == (multiprocessing.get_all_start_methods()[0], 14)


@pytest.mark.parametrize("shape", ["1x1", "1x2"])
def test_process_pool_sigterm_does_not_stop_the_job(shape):
    assert with_topology(features.use_process_pool, shape)() == 1


def test_cached_task_runs_once(tmp_path):
    assert [features.touch_file_cached(directory=str(tmp_path)) for _ in range(2)] == [1, 1]
    assert len(list(tmp_path.iterdir())) == 2


def test_map_task_runs_locally_and_in_a_pod(submit):
    assert features.mapped_sum(n=[2, 4]) == [6, 16]
    inputs = TypeEngine.dict_to_literal_map(FlyteContextManager.current_context(), {"n": [2, 4]}, {"n": list[int]})
    index = {"BATCH_JOB_ARRAY_INDEX_VAR_NAME": "FLYTE_K8S_ARRAY_INDEX", "FLYTE_K8S_ARRAY_INDEX": "1"}
    result = submit(features.mapped_sum, inputs, env=index).start().finish()
    assert result.literals.literals["o0"].scalar.primitive.integer == 16


@pytest.mark.real_processes
def test_fast_registered_task_runs_in_a_pod(submit, tmp_path, monkeypatch):
    source = tmp_path / "shipped.py"
    source.write_text(
        "import os\nfrom flytekit import task\nfrom flytekitplugins.pytorch import PyTorch\n"
        "@task(task_config=PyTorch(nproc_per_node=2))\n"
        "def where() -> str:\n    return __file__ + os.environ['WORLD_SIZE']\n"
    )
    with tarfile.open(tmp_path / "fast.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    monkeypatch.syspath_prepend(tmp_path)
    where = __import__("shipped").where
    fast = FastSerializationSettings(True, ".", str(tmp_path / "fast.tar.gz"))
    job = submit(where, template=serialize_task(where, fast_serialization_settings=fast))
    assert job.start().get_outputs() == f"{job.directory}/pod0/shipped.py2"


NOTEBOOK = """
import os
from flytekit import task, workflow
from flytekitplugins.pytorch import PyTorch
from flytekitplugins.pytorch import with_config

@task(task_config=PyTorch())
def size() -> int:
    return int(os.environ["WORLD_SIZE"])

@workflow
def flow():
    size()
    with_config(size, PyTorch(nproc_per_node=2))()
"""
# What FlyteRemote does with a notebook's workflow, except for the upload.
REGISTER = """
import cloudpickle, gzip, fake_cluster, pathlib
from flytekit.remote.remote import _get_pickled_target_dict

pathlib.Path("pkl.gz").write_bytes(gzip.compress(cloudpickle.dumps(_get_pickled_target_dict(flow)[1])))
for i, node in enumerate(flow.nodes):
    pathlib.Path(f"{i}.pb").write_bytes(fake_cluster.serialize_task(node.flyte_entity).to_flyte_idl().SerializeToString())
"""


def test_notebook_workflow_runs_in_pods(submit, tmp_path):
    run_notebook([NOTEBOOK, REGISTER], tmp_path)
    jobs = []
    for node in range(2):
        template = tasks_pb2.TaskTemplate.FromString((tmp_path / f"{node}.pb").read_bytes())
        jobs.append(submit(basics.count_ranks, template=TaskTemplate.from_flyte_idl(template)))
        (jobs[-1].directory / "pod0").mkdir()
        shutil.copy(tmp_path / "pkl.gz", jobs[-1].directory / "pod0")
    assert [job.start().get_outputs() for job in jobs] == [1, 2]


def test_overrides_apply_locally():
    assert tuple(features.resize_in_workflow()) == (2, 1, 3)
    assert basics.count_ranks() == 1


def test_ambiguous_local_overrides_are_rejected():
    @workflow
    def flow():
        for workers in (1, 2):
            basics.count_ranks().with_overrides(task_config=PyTorch(num_workers=workers))

    with pytest.raises(ValueError, match="with_config"):
        flow()


def test_with_config_applies_in_a_local_dynamic():
    @dynamic
    def flow(nodes: int) -> int:
        return with_topology(basics.count_ranks, f"{nodes}x1")()

    assert flow(nodes=2) == 2


def test_rejected_task_does_not_break_a_later_dynamic():
    with pytest.raises(ValueError, match="disable_deck"):
        task(task_config=PyTorch(), enable_deck=True, disable_deck=True)(basics.count_ranks.task_function)
    assert serialize_task(features.resize_in_dynamic).type == "python-task"


@pytest.mark.thorough
def test_override_in_a_dynamic_reaches_the_pods(submit):
    parent = submit(features.resize_in_dynamic, {"workers": 1}).start()
    assert parent.finish().succeeded
    [template] = DynamicJobSpec.FromString(parent.read("futures.pb")).tasks
    assert submit(basics.count_ranks, template=TaskTemplate.from_flyte_idl(template)).start().get_outputs() == 2


@pytest.mark.thorough
def test_override_to_zero_workers_runs_in_a_plain_pod(submit):
    job = submit(with_topology(features.get_rank_contexts, "1x1"))
    assert job.template.type == "python-task"
    assert len(json.loads(job.start().get_outputs()[0])) == 1
