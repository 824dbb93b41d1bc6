"""The name suffix of a resized task.

Flyte keys task templates and cached results by task name, so the hashed text must stay the same for a given config.
It has the form of a dataclass `repr`, but its class and field names are listed here and do not follow the code.
"""

import hashlib
from typing import Any

from ..settings import Settings
from .config import Config, Elastic, Master, PyTorch, RunPolicy, Worker
from .pods import Variant

_SUPERVISION_FIELDS = "join_timeout heartbeat_timeout shutdown_grace stall_timeout log_ranks"
# Public class and field names, in the order in which they are hashed.
HASHED_CONFIG_FIELDS: dict[type, str] = {
    PyTorch: f"master worker run_policy num_workers increase_shared_mem {_SUPERVISION_FIELDS} "
    "nproc_per_node max_restarts",
    Elastic: "nnodes nproc_per_node start_method monitor_interval max_restarts rdzv_configs increase_shared_mem "
    f"run_policy {_SUPERVISION_FIELDS}",
    Master: "image requests limits restart_policy",
    Worker: "image requests limits replicas restart_policy",
    RunPolicy: "clean_pod_policy ttl_seconds_after_finished active_deadline_seconds backoff_limit",
}


def make_name_suffix(config: Config, variant: Variant) -> str:
    """Return the topology and a digest of the arguments, such as "_4x8_a594a0d5"."""
    digest = hashlib.sha256(f"({_format_value(config)}, {_format_value(variant)})".encode()).hexdigest()
    return f"_{variant.settings.world_shape}_{digest[:8]}"


def _format_value(value: Any) -> str:
    fields: dict[str, Any]
    if isinstance(value, Variant):
        name = "Variant"
        fields = {"settings": value.settings, "gpus": value.gpus, "role_resources": value.role_resources}
    elif isinstance(value, Settings):
        name, fields = "Settings", value.to_dict()
    elif base := next((base for base in HASHED_CONFIG_FIELDS if isinstance(value, base)), None):
        name, fields = base.__name__, {key: getattr(value, key) for key in HASHED_CONFIG_FIELDS[base].split()}
    else:
        return repr(value)
    return f"{name}({', '.join(f'{key}={_format_value(item)}' for key, item in fields.items())})"
