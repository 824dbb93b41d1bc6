"""For any combination of configs, roles, templates, overrides and maps, the backend creates the requested pods."""

import copy
import json
import re
from collections import OrderedDict
from dataclasses import replace

import fake_backend
import pytest
from fake_backend import GPU, Platform, get_primary_container, get_shared_memory_volume
from fake_cluster import make_serialization_settings
from flyteidl.admin.task_pb2 import TaskSpec as AdminSpec
from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flytekit import (
    FlyteContextManager,
    ImageSpec,
    PodTemplate,
    Resources,
    conditional,
    dynamic,
    map_task,
    task,
    workflow,
)
from flytekit.configuration import FastSerializationSettings
from flytekit.core.context_manager import FlyteEntities
from flytekit.core.node_creation import create_node
from flytekit.core.resources import ResourceSpec
from flytekit.models.task import TaskSpec, TaskTemplate
from flytekit.tools.translator import get_serializable
from hypothesis import given, settings
from hypothesis import strategies as st
from kubernetes.client import V1Container, V1EnvVar, V1PodSpec, V1ResourceRequirements, V1Volume, V1VolumeMount
from kubernetes.utils import parse_quantity
from programs import TESTS, run_command
from tasks import basics, mapped_tasks

from flytekitplugins import kfpytorch
from flytekitplugins.pytorch import Elastic, Master, PyTorch, Worker, with_config
from flytekitplugins.pytorch.cluster.pod import read_requested_gpu_count
from flytekitplugins.pytorch.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:.*would sit idle")
SMALL, BIG = Resources(cpu="1", mem="1Gi"), Resources(cpu="4", mem="6Gi", gpu="1")
NAMED_TEMPLATE = {
    "terminationGracePeriodSeconds": 300,
    "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}],
    "containers": [{"name": "primary", "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}],
}


@pytest.fixture(autouse=True)
def isolate_entities(monkeypatch):
    monkeypatch.setattr(FlyteEntities, "entities", [])


def test_function(x: int) -> int:
    return x


test_function.__test__ = False  # flytekit accepts a nested task function only if its name starts with "test_".


def define_task(config=None, **options):
    return task(test_function, task_config=config, **options)


def make_pod_template(grace=None, image=None, resources=None, mount=False, name="primary"):
    container = V1Container(name=name, image=image, env=[V1EnvVar(name="OWN", value="1")])
    container.resources = resources and V1ResourceRequirements(limits=resources, requests=resources)
    container.volume_mounts = [V1VolumeMount(name="own", mount_path="/dev/shm")] if mount else None
    pod = V1PodSpec(containers=[V1Container(name="proxy", image="proxy:1"), container])
    pod.volumes, pod.termination_grace_period_seconds = [V1Volume(name="own", empty_dir={})], grace
    return PodTemplate(pod, name, labels={"team": str(grace)})


def register_nodes(body, in_dynamic=False, **options):
    """Return the task template and the overrides of each node that `body` creates."""

    def test_flow() -> None:
        body()

    if in_dynamic:
        context = (
            FlyteContextManager.current_context()
            .with_serialization_settings(make_serialization_settings(**options))
            .build()
        )
        job = dynamic(test_flow).compile_into_workflow(context, test_flow).to_flyte_idl()
        nodes, templates = job.nodes, job.tasks
    else:
        entities = OrderedDict()
        nodes = (
            get_serializable(entities, make_serialization_settings(**options), workflow(test_flow))
            .template.to_flyte_idl()
            .nodes
        )
        templates = [spec.template.to_flyte_idl() for spec in entities.values() if isinstance(spec, TaskSpec)]
    by_name = {item.id.name: item for item in templates}
    assert all(item == by_name[item.id.name] for item in templates), "Flyte keeps one template for each name"
    leaves = [(node.array_node.node if node.HasField("array_node") else node).task_node for node in nodes]
    return [(by_name.get(leaf.reference_id.name), leaf.overrides) for leaf in leaves]


def build_pods(train, platform=None, **overrides):
    [node] = register_nodes(lambda: train(x=1).with_overrides(**overrides))
    return fake_backend.build_pod_specs(*node, platform)


def get_limits(pod):
    return get_primary_container(pod)["resources"]["limits"]


def get_pod_settings(pod):
    return Settings.from_env(fake_backend.get_env(get_primary_container(pod)))


@pytest.mark.filterwarnings("ignore:Configuring shared memory")
@pytest.mark.parametrize(
    ("recorded", "config", "role"),
    [
        ("plain", None, "master"),
        ("master", kfpytorch.PyTorch(num_workers=1), "master"),
        ("worker", kfpytorch.PyTorch(num_workers=1), "worker"),
        ("elastic", kfpytorch.Elastic(nnodes=2, nproc_per_node=2), "worker"),
    ],
)
def test_fake_backend_matches_recorded_pods(recorded, config, role):
    """These templates have the volume, and the lack of resources, that the recorded tasks were registered with."""
    own = kfpytorch.pod_template
    own.add_shared_mem_volume_to_pod_template(with_volume := PodTemplate())
    pod_specs = build_pods(define_task(config, pod_template=None if config else with_volume, container_image="img:1"))[
        role
    ]
    real = json.loads((TESTS / "data" / "pods" / f"{recorded}.json").read_text())
    assert all(pod_specs[key] == real[key] for key in ("volumes", "terminationGracePeriodSeconds"))
    assert all(
        get_primary_container(pod_specs)[key] == real["containers"][0][key]
        for key in ("image", "resources", "volumeMounts")
    )


@pytest.mark.filterwarnings("ignore:Configuring shared memory")
def test_fake_backend_reproduces_real_backend_pitfalls():
    """These effects of kfpytorch's unmodified spec were observed on the real backend."""
    master = kfpytorch.Master(limits=Resources(mem="8Gi"))
    naive = define_task(kfpytorch.PyTorch(master, num_workers=1), requests=SMALL, limits=SMALL)
    pod_specs = build_pods(naive, requests=BIG, limits=BIG)
    assert (get_limits(pod_specs["master"]), get_limits(pod_specs["worker"])[GPU]) == (
        {"cpu": "500m", "memory": "8Gi"},
        "1",
    )
    assert get_shared_memory_volume(build_pods(naive, pod_template=PodTemplate(labels={"a": "b"}))["worker"]) is None
    assert get_limits(build_pods(naive, Platform(limits={GPU: "1"}), limits=Resources(gpu="2"))["worker"])[GPU] == "1"
    for platform, overrides in ((Platform(templates={"": NAMED_TEMPLATE}), {}), (None, {"shared_memory": "1Gi"})):
        with pytest.raises(fake_backend.RejectedError):
            build_pods(naive, platform, **overrides)


@pytest.mark.parametrize("workers", [0, 1])
def test_role_changes_only_the_fields_it_sets(workers):
    train = define_task(PyTorch(Master("master:1", limits=Resources(mem="8Gi")), num_workers=workers), limits=SMALL)
    pod_specs = build_pods(train, requests=BIG, limits=BIG, container_image="override:1")
    assert (get_limits(pod_specs["master"]), get_primary_container(pod_specs["master"])["image"]) == (
        {"cpu": "4", "memory": "8Gi", GPU: "1"},
        "master:1",
    )
    if workers:
        assert (get_limits(pod_specs["worker"])["memory"], get_primary_container(pod_specs["worker"])["image"]) == (
            "6Gi",
            "override:1",
        )


@pytest.mark.parametrize("as_override", [False, True])
def test_pod_template_devices_are_kept(as_override):
    own = {"cpu": "2", "memory": "2Gi", "amd.com/gpu": "2", "rdma/ib": "1", "hugepages-2Mi": "1Gi"}
    options = {"pod_template": make_pod_template(resources=own)}
    train = define_task(PyTorch(Master(limits=Resources(mem="8Gi"))), **({} if as_override else options))
    pod = build_pods(train, **(options if as_override else {}))["master"]
    assert get_limits(pod) == own | {"memory": "8Gi"}
    assert read_requested_gpu_count(fake_backend.get_env(get_primary_container(pod))) == 2


def test_role_merges_over_default_resources():
    defaults = ResourceSpec(Resources(cpu="3"), Resources(cpu="3", mem="2Gi"))
    for workers in (0, 1):
        train = define_task(PyTorch(Master(limits=Resources(mem="8Gi")), num_workers=workers))
        [node] = register_nodes(lambda train=train: train(x=1), default_resources=defaults)
        assert get_limits(fake_backend.build_pod_specs(*node)["master"]) == {"cpu": "3", "memory": "8Gi"}


@pytest.mark.parametrize(
    ("configured_grace", "own", "named_grace", "pod_grace", "rank_grace"),
    [
        (None, None, 300, 300, 20),
        (None, 600, None, 600, 590),
        (None, 5, None, 30, 20),
        (60, None, 300, 70, 60),
        (60, 300, 300, 300, 60),
        (10, None, 5, 30, 10),
    ],
)
@pytest.mark.parametrize("as_override", [False, True])
def test_termination_grace_covers_shutdown_grace(
    configured_grace, own, named_grace, pod_grace, rank_grace, as_override
):
    options = {"pod_template": make_pod_template(own)}
    config = PyTorch(**({"shutdown_grace": configured_grace} if configured_grace else {}))
    train = define_task(config, pod_template_name="team", **({} if as_override else options))
    platform = Platform(templates={"team": {"terminationGracePeriodSeconds": named_grace} if named_grace else {}})
    pod = build_pods(train, platform, **(options if as_override else {}))["master"]
    assert (pod["terminationGracePeriodSeconds"], get_pod_settings(pod).shutdown_grace) == (pod_grace, rank_grace)


def test_shared_memory_size_can_be_overridden():
    pod = build_pods(define_task(PyTorch(num_workers=1)), shared_memory="1Gi")["worker"]
    assert get_shared_memory_volume(pod)["emptyDir"] == {"medium": "Memory", "sizeLimit": "1Gi"}


def test_override_renames_the_task_only_if_its_template_changes():
    train = define_task(PyTorch(num_workers=1, nproc_per_node="auto"))

    def body():
        train(x=1).with_overrides(limits=SMALL, container_image="other:1", pod_template=PodTemplate(labels={"a": "b"}))
        train(x=1).with_overrides(limits=BIG)
        train(x=1).with_overrides(task_config=PyTorch(num_workers=3, nproc_per_node=8))
        with_config(train, Elastic("2:8"))(x=1)

    names = [re.sub("_[0-9a-f]{8}$", "", item.id.name).removeprefix(train.name) for item, _ in register_nodes(body)]
    assert names == ["", "_2xauto", "_4x8", "_2to8x1"]


def test_overrides_commute():
    train = define_task(PyTorch(Master("master:1", limits=Resources(mem="8Gi"))))
    changes = [{"limits": BIG}, {"container_image": "other:1"}, {"task_config": PyTorch(num_workers=1)}]

    def body():
        for order in (changes, changes[::-1]):
            node = create_node(train, x=1)
            for change in order:
                node.with_overrides(**change)

    for node in register_nodes(body):
        pod = fake_backend.build_pod_specs(*node)["master"]
        assert (get_limits(pod)["memory"], get_primary_container(pod)["image"]) == ("6Gi", "other:1")


def test_map_nodes_share_one_template():
    train = define_task(PyTorch(nproc_per_node="auto"), limits=Resources(gpu="8"))
    shared, labeled = map_task(train), PodTemplate(labels={"a": "b"})

    @workflow
    def elsewhere(x: int) -> list[int]:
        branch = conditional("c").if_(x > 1).then(shared(x=[x]).with_overrides(limits=Resources(gpu="2")))
        return branch.else_().fail("no")

    def body():
        map_task(train)(x=[1])
        shared(x=[1]).with_overrides(pod_template=labeled)

    for node in register_nodes(body, fast_serialization_settings=FastSerializationSettings(True, ".", "s3://code")):
        pod = fake_backend.build_pod_specs(*node)["master"]
        assert (
            get_shared_memory_volume(pod)
            and read_requested_gpu_count(fake_backend.get_env(get_primary_container(pod))) == 2
        )
        assert (
            get_primary_container(pod)["args"][0] == "pyflyte-fast-execute"
            and "pyflyte-map-execute" in get_primary_container(pod)["args"]
        )
    assert labeled == PodTemplate(labels={"a": "b"})


def test_unsupported_overrides_are_rejected():
    train = define_task(PyTorch(Master(limits=Resources(mem="8Gi")), num_workers=1))
    with pytest.raises(ValueError, match="Give them to `Master` and `Worker`"):
        register_nodes(lambda: map_task(train)(x=[1]).with_overrides(limits=BIG))
    with pytest.raises(ValueError, match="with_config"):
        register_nodes(lambda: map_task(with_config(train, PyTorch()))(x=[1]).with_overrides(task_config=PyTorch()))
    with pytest.raises(ValueError, match="runtime_packages"):
        PyTorch(worker=Worker(ImageSpec(runtime_packages=["rich"]), replicas=1))


def optional(*values):
    return st.sampled_from([None, *values])


amounts = st.builds(Resources, cpu=optional("500m", "4"), mem=optional("1Gi", "8Gi"), gpu=optional("0", "1", "4"))
sides = st.just({}) | st.fixed_dictionaries({}, optional={"requests": amounts, "limits": amounts})
templates = st.none() | st.builds(
    make_pod_template,
    optional(5, 600),
    optional("template:1"),
    optional({"memory": "2Gi", "amd.com/gpu": "2"}, {"cpu": "2", GPU: "2", "rdma/ib": "1"}),
    st.booleans(),
    st.sampled_from(["primary", "main"]),
)
options = st.builds(
    lambda own, **more: own | more,
    sides,
    container_image=optional("own:1", "own:2"),
    pod_template=templates,
    shared_memory=optional(None, "1Gi"),
)
role_fields = st.builds(lambda own, image: own | {"image": image}, sides, optional("role:1"))
shared_fields = st.fixed_dictionaries(
    {"nproc_per_node": st.sampled_from([1, "auto"]), "increase_shared_mem": st.booleans()},
    optional={"shutdown_grace": st.sampled_from([10, 100])},
)


@st.composite
def configs(draw):
    fields, workers = draw(shared_fields), draw(st.integers(0, 2))
    if draw(st.integers(0, 3)) == 0:
        return Elastic(nnodes=workers + 1, **fields)
    worker = Worker(**draw(role_fields)) if workers else None
    return PyTorch(Master(**draw(role_fields)), worker, num_workers=workers, **fields)


def check_resources(resources, plain_resources, role):
    for name in {*resources["limits"], *plain_resources["limits"]}:
        key = {"cpu": "cpu", "memory": "mem", GPU: "gpu"}.get(name, "other")
        requested = {side: getattr(getattr(role, side), key, None) for side in fake_backend.SIDES}
        actual = {side: resources[side].get(name) for side in fake_backend.SIDES}
        if set(requested.values()) == {None}:
            assert actual == {side: plain_resources[side].get(name) for side in fake_backend.SIDES}
        elif None in requested.values():
            assert all(actual[side] == value for side, value in requested.items() if value)
        elif 0 < parse_quantity(requested["requests"]) <= parse_quantity(requested["limits"]):
            assert actual == requested


def strip_plugin_fields(pod):
    pod = copy.deepcopy(pod)
    container = get_primary_container(pod)
    container["env"] = {k: v for k, v in fake_backend.get_env(container).items() if not re.match("FLYTE_PYT|PYTHON", k)}
    container["volumeMounts"] = [m for m in container.get("volumeMounts", []) if m["name"] != "flyte-pytorch-shm"]
    pod["volumes"] = [volume for volume in pod.get("volumes", []) if volume["name"] != "flyte-pytorch-shm"]
    for key in ("args", "command", "image", "resources", "terminationMessagePolicy"):
        container.pop(key, None)
    del pod["terminationGracePeriodSeconds"]
    return pod


uses = st.tuples(st.none() | configs(), st.sampled_from(["with_config", "override", "map"]), st.just({}) | options)


@settings(max_examples=150)
@given(configs(), options, st.lists(uses, min_size=1, max_size=3), st.booleans(), optional(NAMED_TEMPLATE))
def test_pod_equals_plain_task_pod_plus_role_and_config(config, own, uses, in_dynamic, base):
    FlyteEntities.entities.clear()
    before, platform = copy.deepcopy((own, uses)), Platform(templates={"": base})
    plain, train = define_task(**own), define_task(config, **own)

    def body(uses_plugin):
        for other, usage, overrides in uses:
            used = train if uses_plugin else plain
            if uses_plugin and other and usage == "override" and type(other) is type(config):
                overrides = overrides | {"task_config": other}
            elif uses_plugin and other:
                used = with_config(train, other)
            (map_task(used)(x=[1]) if usage == "map" else used(x=1)).with_overrides(**overrides)

    expected = register_nodes(lambda: body(False), in_dynamic)
    try:
        actual = register_nodes(lambda: body(True), in_dynamic)
    except ValueError as error:
        assert "A map's override" in str(error)
        jobs = [(other or config, overrides) for other, usage, overrides in uses if usage == "map"]
        assert any(isinstance(c, PyTorch) and c.num_workers and any(overrides.values()) for c, overrides in jobs)
        return
    assert (own, uses) == before

    for (other, usage, _), node, plain_node in zip(uses, actual, expected, strict=True):
        used = other or config
        try:
            [plain_pod] = fake_backend.build_pod_specs(*plain_node, platform).values()
        except fake_backend.RejectedError:
            continue
        pod_specs = fake_backend.build_pod_specs(*node, platform)
        nodes = used.nnodes if isinstance(used, Elastic) else used.num_workers + 1
        assert node[0].type == ("pytorch" if nodes > 1 else "python-task")
        for name, pod in pod_specs.items():
            role, pod_settings = getattr(used, name, Master()), get_pod_settings(pod)
            assert (pod_settings.max_nodes, pod_settings.nproc_per_node) == (nodes, used.nproc_per_node)
            assert strip_plugin_fields(pod) == strip_plugin_fields(plain_pod)
            assert get_primary_container(pod)["image"] == (role.image or get_primary_container(plain_pod)["image"])
            check_resources(
                get_primary_container(pod)["resources"], get_primary_container(plain_pod)["resources"], role
            )
            assert bool(get_shared_memory_volume(pod)) == bool(
                used.increase_shared_mem or get_shared_memory_volume(plain_pod)
            )
            assert pod["terminationGracePeriodSeconds"] >= pod_settings.shutdown_grace + 10
            assert base or pod["terminationGracePeriodSeconds"] >= plain_pod["terminationGracePeriodSeconds"]
            gpu_count = max(int(get_limits(pod).get(kind, 0)) for kind in (GPU, "amd.com/gpu"))
            requested_count = read_requested_gpu_count(
                fake_backend.get_env(get_primary_container(pod)) | {"RANK": str(int(name == "worker"))}
            )
            assert requested_count <= gpu_count if usage == "map" else requested_count == gpu_count


def test_each_mapped_config_has_its_own_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setattr("flytekit.core.local_cache.CACHE_LOCATION", str(tmp_path))
    monkeypatch.setattr("flytekit.core.local_cache.LocalTaskCache._initialized", False)
    assert tuple(mapped_tasks.map_two_configs()) == (["1:1x1"], ["1:1x2"])


def test_each_mapped_config_of_a_dynamic_reaches_its_pod(submit):
    parent = submit(mapped_tasks.map_in_dynamic).start()
    assert parent.finish().succeeded
    templates = DynamicJobSpec.FromString(parent.read("futures.pb")).tasks
    assert len({item.id.name for item in templates}) == 3
    index = {"BATCH_JOB_ARRAY_INDEX_VAR_NAME": "INDEX", "INDEX": "0"}
    job = submit(
        map_task(mapped_tasks.get_shape), {"x": [7]}, template=TaskTemplate.from_flyte_idl(templates[1]), env=index
    )
    assert job.start().finish().literals.literals["o0"].scalar.primitive.string_value == "7:1x2"


def test_node_pod_template_override_runs(submit):
    resized = with_config(basics.count_ranks, PyTorch(num_workers=1))
    [(pod_specs, overrides)] = register_nodes(
        lambda: resized().with_overrides(pod_template=make_pod_template(name="main"))
    )
    assert (
        submit(resized, template=TaskTemplate.from_flyte_idl(pod_specs), overrides=overrides).start().get_outputs() == 2
    )


def test_pod_with_fewer_gpus_than_requested_fails(submit, monkeypatch):
    config = PyTorch(worker=Worker(replicas=1, limits=Resources(gpu="2")), nproc_per_node="auto")
    train = with_config(basics.count_ranks, config)
    # CUDA_VISIBLE_DEVICES is empty in tests, which counts as the user's choice.
    assert submit(train).start().get_outputs() == 2
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    message = submit(train, env={"NVIDIA_VISIBLE_DEVICES": "none"}).start().get_failure().message
    assert re.search("requests 2 GPUs in this pod, and torch finds [01].*task_resources", message)


ROLE_IMAGES = """
from flytekit import ImageSpec, dynamic, task
from flytekit.image_spec.image_spec import ImageBuildEngine, ImageSpecBuilder
from flytekitplugins.pytorch import PyTorch, Worker, with_config

class Pushed(ImageSpecBuilder):
    def should_build(self, image_spec): return False
    def build_image(self, image_spec): raise AssertionError

ImageBuildEngine.register("pushed", Pushed())
own, other = (ImageSpec(name=name, requirements="needs.txt", builder="pushed") for name in ("own", "other"))

@task(task_config=PyTorch(worker=Worker(own, replicas=1)))
def train(): ...

resized = with_config(train, PyTorch(worker=Worker(other, replicas=2)))

@dynamic
def flow():
    train()
    resized()
"""


def test_role_image_is_built_for_a_dynamic(submit, tmp_path):
    (tmp_path / "role_images.py").write_text(ROLE_IMAGES)
    (tmp_path / "needs.txt").write_text("torch")  # The pod does not have it.
    run_command(
        "pyflyte", "--pkgs", "role_images", "serialize", "--image", "train:1", "workflows", "-f", ".", cwd=tmp_path
    )
    specs = {path.name.split("_", 1)[1]: path for path in tmp_path.glob("*_1.pb")}
    assert sorted(specs) == ["role_images.flow_1.pb", "role_images.train_1.pb"]
    spec = TaskSpec.from_flyte_idl(AdminSpec.FromString(specs["role_images.flow_1.pb"].read_bytes()))
    job = submit(mapped_tasks.map_in_dynamic, template=spec.template, env={"PYTHONPATH": str(tmp_path)}).start()
    assert (result := job.finish()).succeeded, result.message
    pod_specs = DynamicJobSpec.FromString(job.read("futures.pb")).tasks
    assert [
        get_primary_container(fake_backend.build_pod_specs(item)["worker"])["image"].split(":")[0] for item in pod_specs
    ] == ["own", "other"]


def call_count_ranks():
    return basics.count_ranks()


def test_override_in_a_helper_function_does_not_leak():
    @workflow
    def large() -> int:
        return call_count_ranks().with_overrides(task_config=PyTorch(nproc_per_node=2))

    @workflow
    def both() -> tuple[int, int, int]:
        own = call_count_ranks()
        for memory in ("1Gi", "2Gi"):
            node = create_node(basics.count_ranks)
            node.with_overrides(task_config=PyTorch(nproc_per_node=3), limits=replace(BIG, mem=memory, gpu=memory[0]))
        return large(), own, node.o0

    assert (tuple(both()), call_count_ranks()) == ((2, 1, 3), 1)
