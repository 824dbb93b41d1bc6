"""What the pods of every controller have in common: their GPUs, and the leader's port."""

from collections.abc import Mapping, Sequence

from .. import devices
from ..env_vars import REQUESTED_GPUS
from ..log import log
from ..settings import Settings
from ..validation import parse_int

# The leader listens this far above the controller's port, which stays free for the user's torchrun or `tcp://` address.
LEADER_PORT_OFFSET = 1000


def get_leader_port(controller_port: str) -> int:
    return parse_int("the operator's port", controller_port, 1, 65535 - LEADER_PORT_OFFSET) + LEADER_PORT_OFFSET


def count_pod_ranks(settings: Settings, gpus: Sequence[str]) -> int:
    nproc_per_node = max(1, len(gpus)) if settings.nproc_per_node == "auto" else settings.nproc_per_node
    if 0 < len(gpus) < nproc_per_node:
        raise RuntimeError(
            f"`nproc_per_node={nproc_per_node}` needs {nproc_per_node} GPUs, and this pod has {len(gpus)}. Request "
            'more with `Resources(gpu=...)`, set `nproc_per_node="auto"`, or set CUDA_VISIBLE_DEVICES="".'
        )
    return nproc_per_node


def read_requested_gpu_count(env: Mapping[str, str]) -> int | None:
    """Return this pod's GPU request at registration. An override on a fetched task may have changed it since."""
    leader_count, _, follower_count = env.get(REQUESTED_GPUS, "").partition(",")
    requested_count = leader_count if env.get("RANK", "0") == "0" else follower_count
    return int(requested_count) if requested_count else None


def select_pod_gpus(env: dict[str, str]) -> list[str]:
    """Return the GPUs that this pod may use. GPUs that it can see without having requested any are hidden in `env`."""
    requested_count, gpus = read_requested_gpu_count(env), devices.list_visible_gpus(env)
    if requested_count == 0 and gpus and devices.has_unrequested_gpus(env):
        log.warning("The task requests no GPU, so the node's GPUs are hidden. Set CUDA_VISIBLE_DEVICES to use them.")
        env[devices.CUDA_VISIBLE_DEVICES] = ""
        return []
    has_too_few = requested_count and len(gpus) < requested_count
    if has_too_few and not devices.has_explicit_gpu_selection(env) and not devices.has_other_accelerator():
        raise RuntimeError(
            f"The task requests {requested_count} GPU{'s' * (requested_count != 1)} in this pod, and torch finds "
            f"{len(gpus)}. Flyte silently lowers `limits` to the platform's limit: raise `task_resources.limits.gpu`, "
            "or request fewer. "
            + ("" if gpus else "Also check that the image's torch is built with GPU support. ")
            + f"To run on the available GPUs, set {REQUESTED_GPUS}= for the execution."
        )
    return gpus
