"""Decides which stored output files each node gets at a resume. The number of nodes may have changed."""

import stat
from collections.abc import Collection, Sequence

from .file_index import FileEntries, FileIndex, list_parents, make_index

# After a resize, the most recently written files are put on every node, up to this size in all.
MAX_COPIED_BYTES = 256 << 20


def drop_superseded(index: FileIndex, superseded_paths: Collection[str]) -> FileIndex:
    """Return `index` without the copies that another node has changed or deleted."""
    copies = set(index.metadata.get("copies", ()))
    dropped_paths = copies.intersection(superseded_paths)
    result = make_index({path: entry for path, entry in index.entries.items() if path not in dropped_paths}, [index])
    result.deleted = index.deleted | dict.fromkeys(dropped_paths, 0)
    result.metadata = index.metadata | {"copies": sorted(copies - dropped_paths)}
    return result


def redistribute(indexes: Sequence[FileIndex], ranks_by_node: Sequence[Sequence[int]], node: int) -> FileIndex:
    """Return the index of `node`. An entry's origin is the first and last rank of the node that wrote it."""
    entries: FileEntries = {}
    for index in indexes:  # As in the task's output, the first node's file takes precedence.
        entries |= {path: entry for path, entry in index.entries.items() if path not in entries}
    parents = {parent for path in entries for parent in list_parents(path)}
    own_entries, copies, remaining_bytes = {}, [], MAX_COPIED_BYTES
    nodes_by_origin = {origin: _find_nodes(origin, ranks_by_node) for origin in {e.origin for e in entries.values()}}
    for path, entry in sorted(entries.items(), key=lambda item: (-item[1].mtime_ns, item[0])):
        is_on_all_nodes = entry.size <= remaining_bytes
        remaining_bytes -= entry.size * is_on_all_nodes
        nodes = range(len(ranks_by_node)) if is_on_all_nodes else nodes_by_origin[entry.origin]
        if node in nodes and path not in parents:
            own_entries[path] = entry
            if len(nodes) > 1 and not stat.S_ISDIR(entry.mode):
                copies.append(path)
    result = make_index(own_entries, indexes)
    result.deleted = {path: 0 for index in indexes for path in index.deleted if path not in entries}
    result.metadata = {"copies": copies}
    return result


def _find_nodes(origin: tuple[int, ...], ranks_by_node: Sequence[Sequence[int]]) -> set[int]:
    """Return the nodes that now have the ranks of `origin`. If there are several, node 0 is among them."""
    first_rank, last_rank = (origin[0], origin[-1]) if origin else (0, 0)
    nodes = {node for node, ranks in enumerate(ranks_by_node) if any(first_rank <= rank <= last_rank for rank in ranks)}
    if not nodes:
        return {first_rank // max(1, last_rank - first_rank + 1) % len(ranks_by_node)}
    return nodes | {0} if len(nodes) > 1 else nodes
