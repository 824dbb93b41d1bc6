"""`ClusterEnvironment`: the platform on which a job's processes were started."""

import signal
from abc import ABC, abstractmethod

from ..settings import Settings
from .topology import ExternalLaunch, Topology


class ClusterEnvironment(ABC):
    in_pod: bool

    @abstractmethod
    def resolve_topology(self, settings: Settings, env: dict[str, str]) -> Topology | ExternalLaunch:
        """Return this process's share of the job. `env` is the ranks' environment, and may be updated in place."""

    def get_replacement_exit_status(self) -> int:
        """Return the status with which a pod exits after SIGTERM, so that its controller replaces it."""
        return 128 + signal.SIGTERM
