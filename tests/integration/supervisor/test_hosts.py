"""Cross-pod cases between separate network namespaces, where loopback cannot hide a wrong advertised address."""

import network_hosts
import pytest
from programs import run_python
from tasks import basics, faults, stores
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch import Elastic, with_config

pytestmark = pytest.mark.skipif(bool(network_hosts.get_skip_reason()), reason=str(network_hosts.get_skip_reason()))


def parametrize_ip_versions(quick):
    """Both IP versions, of which `make test` runs one."""
    marks = {name: [pytest.mark.thorough] * (name != quick) for name in ("IPv4", "IPv6")}
    return pytest.mark.parametrize("on_hosts", [pytest.param(name, marks=marks[name]) for name in marks], indirect=True)


@pytest.fixture
def on_hosts(request, submit, tmp_path):
    network, jobs = network_hosts.Hosts(tmp_path, ipv6=request.param == "IPv6"), []

    def create_job(task, inputs=None, hide_master=False):
        jobs.append(submit(task, inputs, network=network))
        network.add(jobs[0].pods, unresolved=jobs[0].pods[:hide_master])
        return jobs[0]

    yield create_job
    for job in jobs:
        job.close()
    network.close()


@parametrize_ip_versions(quick=None)
@pytest.mark.usefixtures("log_waiting_early")
def test_worker_waits_for_master_hostname_to_resolve(on_hosts):
    job = on_hosts(with_topology(basics.count_ranks, "2x2"), hide_master=True).start()
    job.wait_until(lambda: f"Waiting for {job.pods[0]}" in job.read_log(1), "the worker to wait")
    job.network.write_hosts_files()
    assert job.get_outputs() == 4


@parametrize_ip_versions(quick="IPv6")
def test_each_round_reports_its_root_cause_across_hosts(on_hosts):
    job = on_hosts(with_config(faults.inject_fault, Elastic(nnodes=2, max_restarts=1)), {"fault": "cleanup"}).start()
    message = job.get_failure().message
    for round in (1, 2):
        assert f"Round {round}: Rank 1 (node 1, pod {job.pods[1]}) raised ValueError: the root cause" in message


@parametrize_ip_versions(quick="IPv4")
def test_partitioned_pod_is_a_system_error(on_hosts, tmp_path):
    job = on_hosts(
        with_topology(faults.run_until_released, "2x1", heartbeat_timeout=3, join_timeout=6),
        {"directory": str(tmp_path)},
    ).start()
    job.wait_until(lambda: len(read_markers(tmp_path, "round0")) == 2, "the ranks to start")
    job.network.partition(job.pods[1])
    result = job.get_failure()
    assert (result.retryable, result.is_system_error) == (True, True)
    assert f"Pod {job.pods[1]} was lost" in result.message
    assert f"Pod {job.pods[0]}, the leader, has exited or is unreachable" in job.read_log(1)


@parametrize_ip_versions(quick="IPv4")
def test_checkpoints_work_where_the_hostname_resolves_to_loopback(on_hosts):
    job = on_hosts(with_topology(stores.resume_after_kill, "2x1", max_restarts=1))
    job.network.use_node_hostnames()
    assert job.start().get_outputs()[0] == 5


def test_local_run_needs_no_hostname_or_network():
    code = "from tasks import basics, common\n"
    code += "print('ranks', [common.with_topology(basics.count_ranks, s)() for s in ('1x1', '2x1')])"
    script = 'hostname no-such-host && ip link set lo up && exec "$@"'
    output = run_python(code, wrapper=["unshare", "--net", "--uts", "sh", "-c", script, "sh"])
    assert "ranks [1, 2]" in output
    assert "Unable to resolve hostname" not in output
