"""`output_folder`: the directory to which ranks write their output files."""

from pathlib import Path

from ..node_paths import NodePaths, get_rank_node_paths
from .direct_call import get_call_directory
from .world import get_world


def output_folder() -> Path:
    """Return the local directory for output files. A task output that points into it gets the files of all nodes.

    It starts empty in each round. A checkpoint includes it, so a resume brings back the files of the skipped steps.
    During the task a rank sees only the files of its own node.

    Example:
        torch.save(scores, output_folder() / f"scores-{get_world().rank}.pt")
        return FlyteDirectory(output_folder())
    """
    path = require_node_paths("output_folder").output
    path.mkdir(parents=True, exist_ok=True)
    return path


def find_node_paths() -> NodePaths | None:
    """Return the paths of this rank's node, or of a direct call of a task function."""
    if (paths := get_rank_node_paths()) or get_world().world_size > 1:
        return paths
    return NodePaths(Path(call_directory)) if (call_directory := get_call_directory()) else None


def require_node_paths(function_name: str) -> NodePaths:
    if paths := find_node_paths():
        return paths
    if get_world().world_size > 1:
        raise RuntimeError(
            f"`{function_name}()` needs a supervisor to merge the files of several nodes. Under torchrun or SLURM "
            "it works in a task on one node. Otherwise, write to a shared file system."
        )
    raise RuntimeError(f"`{function_name}()` works in a PyTorch task, and in a call of `task.task_function`.")
