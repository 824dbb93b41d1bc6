"""Runs first in each program that the tests start."""

import atexit
import gc
import json
import os

PACKAGE = "flytekitplugins.pytorch"


def call_after_import(module_name, function):
    import wrapt

    wrapt.register_post_import_hook(function, f"{PACKAGE}.{module_name}")


def override_constants():
    """Set the plugin's module constants that the environment names. See the fixture `set_constant`."""
    constants = json.loads(os.environ.get("TEST_CONSTANTS", "{}"))
    for name, value in constants.items():
        module_name, _, attribute = name.rpartition(".")
        call_after_import(module_name, lambda module, item=(attribute, value): setattr(module, *item))


override_constants()
if "TEST_WARM_SERVER" in os.environ:
    from forked_processes import patch_fork_server_start

    call_after_import("supervisor.forkserver", patch_fork_server_start)
# Garbage collection among torch's objects takes a fifth of a test program's time.
if os.environ.get("TEST_REDUCE_GC"):
    gc.set_threshold(100_000)
    atexit.register(lambda: "FLYTE_PYTORCH_IN_RANK" in os.environ or gc.freeze())
