"""Random generators: the global ones of Python, NumPy and torch, and those that an object owns."""

import functools
import logging
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import xxhash

from ..api.world import get_world
from ..diagnostics.stacks import is_library_file
from ..digests import SCALAR_TYPES

# The keys are stored in checkpoints.
GENERATOR_FACTORIES: dict[str, Callable[[], Any]] = {
    "torch": torch.Generator,
    "numpy": np.random.default_rng,
    "numpy legacy": np.random.RandomState,
    "python": random.Random,
}
_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAF_TYPES = (torch.Tensor, np.ndarray, np.generic, types.ModuleType, type, logging.Logger, random.SystemRandom)
_STATE_ACCESSOR_NAMES = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))
_MAX_OBJECTS, _MAX_CONTAINER_LENGTH = 5000, 100


def get_global_state() -> dict[str, Any]:
    version, internal_state, next_gaussian = random.getstate()
    state = {
        "python": (version, torch.tensor(internal_state, device="cpu"), next_gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(get_world().device)} if torch.cuda.is_initialized() else {})


def set_global_state(state: dict[str, Any]) -> None:
    version, internal_state, next_gaussian = state["python"]
    random.setstate((version, tuple(internal_state.tolist()), next_gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"], get_world().device)


@contextmanager
def preserve_global_state() -> Iterator[None]:
    state = get_global_state()
    try:
        yield
    finally:
        set_global_state(state)


def derive_seed(*values: Any) -> int:
    return xxhash.xxh3_64_intdigest(ascii(values).encode())


def seed_generators(generators: Iterable[Any], seed: int) -> None:
    """Give each generator its own seed. The modules `random`, `np.random` and `torch` stand for their global ones."""
    for index, generator in enumerate(generators):
        own_seed = derive_seed(seed, index)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(own_seed)
        else:
            generator.seed(own_seed if generator is random else own_seed & 0xFFFFFFFF)


def get_state_accessors(value: Any) -> tuple[Any, Any] | None:
    """Return the functions that get and set the state of a generator or of any other stateful object."""
    if isinstance(value, np.random.Generator):
        bit_generator = value.bit_generator
        return lambda: bit_generator.state, lambda state: setattr(bit_generator, "state", state)
    for getter, setter in _STATE_ACCESSOR_NAMES:
        if hasattr(value, getter) and hasattr(value, setter):
            return getattr(value, getter), getattr(value, setter)
    return None


def get_generator_kind(value: Any) -> str | None:
    """Return the key in `GENERATOR_FACTORIES`, or None if `value` is not a generator."""
    kinds = zip(GENERATOR_FACTORIES, _GENERATOR_TYPES, strict=True)
    return next((kind for kind, generator_type in kinds if issubclass(type(value), generator_type)), None)


def find_reachable_objects(root: Any) -> dict[str, Any]:
    """Return the objects that `root` refers to, nearest first, by paths that are the same in each process.

    Large containers hold samples, and are not searched.
    """
    objects: dict[str, Any] = {}
    visited_ids, queue = set[int](), deque([("", root)])
    while queue and len(objects) < _MAX_OBJECTS:
        path, value = queue.popleft()
        if (
            type(value) not in SCALAR_TYPES
            and id(value) not in visited_ids
            and not issubclass(type(value), _LEAF_TYPES)
        ):
            visited_ids.add(id(value))
            objects[path] = value
            queue.extend((f"{path}.{name}", child) for name, child in _iterate_references(value))
    return objects


def _iterate_references(value: Any) -> Iterator[tuple[Any, Any]]:
    value_type = type(value)
    if issubclass(value_type, dict | list | tuple):
        if len(value) <= _MAX_CONTAINER_LENGTH:
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            yield from ((key, item) for key, item in items if type(key) in (str, int))
    elif value_type is functools.partial:
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif value_type is types.MethodType:
        yield from (("self", value.__self__), ("func", value.__func__))
    elif value_type is types.FunctionType:
        yield "defaults", value.__defaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                yield name, cell.cell_contents
        if is_user_module(value.__module__):
            yield from ((name, value.__globals__.get(name)) for name in _iterate_global_names(value.__code__))
    elif not issubclass(value_type, _GENERATOR_TYPES):
        # A DataLoader's `_iterator` exists only once it has been read.
        yield from ((name, item) for name, item in getattr(value, "__dict__", {}).items() if name != "_iterator")
        for base in filter(lambda base: is_user_module(base.__module__), value_type.__mro__):
            for name, item in vars(base).items():
                is_slot = isinstance(item, types.MemberDescriptorType)
                yield f"{base.__name__}:{name}", getattr(value, name, None) if is_slot else item


def _iterate_global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_global_names(constant)


@functools.cache
def is_user_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return not is_library_file(file) if file else name == "__main__"
