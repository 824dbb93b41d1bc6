"""Takes apart and rebuilds tensor subclasses that wrap other tensors, such as quantized optimizer state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..repository.layout import MismatchError


@dataclass(frozen=True)
class FlattenedTensor:
    class_name: str
    inner_tensors: dict[str, torch.Tensor]
    metadata: tuple[Any, Any, Any]  # The subclass's own context, and its shape and strides.


def is_wrapper(tensor: Any) -> bool:
    """Return whether `tensor` supports the protocol that `torch.compile` uses to look into a subclass."""
    return hasattr(tensor, "__tensor_flatten__") and not isinstance(tensor, DTensor) and not tensor.is_nested


def flatten(tensor: Any) -> FlattenedTensor | None:
    """Return None if the tensor's elements, or those of a DTensor's local shard, are all that it holds."""
    local: Any = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if not is_wrapper(local):
        return None
    names, context = local.__tensor_flatten__()
    inner_tensors = {name: getattr(local, name) for name in names}
    # Such a wrapper, as for FSDP2's float8 weights, only changes how the shard is used. It can then be resharded.
    if local is not tensor and [(inner.shape, inner.dtype) for inner in inner_tensors.values()] == [
        (local.shape, local.dtype)
    ]:
        return None
    return FlattenedTensor(_get_class_name(type(local)), inner_tensors, (context, tuple(local.shape), local.stride()))


def unflatten(flattened: FlattenedTensor, template: torch.Tensor) -> torch.Tensor:
    """If `template` is a DTensor, the result is sharded like it. No module is imported on a checkpoint's behalf."""
    matches = (
        subclass for subclass in iterate_subclasses(torch.Tensor) if _get_class_name(subclass) == flattened.class_name
    )
    if (subclass := next(matches, None)) is None:
        raise MismatchError(f"holds a tensor of the class {flattened.class_name}. Import it before the load.")
    context, shape, strides = flattened.metadata
    local = subclass.__tensor_unflatten__(flattened.inner_tensors, context, torch.Size(shape), strides)
    if not isinstance(template, DTensor):
        return local
    return DTensor.from_local(
        local, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )


def _get_class_name(tensor_class: type) -> str:
    return f"{tensor_class.__module__}.{tensor_class.__qualname__}"


def iterate_subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from iterate_subclasses(subclass)
