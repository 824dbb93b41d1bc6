"""Builds a rank's environment: the variables that all ranks of a job share, and those of one rank."""

import ipaddress
import os
import resource
import socket
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from .. import devices, env_vars
from ..cluster.topology import ExternalLaunch, StoreAddress, Topology
from ..world import World

_DESCRIPTOR_LIMIT = 1 << 16  # Some programs close every possible descriptor, which takes long with a higher one.
# No library reads these on import, so a fork server can be reused when they change.
_PER_CALL_VARIABLES = (
    env_vars.SETTINGS,
    env_vars.REQUESTED_GPUS,
    env_vars.LOCAL_SHAPE,
    env_vars.RUN_ID,
    env_vars.TRACE,
    env_vars.VERIFY_RESUME,
    "PYTEST_CURRENT_TEST",
)


def build_job_env(topology: Topology, inherited_env: Mapping[str, str]) -> dict[str, str]:
    """Return `inherited_env` with the plugin's defaults, and without rank variables set by a shell or the operator."""
    # torch's own default. With torchrun's 1, a rank runs on with unreduced tensors until the watchdog aborts it.
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    if topology.local_rank_count > 1 and "OMP_NUM_THREADS" not in inherited_env:
        defaults["OMP_NUM_THREADS"] = str(max(1, _count_cpus() // topology.local_rank_count))
    if topology.local_rank_count > 1 or topology.has_peers:
        defaults |= _get_cpu_defaults(bool(topology.gpus))
    if topology.in_pod:
        defaults["PYTHONBREAKPOINT"] = "0"  # A pod has no terminal for the prompt.
    env = defaults | {name: value for name, value in inherited_env.items() if name not in RANK_VARIABLES}
    if not topology.has_peers:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return env


def restore_initial_values(env: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Return `env` with the variables `names` as they were when this process started. This needs /proc.

    The caller has also imported the user's module, and the value that it set would defeat each rank's `setdefault`.
    """
    environ_file = Path("/proc/self/environ")
    if not names or not environ_file.exists():
        return dict(env)
    initial_env = dict(entry.partition("=")[::2] for entry in os.fsdecode(environ_file.read_bytes()).split("\0"))
    return {name: value for name, value in env.items() if name not in names} | {
        name: initial_env[name] for name in names if name in initial_env
    }


def build_external_job_env(external: ExternalLaunch, inherited_env: Mapping[str, str]) -> dict[str, str]:
    """Under torchrun or SLURM, the launcher chooses thread counts and network interfaces."""
    return _get_cpu_defaults(external.gpu_count > 0) | dict(inherited_env)


def build_fork_server_env(job_env: Mapping[str, str]) -> dict[str, str]:
    return env_vars.INTERPRETER_DEFAULTS | {
        name: value for name, value in job_env.items() if name not in _PER_CALL_VARIABLES
    }


def build_rank_env(world: World, address: StoreAddress, error_file: str, output_directory: str) -> dict[str, str]:
    """Return torchrun's variables, the plugin's own, and `NODE_RANK`, which some libraries read."""
    rank_env = {
        "RANK": world.rank,
        "LOCAL_RANK": world.local_rank,
        "GROUP_RANK": world.node_rank,
        "NODE_RANK": world.node_rank,
        "ROLE_RANK": world.rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": world.world_size,
        "LOCAL_WORLD_SIZE": world.nproc_per_node,
        "GROUP_WORLD_SIZE": world.num_nodes,
        "ROLE_WORLD_SIZE": world.world_size,
        "MASTER_ADDR": address.host,
        "MASTER_PORT": address.port,
        "TORCHELASTIC_RUN_ID": address.run_id,
        "TORCHELASTIC_RESTART_COUNT": world.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": address.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": address.is_running,
        "TORCHELASTIC_ERROR_FILE": error_file,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT",
        env_vars.IN_RANK: 1,
        env_vars.OUTPUT_DIRECTORY: output_directory,
        env_vars.STORE_PORT: address.port,
    }
    return {name: str(value) for name, value in rank_env.items()}


RANK_VARIABLES = frozenset(build_rank_env(World(), StoreAddress("", 0, ""), "", ""))


def build_local_node_env(topology: Topology, node_rank: int, free_port: int) -> dict[str, str]:
    """Return the variables that Kubernetes and the operator would give a pod, for one node of a local run."""
    env = {
        "PET_NNODES": str(topology.local_node_count),
        "PET_NODE_RANK": str(node_rank),
        "PET_MASTER_ADDR": topology.host,
        "PET_MASTER_PORT": str(free_port),
    }
    if topology.gpus:
        env[devices.CUDA_VISIBLE_DEVICES] = ",".join(
            topology.get_rank_gpus(topology.create_worlds(0, 1, 0)[node_rank * topology.nproc_per_node])
        )
    return env


def build_interface_env(topology: Topology, job_env: Mapping[str, str]) -> dict[str, str]:
    """gloo advertises the host name's address, which the node's /etc/hosts may make loopback under `hostNetwork`."""
    if not topology.has_peers or "GLOO_SOCKET_IFNAME" in job_env or not _has_loopback_hostname():
        return {}
    import psutil

    with suppress(OSError):
        family, _, _, _, address = socket.getaddrinfo(topology.host, topology.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # This selects a route, and sends nothing.
            own_address = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(item.address == own_address for item in addresses):
                return {"GLOO_SOCKET_IFNAME": name}
    return {}


def _has_loopback_hostname() -> bool:
    """gloo also uses loopback if the name does not resolve."""
    with suppress(OSError):
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    return True


def raise_descriptor_limit() -> None:
    """A container may get a soft limit of 1,024, and the store and the user's gloo groups need one for each rank."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _DESCRIPTOR_LIMIT if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _DESCRIPTOR_LIMIT)
    if 0 <= soft_limit < limit:
        with suppress(OSError, ValueError):  # macOS has a lower limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))


def build_shared_gpu_env(topology: Topology, world: World) -> dict[str, str]:
    """NCCL rejects two ranks on one GPU of a host, so each rank gets its own host ID and they use sockets."""
    [gpu] = topology.get_rank_gpus(world)
    return {devices.CUDA_VISIBLE_DEVICES: gpu, "NCCL_HOSTID": f"flyte-rank-{world.rank}", env_vars.SHARES_GPU: "1"}


def build_rocm_env(rank_env: Mapping[str, str], inherited_env: Mapping[str, str]) -> dict[str, str]:
    """Copy `CUDA_VISIBLE_DEVICES` to an inherited `HIP_VISIBLE_DEVICES`, which would take precedence on ROCm."""
    is_overridden = devices.CUDA_VISIBLE_DEVICES in rank_env and devices.HIP_VISIBLE_DEVICES in inherited_env
    return {devices.HIP_VISIBLE_DEVICES: rank_env[devices.CUDA_VISIBLE_DEVICES]} if is_overridden else {}


def _count_cpus() -> int:
    """Return the CPU count of the pod's quota, which may be less than the machine's."""
    names_before_import = set(os.environ)
    import joblib  # Imported here, because it is slow to import.

    # Importing joblib sets this, which would prevent reusing the fork server.
    for name in {"KMP_INIT_AT_FORK"} - names_before_import:
        os.environ.pop(name, None)
    return joblib.cpu_count()


def _get_cpu_defaults(has_gpus: bool) -> dict[str, str]:
    """Without a GPU, accelerate and transformers ignore the other ranks unless `ACCELERATE_USE_CPU` is set."""
    return {} if has_gpus or devices.has_other_accelerator() else {"ACCELERATE_USE_CPU": "true"}
