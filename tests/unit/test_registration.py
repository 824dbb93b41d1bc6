import copy
import json
from collections import OrderedDict

import pytest
from fake_cluster import add_default_policies, make_serialization_settings, serialize_task
from flytekit import ImageSpec, PodTemplate, Resources, map_task, workflow
from flytekit.image_spec.image_spec import ImageBuildEngine, ImageSpecBuilder
from flytekit.tools.translator import get_serializable
from kubernetes.client import V1Container, V1PodSpec, V1ResourceRequirements, V1Volume, V1VolumeMount
from tasks.common import define_task

from flytekitplugins import kfpytorch, pytorch
from flytekitplugins.pytorch import CleanPodPolicy, Elastic, Master, PyTorch, RestartPolicy, RunPolicy, Worker


def get_primary_container(template):
    return next(c for c in template.k8s_pod.pod_spec["containers"] if c["name"] == "primary")


def get_role_resources(role):
    return {side: {e["name"]: e["value"] for e in entries} for side, entries in role["resources"].items()}


CONFIGS = [
    lambda p: p.PyTorch(num_workers=3),
    lambda p: p.PyTorch(worker=p.Worker(replicas=2)),
    lambda p: p.PyTorch(
        master=p.Master(restart_policy=p.RestartPolicy.ALWAYS, image="master:1"),
        worker=p.Worker(
            replicas=5,
            image="worker:1",
            requests=Resources(cpu="2", mem="2Gi"),
            limits=Resources(cpu="4", mem="2Gi", gpu="1"),
            restart_policy=p.RestartPolicy.FAILURE,
        ),
        run_policy=p.RunPolicy(p.CleanPodPolicy.ALL, 100, 200, 5),
    ),
    lambda p: p.Elastic(nnodes=2, nproc_per_node=4, start_method="fork", rdzv_configs={"join_timeout": 10}),
    lambda p: p.Elastic(nnodes="3", run_policy=p.RunPolicy(clean_pod_policy=p.CleanPodPolicy.RUNNING)),
]
# Two restarts for each pod. With a master, each worker's init container may also time out 4 times in `join_timeout`.
BACKOFF_LIMITS = [4 * 2 + 3 * 4, 3 * 2 + 2 * 4, 5, 2 * 2, 3 * 2]


@pytest.mark.filterwarnings("ignore:Configuring shared memory")
@pytest.mark.parametrize(("config", "backoff_limit"), list(zip(CONFIGS, BACKOFF_LIMITS, strict=True)))
def test_job_spec_equals_kfpytorch_spec(config, backoff_limit):
    actual, reference = serialize_task(define_task(config(pytorch))), serialize_task(define_task(config(kfpytorch)))
    assert (actual.type, actual.task_type_version) == ("pytorch", 1)
    assert actual.custom == add_default_policies(reference.custom, backoff_limit)
    assert actual.k8s_pod.pod_spec["volumes"][0]["emptyDir"] == reference.k8s_pod.pod_spec["volumes"][0]["emptyDir"]


@pytest.mark.parametrize("config", [PyTorch(), PyTorch(nproc_per_node=4), *(Elastic(n) for n in (1, "1", "1:1"))])
def test_one_node_registers_as_a_plain_task(config):
    template = serialize_task(define_task(config))
    assert template.type == "python-task"
    assert not template.custom


def test_elastic_workers_restart_on_failure():
    custom = serialize_task(define_task(Elastic(nnodes="1:3", nproc_per_node="auto"))).custom
    assert custom["workerReplicas"] == {"replicas": 3, "restartPolicy": "RESTART_POLICY_ON_FAILURE"}


def test_explicit_policies_are_kept():
    policy = RunPolicy(CleanPodPolicy.NONE, backoff_limit=0)
    config = PyTorch(Master(restart_policy="never"), Worker(replicas=1, restart_policy=RestartPolicy.NEVER), policy)
    assert 'Policy": "' not in json.dumps(serialize_task(define_task(config)).custom)
    assert serialize_task(define_task(config)).custom["runPolicy"] == {}


@pytest.mark.parametrize("own", [None, "File"])
def test_plain_pod_has_termination_message_policy(own):
    pod_template = PodTemplate(V1PodSpec(containers=[V1Container(name="primary", termination_message_policy=own)]))
    template = serialize_task(define_task(PyTorch(), pod_template=own and pod_template))
    assert get_primary_container(template)["terminationMessagePolicy"] == (own or "FallbackToLogsOnError")


@pytest.mark.parametrize("shared_memory", [True, False])
def test_master_applies_to_the_plain_pod(shared_memory):
    config = PyTorch(Master("big:1", limits=Resources(gpu=1)), increase_shared_mem=shared_memory)
    template = serialize_task(define_task(config, limits=Resources(mem="8Gi"), container_image="small:1"))
    if shared_memory:
        image = get_primary_container(template)["image"]
        limits = list(get_primary_container(template)["resources"]["limits"].values())
    else:
        image, limits = template.container.image, [entry.value for entry in template.container.resources.limits]
    assert (image, sorted(limits)) == ("big:1", ["1", "8Gi"])


def test_role_keeps_other_task_resources():
    config = PyTorch(worker=Worker(replicas=1, limits=Resources(gpu=1)))
    custom = serialize_task(
        define_task(config, requests=Resources(cpu="2", mem="8Gi"), limits=Resources(mem="9Gi"))
    ).custom
    expected = {"requests": {"CPU": "2", "MEMORY": "8Gi"}, "limits": {"GPU": "1", "MEMORY": "9Gi"}}
    assert get_role_resources(custom["workerReplicas"]) == expected
    assert get_role_resources(custom["masterReplicas"]) == {}


def test_role_resources_are_not_clamped_by_task_resources():
    worker = Worker(replicas=1, requests=Resources(mem="32Gi"), limits=Resources(cpu="500m", gpu=4))
    both = Resources(cpu=("1", "2"), mem=("4Gi", "8Gi"), gpu=("1", "1"))
    custom = serialize_task(define_task(PyTorch(worker=worker, nproc_per_node="auto"), resources=both)).custom
    expected = {"CPU": "500m", "MEMORY": "32Gi", "GPU": "4"}
    assert get_role_resources(custom["workerReplicas"]) == {"requests": expected, "limits": expected}


def test_role_keeps_pod_template_resources():
    container = V1Container(name="primary", resources=V1ResourceRequirements(limits={"memory": "6Gi"}))
    config = PyTorch(worker=Worker(replicas=1, limits=Resources(gpu=1)))
    custom = serialize_task(define_task(config, pod_template=PodTemplate(V1PodSpec(containers=[container])))).custom
    assert get_role_resources(custom["workerReplicas"]) == {"limits": {"GPU": "1", "MEMORY": "6Gi"}}


def test_role_images_are_built_and_resolved():
    built = []

    class RecordingBuilder(ImageSpecBuilder):
        def should_build(self, image_spec):
            return True

        def build_image(self, image_spec):
            built.append(image_spec.name)

    ImageBuildEngine.register("recorder", RecordingBuilder(), priority=-1)
    image = ImageSpec(name="gpu", builder="recorder")
    config = PyTorch(Master("{{.image.default.fqn}}:cpu"), Worker(image, replicas=1))
    custom = serialize_task(define_task(config)).custom
    assert built == ["gpu"]
    assert custom["workerReplicas"]["image"] == image.image_name()
    assert custom["masterReplicas"]["image"] == "registry.example/train:cpu"


def test_shared_pod_template_is_not_modified():
    pod = V1PodSpec(containers=[V1Container(name="proxy", image="p")], volumes=[V1Volume(name="shm", empty_dir={})])
    pod_template = PodTemplate(pod)
    before = copy.deepcopy(pod_template)
    for config in (PyTorch(), PyTorch(num_workers=1, shutdown_grace=100)):
        template = serialize_task(define_task(config, pod_template=pod_template))
        [mount], volumes = get_primary_container(template)["volumeMounts"], template.k8s_pod.pod_spec["volumes"]
        assert mount["mountPath"] == "/dev/shm/"
        assert volumes == [{"name": "shm", "emptyDir": {}}, {"name": mount["name"], "emptyDir": {"medium": "Memory"}}]
        assert "volumeMounts" not in template.k8s_pod.pod_spec["containers"][0]
    assert pod_template == before


def test_existing_shared_memory_mount_is_kept():
    container = V1Container(name="primary", volume_mounts=[V1VolumeMount(name="mine", mount_path="/dev/shm/")])
    template = serialize_task(define_task(PyTorch(), pod_template=PodTemplate(V1PodSpec(containers=[container]))))
    assert [mount["name"] for mount in get_primary_container(template)["volumeMounts"]] == ["mine"]
    assert serialize_task(define_task(PyTorch(), shared_memory="1Gi")).k8s_pod is None


@pytest.mark.parametrize(("grace", "own", "expected"), [(20, None, 30), (120, None, 130), (120, 600, 600), (60, 5, 70)])
def test_termination_grace_exceeds_shutdown_grace(grace, own, expected):
    pod_template = own and PodTemplate(V1PodSpec(containers=[], termination_grace_period_seconds=own))
    template = serialize_task(define_task(PyTorch(shutdown_grace=grace), pod_template=pod_template))
    assert template.k8s_pod.pod_spec.get("terminationGracePeriodSeconds") == expected


def get_node_count(template):
    settings = next(e["value"] for e in get_primary_container(template)["env"] if e["name"] == "FLYTE_PYTORCH_SETTINGS")
    workers = (template.custom or {}).get("workerReplicas", {}).get("replicas", 0)
    assert json.loads(settings)["max_nodes"] == workers + 1
    assert template.type == ("pytorch" if workers else "python-task")
    return workers + 1


@pytest.mark.parametrize("default", [0, 3])
def test_each_node_gets_its_own_override(default):
    train = define_task(PyTorch(num_workers=default))

    @workflow
    def flow():
        train()
        for workers in (2, 4, 0, 2):
            train().with_overrides(task_config=PyTorch(num_workers=workers))
        train()

    entities = OrderedDict()
    spec = get_serializable(entities, make_serialization_settings(), flow)
    templates = [e.template for e in entities.values() if hasattr(getattr(e, "template", None), "custom")]
    by_name = {template.id.name: template for template in templates}
    assert len(by_name) == len(templates)
    actual = [get_node_count(by_name[node.task_node.reference_id.name]) - 1 for node in spec.template.nodes]
    assert actual == [default, 2, 4, 0, 2, default]
    assert get_node_count(serialize_task(train)) == default + 1


def test_map_config_override_is_rejected():
    from tasks.basics import add_in_place

    @workflow
    def flow():
        map_task(add_in_place)(values=[]).with_overrides(task_config=PyTorch(num_workers=1))

    with pytest.raises(ValueError, match="with_config"):
        flow.compile()


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize(
    ("options", "settings", "expected"),
    [
        ({}, {}, ["0"]),
        ({"environment": {"PYTHONHASHSEED": "7"}}, {}, ["7"]),
        ({}, {"env": {"PYTHONHASHSEED": "7"}}, ["7"]),
        ({"container_image": ImageSpec(env={"PYTHONHASHSEED": "7"}, builder="noop", base_image="b:1")}, {}, []),
    ],
)
def test_hash_seed_is_registered_unless_set(shared_memory, options, settings, expected):
    template = serialize_task(define_task(PyTorch(increase_shared_mem=shared_memory), **options), **settings)
    pairs = (
        [entry.values() for entry in get_primary_container(template)["env"]]
        if shared_memory
        else template.container.env.items()
    )
    assert [value for name, value in pairs if name == "PYTHONHASHSEED"] == expected
