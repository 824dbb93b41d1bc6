"""The config fields that the front ends share, and their validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from . import validation
from .settings import Settings

Seconds = float | str | timedelta

_RDZV_KEYS = ("join_timeout", "timeout", "last_call_timeout", "keep_alive_interval", "keep_alive_max_attempt")
_RDZV_KEYS_WITHOUT_EFFECT = ("read_timeout", "close_timeout", "heartbeat_timeout")


class _Default(int):
    """A default value, which `is_default` can distinguish from an equal value that the user has passed."""


ONE_BY_DEFAULT, _JOIN_TIMEOUT, _HEARTBEAT_TIMEOUT, _SHUTDOWN_GRACE = map(_Default, (1, 900, 30, 20))


def is_default(value: object) -> bool:
    return isinstance(value, _Default)


@dataclass(kw_only=True)
class SupervisionFields:
    join_timeout: Seconds = _JOIN_TIMEOUT
    heartbeat_timeout: Seconds = _HEARTBEAT_TIMEOUT
    shutdown_grace: Seconds = _SHUTDOWN_GRACE
    stall_timeout: Seconds | None = None
    log_ranks: int | str | Sequence[int] | None = None


def normalize_fields(config: Any) -> None:
    """Parse, in place, the fields that every config declares itself."""
    if not is_default(config.nproc_per_node):
        config.nproc_per_node = validation.parse_nproc_per_node(config.nproc_per_node)
    config.max_restarts = validation.parse_int("max_restarts", config.max_restarts)
    config.increase_shared_mem = validation.parse_bool("increase_shared_mem", config.increase_shared_mem)


def build_settings(config: Any, **fields: Any) -> Settings:
    stall_timeout = config.stall_timeout
    return Settings(
        nproc_per_node=validation.parse_nproc_per_node(config.nproc_per_node),
        max_restarts=config.max_restarts,
        join_timeout=validation.parse_seconds("join_timeout", config.join_timeout),
        heartbeat_timeout=validation.parse_seconds("heartbeat_timeout", config.heartbeat_timeout),
        shutdown_grace=validation.parse_seconds("shutdown_grace", config.shutdown_grace, allow_zero=True),
        stall_timeout=None if stall_timeout is None else validation.parse_seconds("stall_timeout", stall_timeout),
        log_ranks=validation.parse_ranks("log_ranks", config.log_ranks),
        **fields,
    )


def build_elastic_settings(config: Any) -> Settings:
    """`config` also has the fields that `Elastic` takes from torch's launcher."""
    if str(config.start_method).strip().lower() not in ("spawn", "fork", "forkserver"):
        raise validation.make_value_error("start_method", config.start_method, '"spawn", "fork" or "forkserver"')
    validation.parse_seconds("monitor_interval", config.monitor_interval)
    known_keys = _RDZV_KEYS + _RDZV_KEYS_WITHOUT_EFFECT
    if not isinstance(config.rdzv_configs, Mapping) or not set(config.rdzv_configs) <= set(known_keys):
        raise validation.make_value_error(
            "rdzv_configs", config.rdzv_configs, f"a dict with keys among {', '.join(known_keys)}"
        )
    min_nodes, max_nodes = validation.parse_node_range(config.nnodes)
    rdzv = {
        key: validation.parse_seconds(f"rdzv_configs[{key!r}]", value, allow_zero=key == "last_call_timeout")
        for key, value in config.rdzv_configs.items()
    }
    settings = build_settings(
        config,
        min_nodes=min_nodes,
        max_nodes=max_nodes,
        elastic=True,
        last_call_timeout=rdzv.get("last_call_timeout", 30),
        pods_are_restarted=True,
    )
    if is_default(config.join_timeout):
        settings = replace(settings, join_timeout=rdzv.get("join_timeout", rdzv.get("timeout", _JOIN_TIMEOUT)))
    if is_default(config.heartbeat_timeout):
        heartbeat_timeout = rdzv.get("keep_alive_interval", 10) * rdzv.get("keep_alive_max_attempt", 3)
        settings = replace(settings, heartbeat_timeout=heartbeat_timeout)
    return settings


def list_gpu_warnings(config: Any, gpu_count: int) -> list[str]:
    if gpu_count <= 1 or not is_default(config.nproc_per_node):
        return []
    return [
        f"A pod requests {gpu_count} GPUs but runs one rank, so the others would sit idle. "
        'Set `nproc_per_node="auto"`, or `nproc_per_node=1` if one rank uses them all.'
    ]
