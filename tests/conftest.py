import gc
import getpass
import importlib.util
import json
import os
import re
import tempfile
import uuid
from contextlib import ExitStack, closing
from unittest import mock

import pytest
from forked_processes import (
    BASE_LIBRARIES,
    FLYTE2_LIBRARIES,
    FRAMEWORK_LIBRARIES,
    SERVER_VARIABLE,
    patch_fork_server_start,
    run_warm_server,
)
from hypothesis import settings
from object_stores import open_s3_bucket
from programs import MARK, build_program_env, kill_marked_processes

from flytekitplugins.pytorch.report import page
from flytekitplugins.pytorch.supervisor import forkserver

HAS_FLYTEKIT = importlib.util.find_spec("flytekit") is not None

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

# Only the GPU tests make the GPUs visible to the programs that they start.
os.environ.setdefault("TEST_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}
os.environ["DO_NOT_TRACK"] = "1"  # Flyte 2's SDK reports to Sentry by default.
os.environ["OMP_NUM_THREADS"] = "1"  # Idle OpenMP threads spin, and take CPU time from other tests.
os.environ["TEST_REDUCE_GC"] = "1"  # See sitecustomize.py.
os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # With huge pages, importing torch takes a fifth less time.
gc.set_threshold(100_000)
patch_fork_server_start(forkserver)
# Later imports would set these variables, and each change of the environment starts a new fork server.
os.environ |= {"KMP_DUPLICATE_LIB_OK": "True", "KMP_INIT_AT_FORK": "FALSE"}
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
forkserver.pool.capacity = 5  # The tests alternate between a few sets of preloaded libraries.


def pytest_addoption(parser):
    parser.addoption("--real-processes", action="store_true", help="fork no process from a warm server")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """On Python 3.15, skip the modules that need flytekit."""
    report = yield
    if (
        report.failed
        and not HAS_FLYTEKIT
        and re.search(r"named 'flyte(kit|idl)'|is for flytekit", str(report.longrepr))
    ):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, "Skipped: needs flytekit")
    return report


def pytest_collection_finish():
    gc.freeze()  # pytest runs several full collections when it exits.


def pytest_configure(config):
    """Start the warm servers. With xdist, the workers inherit the controller's through the environment."""
    if hasattr(config, "workerinput"):
        return
    servers = ExitStack()
    config.add_cleanup(servers.close)
    for name, libraries in (
        ("BASE", BASE_LIBRARIES),
        ("FRAMEWORKS", FRAMEWORK_LIBRARIES),
        ("FLYTE2", FLYTE2_LIBRARIES),
    ):
        os.environ[f"{SERVER_VARIABLE}_{name}"] = servers.enter_context(run_warm_server(build_program_env(), libraries))


@pytest.fixture(autouse=True)
def select_warm_server(request):
    """Select the test's warm server by its markers. Afterwards, remove the variables that libraries have set."""
    markers = {marker.name for marker in request.node.iter_markers()}
    with mock.patch.dict(os.environ):
        if not (request.config.getoption("--real-processes") or markers & {"real_processes", "gpu"}):
            name = (
                "FLYTE2"
                if "flyte2" in markers or not HAS_FLYTEKIT
                else "FRAMEWORKS"
                if "frameworks" in markers
                else "BASE"
            )
            os.environ[SERVER_VARIABLE] = os.environ[f"{SERVER_VARIABLE}_{name}"]
        yield


@pytest.fixture(autouse=True, scope="module")
def freeze_imported_libraries():
    """A search for LR schedulers visits every object that is not frozen."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def submit(tmp_path):
    """Return a function that creates a `Job`, whose processes are killed after the test."""
    pytest.importorskip("flytekit")
    from fake_cluster import Job

    jobs = []

    def create_job(task, inputs=None, **options):
        jobs.append(Job(task, inputs or {}, tmp_path, **options))
        return jobs[-1]

    yield create_job
    for job in jobs:
        job.close()


@pytest.fixture
def submit_action(tmp_path, set_constant):
    """Return a function that creates a Flyte 2 `Action`, whose processes are killed after the test."""
    from fake_flyte2 import Action

    set_constant("cluster.job_set.LEADER_HOST", "localhost")
    with ExitStack() as actions:
        yield lambda task, inputs=None, **options: actions.enter_context(
            closing(Action(task, inputs or {}, tmp_path, **options))
        )


@pytest.fixture(params=["local", "pods"])
def run_task(request, submit):
    """Return a function that runs a task, locally or in pods, and returns its outputs."""
    if request.param == "local":
        return lambda task, **inputs: task(**inputs)
    return lambda task, **inputs: submit(task, inputs).start().get_outputs()


@pytest.fixture
def summaries(monkeypatch):
    """The `RunSummary` of each local call's final report."""
    captured, render_final_page = [], page.render_final_page
    monkeypatch.setattr(
        page,
        "render_final_page",
        lambda summary, rounds: captured.append(summary) or render_final_page(summary, rounds),
    )
    return captured


@pytest.fixture
def set_constant(monkeypatch):
    """Return a function that sets a module constant of the plugin, here and in the processes that the test starts."""
    constants = {}

    def set_value(name, value):
        monkeypatch.setattr(f"flytekitplugins.pytorch.{name}", value)
        constants[name] = value
        monkeypatch.setenv("TEST_CONSTANTS", json.dumps(constants))

    return set_value


@pytest.fixture
def log_waiting_early(set_constant):
    set_constant("supervisor.timing.FIRST_LOG_DELAY_SECONDS", 0.2)


@pytest.fixture
def short_root_cause_timeout(set_constant):
    """For a job whose root cause never reports an error."""
    set_constant("supervisor.coordinator.ROOT_CAUSE_TIMEOUT_SECONDS", 1)


@pytest.fixture
def mark():
    """An environment variable for the programs that a test starts.

    All processes that inherit it are killed afterwards.
    """
    value = f"test{uuid.uuid4().hex[:8]}/"
    yield {MARK: value}
    kill_marked_processes(value)


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """A bucket in an S3 server on loopback. `requests` is its log, and `use_in_flytekit` configures this process."""
    with open_s3_bucket(tmp_path_factory.mktemp("s3")) as bucket:

        def use_in_flytekit(sandbox_directory):
            from flytekit import FlyteContextManager
            from flytekit.configuration import DataConfig, S3Config
            from flytekit.core.data_persistence import FileAccessProvider

            s3 = S3Config(endpoint=bucket.env["FLYTE_AWS_ENDPOINT"], access_key_id="dummy", secret_access_key="dummy")
            access = FileAccessProvider(str(sandbox_directory), "s3://flyte/raw", DataConfig(s3=s3))
            return FlyteContextManager.with_context(FlyteContextManager.current_context().with_file_access(access))

        bucket.use_in_flytekit = use_in_flytekit
        yield bucket
