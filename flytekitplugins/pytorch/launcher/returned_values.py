"""Prepares rank 0's return value, so that it is usable outside the job."""

import copyreg
import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from ..rank.exceptions import temporary_reducers


def unwrap_ddp(value: Any) -> Any:
    """Replace each DDP wrapper with its module, because the wrapper is useless outside its process group."""
    if (parallel := sys.modules.get("torch.nn.parallel")) is None:
        return value
    return _replace_nested(
        value, lambda item: item.module if type(item) is parallel.DistributedDataParallel else item, set()
    )


@contextmanager
def pickle_portable_tensors() -> Iterator[None]:
    """In the block, pickle every CUDA tensor as a CPU tensor, and reject a DTensor, at any depth of an output."""
    with temporary_reducers():
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            copyreg.pickle(torch.Tensor, lambda tensor: (tensor.cpu() if tensor.is_cuda else tensor).__reduce_ex__(2))
        if tensor_module := sys.modules.get("torch.distributed.tensor"):
            copyreg.pickle(tensor_module.DTensor, _reject_dtensor)
        yield


def _reject_dtensor(_: Any) -> NoReturn:
    raise TypeError(
        "a DTensor holds only this rank's shard. Gather it in every rank first, with `.full_tensor()` or "
        "`get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))`"
    )


def _replace_nested(value: Any, transform: Callable[[Any], Any], visited_ids: set[int]) -> Any:
    """Apply `transform` inside containers and dataclasses. A container without changed items keeps its identity."""
    value = transform(value)
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if id(value) in visited_ids or not (is_dataclass or isinstance(value, tuple | list | dict)):
        return value
    if is_dataclass:
        children: Any = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    else:
        children = value.items() if isinstance(value, dict) else enumerate(value)
    visited_ids.add(id(value))
    changed = {
        key: new
        for key, old in children
        if type(old) not in (int, float, str) and (new := _replace_nested(old, transform, visited_ids)) is not old
    }
    if changed and isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(changed.get(i, old) for i, old in enumerate(value))
    for key, new in changed.items():
        (object.__setattr__ if is_dataclass else type(value).__setitem__)(value, key, new)
    return value
