"""`BestCheckpoint`: a training's best score so far, and the checkpoint that has it."""

import math
import os
from contextlib import suppress
from typing import Any

from ..repository.layout import CheckpointRepository
from ..repository.manifest import CorruptionError, Manifest
from ..storage import redact_url
from ..validation import make_value_error


class BestCheckpoint:
    """Each checkpoint records which one was best at its time, so a resumed training sees none of its own future."""

    def __init__(self, repository: CheckpointRepository) -> None:
        self._repository = repository
        self.is_known = False  # Without a load, it must be looked up.
        self.reference: dict[str, Any] | None = None  # The manifest's "best".

    def assign(self, reference: dict[str, Any] | None) -> None:
        self.is_known, self.reference = True, reference

    def look_up(self, max_step: float = math.inf) -> dict[str, Any] | None:
        with suppress(CorruptionError):
            for path in self._repository.iterate_committed(is_best=True):
                if (manifest := self._repository.read_manifest(path))["step"] <= max_step:
                    return make_reference(path, manifest["score"])
        return None

    def find_path(self) -> str | None:
        paths = self._repository.iterate_committed(is_best=True)
        if not self.is_known:
            return next(paths, None)
        return next((path for path in paths if self.reference and path.endswith(f"/{self.reference['name']}")), None)

    def is_improved_by(self, score: float, mode: str) -> bool:
        if not math.isfinite(score):
            return False
        return not self.reference or (
            score < self.reference["score"] if mode == "min" else score > self.reference["score"]
        )

    def get_manifest_fields(self) -> Manifest:
        return {"best": self.reference} if self.reference else {}


def make_reference(path: str, score: float) -> dict[str, Any]:
    return {"name": os.path.basename(path), "score": score, "path": redact_url(path)}


def parse_score(score: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        return float(score.item() if hasattr(score, "item") else score)
    raise make_value_error("score", score, "a number, or a tensor with one element")


def parse_mode(mode: Any) -> str:
    if (text := str(mode).strip().lower()) not in ("min", "max"):
        raise make_value_error("mode", mode, '"min" if a lower score is better, or "max"')
    return text
