"""Parses a rank's stack, and summarizes it as a `StackLocation`."""

import itertools
import os
import re
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FrameType

from ..serialization import JsonModel, json_field

type Frame = tuple[str, int, str]  # File, line and function.

_MAX_FRAMES = 12
_MAX_RANK_RANGES = 8
PLUGIN_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WRAPPER_FUNCTION = re.compile(r"_|<|wrap|inner|decorate")
_COLLECTIVE_PATH = re.compile(r"torch/(distributed/|nn/parallel/|autograd/)")
# These three refer to the plugin's code by path and name. `tests/unit/test_private_names.py` checks them.
# The outermost frame of a child rank's main thread.
FORK_SERVER_FILE = f"{PLUGIN_DIRECTORY}/supervisor/forkserver_main.py"
TASK_CALLER = (f"{PLUGIN_DIRECTORY}/launcher/entrypoint.py", "call_task_function")
LAUNCHER_DIRECTORIES = tuple(f"{PLUGIN_DIRECTORY}/{name}/" for name in ("rank", "supervisor"))


@dataclass(frozen=True)
class StackLocation(JsonModel):
    label: str = json_field("label")  # "barrier (train.py:57)"
    stack: str = json_field("stack")
    in_collective: bool = json_field("in_collective")


def _select_thread_dump(dump: str) -> str:
    if "Current thread 0x" in dump:  # "Current thread's" introduces the C stack.
        return dump.rpartition("Current thread 0x")[2].split("\n\n")[0]
    # A thread that Python does not know has crashed, such as NCCL's watchdog. Use the main thread.
    threads = dump.split("\n\n")
    return next((thread for thread in threads if FORK_SERVER_FILE in thread), threads[0])


def format_crash_stack(dump: str) -> str:
    """Format the crashed thread's stack, without the frames outside the task function."""
    frames = list(itertools.takewhile(lambda frame: (frame[0], frame[2]) != TASK_CALLER, parse_dump(dump)))
    return f"Its stack (most recent call last):\n{_format_frames(frames)}" if frames else ""


def _format_frames(frames: Sequence[Frame]) -> str:
    return "\n".join(f'  File "{file}", line {line}, in {name}' for file, line, name in reversed(frames))


def parse_dump(dump: str) -> list[Frame]:
    """Return the frames of the signaled or crashed thread in faulthandler's output, innermost first."""
    thread = _select_thread_dump(dump)
    return [(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', thread)]


def find_main_thread_dump(dumps: str) -> str:
    """Return the first of `dumps` that contains the main thread's outermost frame, or is too deep to show it."""
    thread_dumps = dumps.split("Stack (most recent call first):")[1:]
    return next((dump for dump in thread_dumps if FORK_SERVER_FILE in dump or _is_truncated(dump)), "")


def _is_truncated(dump: str) -> bool:
    return dump.endswith("\n  ...\n")


def is_in_task(dump: str) -> bool:
    """Return whether `dump` is inside the task function. A truncated dump is too deep to be anywhere else."""
    return _is_truncated(dump) or any((file, name) == TASK_CALLER for file, _, name in parse_dump(dump))


def extract_frames(frame_walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frame_walk]


def is_library_file(file: str) -> bool:
    return "-packages/" in file or file.startswith((_STANDARD_LIBRARY, PLUGIN_DIRECTORY, "<frozen"))


def find_stack_location(frames: Sequence[Frame]) -> StackLocation | None:
    """Return the user's innermost line, labeled with the library function that it called, if any."""
    # In a pod, the frames outside the fork server's belong to the process that it was forked from.
    rank_frames = itertools.takewhile(lambda frame: frame[0] != FORK_SERVER_FILE, frames)
    frames = [frame for frame in rank_frames if not frame[0].startswith(LAUNCHER_DIRECTORIES)]
    if not frames:
        return None
    user_index = next((i for i, frame in enumerate(frames) if not is_library_file(frame[0])), None)
    if user_index is None:  # The user's code is an installed package.
        user_index = next((i for i, frame in enumerate(frames) if "/torch/" not in frame[0]), 0)
    file, line, function = frames[user_index]
    called_function = next(
        (name for _, _, name in reversed(frames[:user_index]) if not _WRAPPER_FUNCTION.match(name)), function
    )
    shown_frames = frames[max(0, user_index - _MAX_FRAMES // 2) :][:_MAX_FRAMES]
    return StackLocation(
        f"{called_function} ({os.path.basename(file)}:{line})",
        _format_frames(shown_frames),
        any(_COLLECTIVE_PATH.search(frame[0]) for frame in frames[:user_index]),
    )


def format_rank_ranges(ranks: Iterable[int]) -> str:
    """Return text such as "rank 3" or "ranks 0-2, 5"."""
    sorted_ranks = sorted(ranks)
    rank_ranges = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(sorted_ranks), lambda p: p[1] - p[0])
    ]
    text = ", ".join(
        f"{rank_range[0]}-{rank_range[-1]}" if len(rank_range) > 1 else str(rank_range[0])
        for rank_range in rank_ranges[:_MAX_RANK_RANGES]
    )
    if omitted_count := sum(map(len, rank_ranges[_MAX_RANK_RANGES:])):
        text += f" and {omitted_count} more"
    return f"rank{'s' * (len(sorted_ranks) > 1)} {text}"
