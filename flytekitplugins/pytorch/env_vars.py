"""The names of the plugin's environment variables. `rank/environment.py` builds a rank's environment."""

import sys
from collections.abc import Mapping

from .validation import parse_bool, parse_int

# Set by the user.
LOCAL_SHAPE = "FLYTE_PYTORCH_LOCAL_SHAPE"
PRELOAD = "FLYTE_PYTORCH_PRELOAD"
VERIFY_RESUME = "FLYTE_PYTORCH_VERIFY_RESUME"

# Set at registration. A pod cannot read its settings from the decorator, because a workflow may override the config.
SETTINGS = "FLYTE_PYTORCH_SETTINGS"
REGISTERED_BY = "FLYTE_PYTORCH_REGISTERED_BY"
REQUESTED_GPUS = "FLYTE_PYTORCH_GPUS_ASKED"  # The leader's count and each follower's, such as "0,8".
POD_UID = "FLYTE_PYTORCH_POD_UID"  # Kubernetes fills it in.

# Set in each rank.
IN_RANK = "FLYTE_PYTORCH_IN_RANK"
OUTPUT_DIRECTORY = "FLYTE_PYTORCH_OUTPUT_FOLDER"
RUN_ID = "FLYTE_PYTORCH_RUN_ID"
SHARES_GPU = "FLYTE_PYTORCH_SHARES_GPU"
STORE_PORT = "FLYTE_PYTORCH_STORE_PORT"  # Unlike `MASTER_PORT`, the user does not change it.
TRACE = "FLYTE_PYTORCH_TRACE"  # The `TraceSettings` of one run under `VERIFY_RESUME`.

# Python reads these only at startup, so they are registered with the task unless the user has set them. A fixed hash
# seed gives a set the same iteration order in every rank, round and attempt. Unbuffered output is not lost in a crash.
INTERPRETER_DEFAULTS = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}


def is_preload_enabled(env: Mapping[str, str]) -> bool:
    # On macOS, the system frameworks that torch loads do not survive a fork.
    return parse_bool(PRELOAD, env.get(PRELOAD) or sys.platform == "linux")


def read_int(env: Mapping[str, str], name: str, default: int = 0, minimum: int = 0) -> int:
    """Return the integer in the variable `name`, or `default` if the variable is unset or empty."""
    return parse_int(name, env[name], minimum) if env.get(name) else default
