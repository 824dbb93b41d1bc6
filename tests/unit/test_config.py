import dataclasses
import warnings
from datetime import timedelta

import pytest
from flytekit import Resources, dynamic, task
from hypothesis import given
from hypothesis import strategies as st
from tasks.common import define_task

from flytekitplugins import kfpytorch
from flytekitplugins.pytorch import CleanPodPolicy, Elastic, Master, PyTorch, RestartPolicy, RunPolicy, Worker
from flytekitplugins.pytorch.flyte.config import get_settings


@pytest.mark.parametrize(
    ("config", "node_count"),
    [
        (PyTorch(), 1),
        (PyTorch(num_workers=0), 1),
        (PyTorch(worker=Worker(replicas=0)), 1),
        (PyTorch(num_workers=" 2 "), 3),
        (PyTorch(worker=Worker(replicas="2")), 3),
        (PyTorch(num_workers=2, worker=Worker(replicas=2)), 3),
        (PyTorch(num_workers=2.0, worker=kfpytorch.Worker(image="x")), 3),
        (Elastic(nnodes="1:1"), 1),
        (Elastic(nnodes=" 2 : 4 "), 4),
    ],
)
def test_node_count_accepts_strings_and_floats(config, node_count):
    assert get_settings(config).max_nodes == node_count


def test_strings_and_timedeltas_are_parsed():
    config = PyTorch(nproc_per_node=" AUTO ", join_timeout=timedelta(minutes=1), stall_timeout="90", log_ranks="3, 0")
    settings = get_settings(config)
    assert (settings.nproc_per_node, settings.join_timeout, settings.stall_timeout) == ("auto", 60, 90)
    assert settings.log_ranks == [0, 3]
    assert PyTorch(increase_shared_mem="False").increase_shared_mem is False


@pytest.mark.parametrize(
    ("kind", "fields", "expected_text"),
    [
        *(
            (PyTorch, {"num_workers": invalid_value}, "`num_workers` must be an integer")
            for invalid_value in (-1, True, 1.5, "two", 2**31)
        ),
        *(
            (PyTorch, {"nproc_per_node": invalid_value}, '`nproc_per_node`.*"auto"')
            for invalid_value in (0, "cpu", None, True, 2.5)
        ),
        *(
            (Elastic, {"nnodes": invalid_value}, "`nnodes`.*min:max")
            for invalid_value in (0, "3:1", "0:2", "1:2:3", "", True, 1.5)
        ),
        *(
            (PyTorch, {"join_timeout": invalid_value}, "`join_timeout`.*seconds")
            for invalid_value in (0, -1, "soon", float("nan"), True)
        ),
        (PyTorch, {"worker": Worker(replicas=-1)}, "`worker.replicas`"),
        (PyTorch, {"worker": Worker(image="x")}, "no count"),
        (PyTorch, {"worker": Worker(restart_policy=RestartPolicy.NEVER)}, "no count"),
        (PyTorch, {"num_workers": 0, "worker": Worker(replicas=2)}, "disagree"),
        (PyTorch, {"worker": 2}, "`worker` must be a `Worker`"),
        (PyTorch, {"master": Worker()}, "`master` must be a `Master`"),
        (PyTorch, {"master": Master(image=3)}, "`master.image`"),
        (PyTorch, {"master": Master(limits={"gpu": 1})}, "`master.limits`"),
        (PyTorch, {"master": Master(restart_policy=CleanPodPolicy.ALL)}, "RestartPolicy.ALWAYS"),
        (PyTorch, {"run_policy": RunPolicy(backoff_limit=-1)}, "`run_policy.backoff_limit`"),
        (PyTorch, {"run_policy": RunPolicy(active_deadline_seconds=0)}, "`run_policy.active_deadline_seconds`"),
        (PyTorch, {"run_policy": RunPolicy(ttl_seconds_after_finished=0.5)}, "ttl_seconds_after_finished"),
        (PyTorch, {"max_restarts": -1}, "`max_restarts`"),
        (PyTorch, {"log_ranks": [0, "first"]}, "`log_ranks`"),
        (Elastic, {"start_method": "thread"}, "`start_method`"),
        (Elastic, {"rdzv_configs": {"timout": 1}}, "`rdzv_configs`.*join_timeout"),
    ],
)
def test_invalid_value_error_names_the_field(kind, fields, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        kind(**fields)


@given(st.one_of(st.integers(), st.floats(), st.text(max_size=5), st.booleans(), st.lists(st.integers())))
def test_any_worker_count_is_parsed_or_rejected(value):
    try:
        config = PyTorch(num_workers=value)
    except ValueError as error:
        assert "`num_workers`" in str(error)
    else:
        assert type(config.num_workers) is int
        assert config.num_workers == float(value) >= 0


def test_config_modified_after_construction_is_validated():
    config = PyTorch()
    config.num_workers = -1
    with pytest.raises(ValueError, match="num_workers"):
        define_task(config)


def test_kfpytorch_enum_members_are_distinguished():
    def config(policy):
        return PyTorch(worker=kfpytorch.Worker(replicas=1, restart_policy=policy))

    always, never = config(kfpytorch.RestartPolicy.ALWAYS), config(kfpytorch.RestartPolicy.NEVER)
    assert always != never
    assert (get_settings(always).pods_are_restarted, get_settings(never).pods_are_restarted) == (True, False)
    assert len(set(RestartPolicy)) == len(set(CleanPodPolicy)) == 3


@pytest.mark.parametrize("name", ["PyTorch", "Elastic", "Master", "Worker", "RunPolicy"])
def test_fields_have_kfpytorch_order(name):
    reference = [field.name for field in dataclasses.fields(getattr(kfpytorch, name))]
    assert [field.name for field in dataclasses.fields(globals()[name])][: len(reference)] == reference


def test_rdzv_configs_set_the_timeouts():
    rdzv = {"timeout": 5, "join_timeout": "1200", "keep_alive_interval": 2, "last_call_timeout": 0, "read_timeout": 9}
    settings = get_settings(Elastic(nnodes=2, rdzv_configs=rdzv))
    assert (settings.join_timeout, settings.heartbeat_timeout, settings.last_call_timeout) == (1200, 6, 0)
    assert get_settings(Elastic(rdzv_configs=rdzv, join_timeout=900)).join_timeout == 900


@pytest.mark.parametrize(
    ("config", "options", "expected_text"),
    [
        (PyTorch(), {"limits": Resources(gpu="4")}, "4 GPUs"),
        (Elastic(nnodes=2), {"resources": Resources(gpu=2)}, "2 GPUs"),
        (PyTorch(Master(limits=Resources(gpu=2)), Worker(replicas=1, requests=Resources(gpu=8))), {}, "8 GPUs"),
        (PyTorch(run_policy=RunPolicy(backoff_limit=1)), {}, "`run_policy` cannot apply"),
        (PyTorch(Master(restart_policy=RestartPolicy.ALWAYS)), {}, "`master.restart_policy` cannot apply"),
        (PyTorch(worker=Worker(replicas=0, image="x")), {}, "`worker` cannot apply"),
    ],
)
def test_ineffective_config_warns_once(config, options, expected_text):
    with pytest.warns(UserWarning, match=expected_text) as caught:
        define_task(config, **options)
    assert [warning.filename for warning in caught] == [define_task.__code__.co_filename]


def test_valid_configs_do_not_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for config in (PyTorch(), Elastic(), PyTorch(num_workers=2)):
            define_task(config, limits=Resources(gpu=1))
        for count in (1, "auto"):
            define_task(PyTorch(nproc_per_node=count), limits=Resources(gpu=4))
    assert not caught


def test_async_and_dynamic_functions_are_rejected():
    async def train_async() -> None: ...

    with pytest.raises(AssertionError, match="async"):
        task(task_config=PyTorch())(train_async)
    with pytest.raises(ValueError, match="@dynamic"):
        dynamic(task_config=PyTorch())(lambda: None)
