"""For a local rank that shares a GPU. Only that GPU is visible to it, so every GPU index must map to 0."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any


def remap_cuda_indices() -> None:
    """Call this in the main thread after torch is imported."""
    import torch

    def remap(device: Any) -> Any:
        if type(device) is list:
            return [remap(item) for item in device]
        if type(device) is int and device > 0:
            return 0
        if isinstance(device, str | torch.device) and re.fullmatch(r"cuda:[1-9]\d*", str(device)):
            return type(device)("cuda:0")
        return device

    class RemapDeviceMode(torch.overrides.TorchFunctionMode):
        """A function mode, as `torch.set_default_device` uses."""

        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in device_functions:
                args = tuple(map(remap, args))
            if kwargs and "device" in kwargs:
                kwargs = kwargs | {"device": remap(kwargs["device"])}
            return function(*args, **(kwargs or {}))

    def wrap_function(owner: Any, name: str, *parameters: str) -> None:
        """Remap `parameters` of a function that takes a device index but is not a tensor operation."""
        original: Callable[..., Any] = getattr(owner, name)
        signature = inspect.signature(original)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            bound_arguments = signature.bind(*args, **kwargs)
            bound_arguments.arguments.update(
                {key: remap(value) for key, value in bound_arguments.arguments.items() if key in parameters}
            )
            return original(*bound_arguments.args, **bound_arguments.kwargs)

        setattr(owner, name, wrapper)

    device_functions = (torch.device, torch.Tensor.to, torch.Tensor.cuda, torch._C._nn._parse_to)
    wrap_function(torch.cuda, "set_device", "device")
    wrap_function(torch.accelerator, "set_device_index", "device")
    wrap_function(torch.distributed, "init_process_group", "device_id")
    wrap_function(torch.distributed, "barrier", "device_ids")
    wrap_function(torch.nn.parallel.DistributedDataParallel, "__init__", "device_ids", "output_device")
    RemapDeviceMode().__enter__()
