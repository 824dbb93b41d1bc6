"""The decorator for tasks that test the core. Without flytekit, as on Python 3.15, it uses the Flyte 2 front end."""

import importlib.util

__all__ = ["HAS_FLYTEKIT", "FlyteFile", "PyTorch", "task", "with_config"]

if HAS_FLYTEKIT := importlib.util.find_spec("flytekit") is not None:
    from flytekit import FlyteFile, task

    from flytekitplugins.pytorch import PyTorch, with_config
else:
    from flyte.io import File as FlyteFile
    from flyte.models import NativeInterface

    from flytekitplugins.pytorch.flyte2.task import PyTorch, PyTorchTask

    class UnwrappedTask(PyTorchTask):
        __call__ = PyTorchTask.forward  # The SDK's own wraps each exception in a `RuntimeUserError`.

    def task(task_config):
        return lambda function: UnwrappedTask(
            name=function.__name__,
            func=function,
            interface=NativeInterface.from_callable(function),
            plugin_config=task_config,
        )

    def with_config(original, config):
        return original.override(plugin_config=config)
