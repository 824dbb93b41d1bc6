"""Output files that a resume at another world size has put on several nodes.

It cannot be known which rank will continue a file. So a copy that a node changes or deletes supersedes the others, and
an unchanged one is part of the output only through node 0.
"""

import json
from collections.abc import Iterable
from contextlib import suppress

from ..node_paths import NodePaths, replace_text
from .stamps import Stamp, Stamps, delete_unchanged_files

_RECORD_NAME = "copies.json"


def read_copies(paths: NodePaths) -> Stamps:
    """Return the stamps that the copies had when they were restored."""
    with suppress(FileNotFoundError):
        return {path: Stamp(*stamp) for path, stamp in json.loads((paths.scratch / _RECORD_NAME).read_text()).items()}
    return {}


def write_copies(paths: NodePaths, stamps: Stamps) -> None:
    if stamps or (paths.scratch / _RECORD_NAME).exists():
        replace_text(paths.scratch / _RECORD_NAME, json.dumps(stamps))


def delete_unchanged_copies(paths: NodePaths, relative_paths: Iterable[str] | None = None) -> None:
    """By default, delete all of them."""
    stamps = read_copies(paths)
    selected_paths = set(stamps) if relative_paths is None else stamps.keys() & relative_paths
    delete_unchanged_files(paths.output, stamps, selected_paths)
    write_copies(paths, {path: stamps[path] for path in stamps.keys() - selected_paths})
