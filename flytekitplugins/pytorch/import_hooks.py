"""Defers work until the user's program imports torch."""

import sys
from collections.abc import Callable


def call_after_torch_import(callback: Callable[[], None]) -> None:
    """Call `callback` now if torch is imported, or else when it is.

    Importing torch here would load it before the user's program has configured it.
    """
    if "torch" in sys.modules:
        return callback()
    import wrapt

    wrapt.register_post_import_hook(lambda _: callback(), "torch")
