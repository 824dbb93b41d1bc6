"""The messages that pods exchange."""

from dataclasses import dataclass, field
from enum import Enum

from ..diagnostics.process_result import FailureRole, ProcessResult
from ..repository.generations import NodeUpload
from ..serialization import JsonModel

# By checkpoint path, how many of a pod's ranks have left that snapshot in its memory, and the world size.
type SnapshotShares = dict[str, tuple[int, int]]


class Action(Enum):
    WAIT = "wait"
    RUN = "run"
    DRAIN = "drain"  # The ranks get SIGTERM and `shutdown_grace` to save.
    STOP = "stop"  # The round has failed: record the ranks' stacks, then terminate them.
    EXIT = "exit"


class Ending(Enum):
    """How a node's ranks have ended, as far as their persistent directory is concerned."""

    NONE = "none"
    RETURNED = "returned"
    CLEAN = "clean"  # They have exited by themselves after SIGTERM, so no save was under way.
    ABRUPT = "abrupt"


@dataclass(frozen=True)
class MirrorStatus(JsonModel):
    """The state of one node's persistent directory, from the moment when a rank asks for it."""

    is_restored: bool = False
    write_count: int = 0
    is_quiet: bool = False  # Whether the quiet period had passed without a write before any rank was interrupted.
    is_due: bool = False  # Whether it has changes that should be stored now.
    has_written_file: bool = False
    is_interrupted: bool = False
    ending: Ending = Ending.NONE
    answered_path: str = ""  # The generation that `upload` belongs to.
    upload: NodeUpload | None = None  # None if a write or an error has prevented it.


@dataclass(frozen=True)
class MirrorRequest(JsonModel):
    base_path: str | None = None  # The generation to restore, or "" if there is none. None until it is known.
    base_error: str = ""
    is_error_retryable: bool = False
    path: str = ""  # The generation to capture, in each node that still has its number in `write_counts`.
    write_counts: dict[int, int] = field(default_factory=dict)
    committed_path: str = ""
    is_interrupted: bool = False  # Whether a rank of any node has been.
    is_finished: bool = False


@dataclass(frozen=True)
class DesiredState(JsonModel):
    """From the leader to one pod. It holds the full desired state, so applying it twice is safe."""

    incarnation: str = ""  # A restarted pod ignores a state that was meant for its previous incarnation.
    action: Action = Action.WAIT
    round: int = -1
    node_rank: int = 0
    pod_count: int = 0
    store_port: int = 0  # 0 until the leader has opened the round's store.
    stack_request_count: int = 0
    mirror: MirrorRequest | None = None
    snapshots_to_upload: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PodStatus(JsonModel):
    """From one pod to the leader. `incarnation` is unique to one start of the pod's container."""

    incarnation: str
    nproc_per_node: int
    received_sigterm: bool = False
    round: int = -1
    store_port: int = 0  # The leader's own node hosts the round's store.
    # The highest-priority role among the ranks that have finished.
    failure_role: FailureRole = FailureRole.NONE
    any_returned: bool = False
    results: list[ProcessResult] | None = None  # None until every rank has finished.
    stack_reply_count: int = 0
    stacks: list[ProcessResult] = field(default_factory=list)
    metrics_json: str = ""  # The metrics of the round so far.
    pod_uid: str = ""  # See `get_pod_uid`.
    mirrors: dict[int, MirrorStatus] = field(default_factory=dict)  # By node rank.
    snapshots: SnapshotShares = field(default_factory=dict)  # It is empty while the ranks run.
    version: str = "an older version"


@dataclass(frozen=True)
class Heartbeat:
    """A pod's latest status, with times on the leader's clock."""

    status: PodStatus
    last_heartbeat_time: float
    progress_time: float
    is_closed: bool = False  # Whether the pod has closed its connection, which a lost machine does not do.
