"""The run-time settings of a job. At run time, `PyTorch` and `Elastic` differ only in these values."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .env_vars import REGISTERED_BY, SETTINGS
from .serialization import JsonModel, json_field
from .version import VERSION

SECONDS_AFTER_GRACE = 10  # The time that a pod gets to store its result after its ranks have stopped.
_UNCOUNTED_CRASH_LIMIT = 3


@dataclass(frozen=True)
class Settings(JsonModel):
    min_nodes: int = json_field("min_nodes")
    max_nodes: int = json_field("max_nodes")
    nproc_per_node: int | Literal["auto"] = json_field("nproc_per_node")
    max_restarts: int = json_field("max_restarts")
    join_timeout: float = json_field("join_timeout")
    heartbeat_timeout: float = json_field("heartbeat_timeout")
    shutdown_grace: float = json_field("shutdown_grace")
    stall_timeout: float | None = json_field("stall_timeout")
    log_ranks: list[int] | None = json_field("log_ranks")
    # Whether the pods are equal, so that none may exit with status 0 before the result is stored.
    elastic: bool = json_field("elastic", default=False)
    # How long the first round waits for more than `min_nodes`.
    last_call_timeout: float = json_field("last_call", default=0)
    # Whether the operator restarts a pod that fails.
    pods_are_restarted: bool = json_field("pods_return", default=False)

    @property
    def needs_child_process(self) -> bool:
        """Whether even a single rank needs a child process, so that it can be restarted or killed."""
        return self.max_restarts > 0 or self.stall_timeout is not None

    @property
    def world_shape(self) -> str:
        """The nodes and ranks per node in the form used in task names, such as "4x8" or "2to8xauto"."""
        return f"{f'{self.min_nodes}to' if self.has_node_range else ''}{self.max_nodes}x{self.nproc_per_node}"

    @property
    def has_node_range(self) -> bool:
        return self.min_nodes < self.max_nodes

    @property
    def uncounted_crash_limit(self) -> int:
        """How many container crashes of follower pods do not count against `max_restarts`."""
        return _UNCOUNTED_CRASH_LIMIT * self.has_node_range

    def to_env(self) -> dict[str, str]:
        return {SETTINGS: json.dumps(self.to_dict()), REGISTERED_BY: VERSION}

    @classmethod
    def read_registered(cls, env: Mapping[str, str]) -> "Settings":
        if (settings := cls.from_env(env)) is None:
            raise RuntimeError(f"{SETTINGS} is not set in this pod. Keep the `env` of the registered task.")
        return settings

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> "Settings | None":
        """Return the settings that the task was registered with, or None if `env` has none."""
        if SETTINGS not in env:
            return None
        stored = json.loads(env[SETTINGS])
        try:
            settings = cls.from_dict(stored)
            if unknown_keys := sorted(set(stored) - set(settings.to_dict())):
                raise LookupError(f"unknown keys {unknown_keys}")
        except (LookupError, ValueError) as error:
            raise RuntimeError(
                f"The task was registered with flytekitplugins-pytorch {env.get(REGISTERED_BY, '0.1.0')}, and the "
                f"image has {VERSION}, which cannot read its settings ({error}). Use one version for both."
            ) from None
        return settings
