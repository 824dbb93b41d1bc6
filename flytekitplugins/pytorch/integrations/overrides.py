"""Temporarily replaces attributes of a framework's objects, where it has no extension point."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def override_attributes(target: Any, **values: Any) -> Iterator[None]:
    """Set attributes on an instance for the block. Raise if the framework's version lacks one of them."""
    if missing_names := [name for name in values if not hasattr(target, name)]:
        raise RuntimeError(
            f"`resumable` needs {type(target).__name__}.{missing_names[0]}, which this version of the framework lacks. "
            "It is tested with Lightning 2.6 and transformers 5.27."
        )
    original_values = {name: vars(target)[name] for name in values if name in vars(target)}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(target).pop(name, None)
        vars(target).update(original_values)


def wrap_methods(target: Any, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace methods of an instance for the block. Each wrapper gets the original method as its first argument."""
    return override_attributes(
        target, **{name: partial(wrapper, getattr(target, name, None)) for name, wrapper in wrappers.items()}
    )
