"""`run_script`: runs an existing training script in a rank, as `python` would."""

import gc
import io
import numbers
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..rank_context import get_job_context
from ..validation import make_value_error
from .process_group import close_default_group, is_group_open

type Argument = str | float | os.PathLike[str]


def run_script(script: str | os.PathLike[str], /, *args: Argument) -> None:
    """Run a Python script or module in this rank as `__main__`, and return when it ends with status 0.

    Call it in a task function, instead of `torchrun script args`. The script's own exception propagates, and
    any other exit status raises a `RuntimeError`. A process group that the script leaves open is closed.

    Args:
        script: The script's path, or "-m" to run the module that the first argument names.
        args: The arguments: strings, numbers and paths. Flyte's files and directories are downloaded.

    Example:
        @task(task_config=PyTorch(num_workers=1, nproc_per_node=8))
        def train(data: FlyteFile, rate: float) -> FlyteDirectory:
            run_script("train.py", "--data", data, "--lr", rate, "--out", output_folder())
            return FlyteDirectory(output_folder())
    """
    argv = [_format_argument(argument) for argument in (script, *args)]
    is_module = argv[0] == "-m"
    if is_module and len(argv) == 1:
        raise ValueError('`run_script("-m")` needs the name of a module next, as in `run_script("-m", "pkg.train")`.')
    if not is_module and not os.path.exists(argv[0]):
        raise FileNotFoundError(
            f"There is no script {argv[0]!r} in {os.getcwd()}. Pass each argument separately, and name a script "
            'next to the task\'s file as `Path(__file__).with_name("train.py")`. '
            "With fast registration, use `--copy all`."
        )
    argv, has_ever_initialized_group = argv[is_module:], is_group_open()
    name = argv[0]
    with _override_argv_and_path(argv, os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))):
        _run_as_main(name, is_module)
    gc.collect()  # Closes the files that the script left open, as exiting its process would.
    if not has_ever_initialized_group:
        close_default_group()


def _run_as_main(name: str, is_module: bool) -> None:
    script_globals: dict[str, Any] = {}
    try:
        if is_module:
            script_globals = runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            # Absolute, because `__file__` must stay right when the script changes its directory.
            script_globals = runpy.run_path(os.path.abspath(name), run_name="__main__")
    except SystemExit as exit_request:
        if exit_request.code not in (0, None):
            status = (
                f"status {int(exit_request.code)}"
                if isinstance(exit_request.code, int)
                else f"status 1: {exit_request.code}"
            )
            raise RuntimeError(f"{name} exited with {status}") from exit_request
        traceback = exit_request.__traceback__
        while traceback and traceback.tb_frame.f_globals.get("__name__") != "__main__":
            traceback = traceback.tb_next
        script_globals = traceback.tb_frame.f_globals if traceback else {}
        del traceback  # It references this frame, and that cycle would keep the script's objects alive.
    # The garbage collector may close a file before it flushes the buffer that wraps it.
    for value in script_globals.values():
        if issubclass(type(value), io.IOBase):
            with suppress(OSError, ValueError):
                value.flush()


def _format_argument(argument: Any) -> str:
    if not isinstance(argument, str | os.PathLike | numbers.Number):
        argument = get_job_context().download_path(argument)
    if isinstance(argument, str | os.PathLike):
        return str(os.fspath(argument))
    if isinstance(argument, numbers.Number):
        return str(argument)
    raise make_value_error("args", argument, "strings, numbers and paths, with a list unpacked by `*`")


@contextmanager
def _override_argv_and_path(argv: list[str], import_directory: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in (("argv", argv), ("path", [import_directory, *sys.path])):
            stack.callback(setattr, sys, name, getattr(sys, name))
            setattr(sys, name, value)
        # Hydra would print the script's exception and exit with status 1, which hides the cause.
        if "HYDRA_FULL_ERROR" not in os.environ:
            os.environ["HYDRA_FULL_ERROR"] = "1"
            stack.callback(os.environ.pop, "HYDRA_FULL_ERROR", None)
        yield
