"""`NodePaths`: the local files and directories that a node's ranks share with each other and with their supervisor."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .env_vars import OUTPUT_DIRECTORY
from .storage import redact_url


@dataclass(frozen=True)
class NodePaths:
    root: Path

    @property
    def output(self) -> Path:
        return self.root / "output"

    @property
    def persistent(self) -> Path:
        return self.root / "persistent"

    @property
    def inputs(self) -> Path:
        return self.root / "inputs"

    @property
    def scratch(self) -> Path:
        """Like `output`, it is deleted before each round."""
        return self.root / "scratch"

    @property
    def snapshots(self) -> Path:
        return self.root / "snapshots"

    def record_checkpoint(self, step: int, path: str) -> None:
        """Tell the supervisor of the latest checkpoint, in a way that survives the rank."""
        with suppress(OSError):
            replace_text(
                self.root / "latest-checkpoint", f"The latest checkpoint, of step {step}, is {redact_url(path)}"
            )

    def read_checkpoint(self) -> str:
        with suppress(OSError):
            return os.fsdecode((self.root / "latest-checkpoint").read_bytes())
        return ""


def get_rank_node_paths() -> NodePaths | None:
    """Return None outside a rank, and under an external launcher with several nodes."""
    return NodePaths(Path(path).parent) if (path := os.environ.get(OUTPUT_DIRECTORY)) else None


def replace_text(path: Path, text: str) -> None:
    """Write `path` so that another process never reads a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    temporary_path.write_bytes(os.fsencode(text))
    temporary_path.replace(path)
