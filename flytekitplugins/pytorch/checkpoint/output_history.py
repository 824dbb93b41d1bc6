"""What a rank knows of its node's output directory in one call of the task, which may run several trainings."""

from dataclasses import dataclass, field
from enum import Enum, auto

from ..node_paths import NodePaths
from ..repository.stamps import Stamps
from ..repository.tracked_directory import TrackedDirectory
from .open_files import OpenFileFinder


class LoadPurpose(Enum):
    LOOP = auto()  # A loop skips the checkpoint's steps.
    TRAINING = auto()  # The user's own loop does.
    UNKNOWN = auto()  # It may be a loop without an optimizer, or may fetch weights that were saved on the side.
    READING = auto()


@dataclass
class TrainingOutput:
    """Several `Checkpoints` objects may share this."""

    tracked: TrackedDirectory
    has_restored: bool = False
    has_saved: bool = False
    # The files that the program creates before its loop. A restart creates them again, even if the loop deletes them.
    initial_paths: set[str] = field(default_factory=set)
    initially_open_paths: set[str] | None = None  # None until the first load.

    @property
    def has_loaded(self) -> bool:
        return self.initially_open_paths is not None


class OutputHistory:
    def __init__(self, paths: NodePaths) -> None:
        self.paths, self.finder = paths, OpenFileFinder(paths.output)
        self.position = 0  # It counts the saves of all trainings, over all rounds and attempts.
        self.has_progressed = False  # Whether this call has saved a step that it did not load.
        self.restored_stamps: Stamps = {}
        self._trainings: dict[str, TrainingOutput] = {}

    def get_training(self, directory: str) -> TrainingOutput:
        return self._trainings.setdefault(directory, TrainingOutput(TrackedDirectory(self.paths.output)))

    def should_restore(self, training: TrainingOutput, purpose: LoadPurpose, stored_position: int) -> bool:
        """A load that skips no steps must not return the files to an earlier state."""
        if training.has_saved or purpose is LoadPurpose.READING:
            return False
        if purpose is LoadPurpose.LOOP:
            return True
        is_later = stored_position > self.position and not self.has_progressed
        return not training.has_restored and (purpose is LoadPurpose.TRAINING or is_later)

    def should_save(self, training: TrainingOutput) -> bool:
        """A training that saves without having loaded, beside one that has, is not what a restart resumes from."""
        return training.has_loaded or not any(other.has_loaded for other in self._trainings.values())
