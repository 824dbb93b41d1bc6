"""Lightning's checkpoint as an entry of the plugin's. It shares its tensors with the model's and the optimizers'."""

import io
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import prune

from ..checkpoint import tensors
from ..checkpoint.reader import CheckpointReader, EntryIndex
from ..checkpoint.state_entries import StateEntry
from .overrides import override_attributes

_PLACEHOLDER = b"<Lightning's tensor> "  # Followed by an index.


class LightningEntry(StateEntry):
    """As in Lightning, all ranks load rank 0's."""

    key = "Lightning's checkpoint"

    def __init__(self, loads_weights_only: bool) -> None:
        self._loads_weights_only = loads_weights_only
        self.tensors: list[torch.Tensor] = []
        self._data = b""

    def capture(self, trainer: Any) -> None:
        def replace_tensor(_: tensors.StatePath, value: Any) -> Any:
            if not tensors.is_dense(value):
                return value
            self.tensors.append(value)
            return b"%s%d" % (_PLACEHOLDER, len(self.tensors) - 1)

        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        module_versions = getattr(checkpoint.get("state_dict"), "_metadata", None)
        checkpoint = tensors.map_leaves(checkpoint, replace_tensor)
        if trainer.is_global_zero:
            self._data = tensors.serialize((checkpoint, module_versions))
            if self._loads_weights_only:
                _reject_unsafe_globals(io.BytesIO(self._data))

    def get_state(self) -> Any:
        return (torch.frombuffer(bytearray(self._data), dtype=torch.uint8), self.tensors) if self._data else None

    def read(self, reader: CheckpointReader) -> EntryIndex:
        data, self.tensors = reader.read(self)
        self._data = data.numpy().tobytes()
        return reader.indexes[self.key]

    def pop_checkpoint(self) -> dict[str, Any]:
        def insert_tensor(_: tensors.StatePath, value: Any) -> Any:
            is_placeholder = isinstance(value, bytes) and value.startswith(_PLACEHOLDER)
            return self.tensors[int(value.removeprefix(_PLACEHOLDER))] if is_placeholder else value

        checkpoint, module_versions = torch.load(io.BytesIO(self._data), "cpu", weights_only=self._loads_weights_only)
        checkpoint = tensors.map_leaves(checkpoint, insert_tensor)
        if module_versions:
            checkpoint["state_dict"]._metadata = module_versions
        self.tensors, self._data = [], b""
        return checkpoint


def save_file(trainer: Any, path: Path, loads_weights_only: bool) -> None:
    """Let a strategy that shards the model write its own files."""
    checkpoint_io = trainer.strategy._checkpoint_io
    if any(base.__name__ == "AsyncCheckpointIO" for base in type(checkpoint_io).__mro__):
        checkpoint_io = checkpoint_io.checkpoint_io  # The file must exist before the upload.
    with override_attributes(trainer.strategy, _checkpoint_io=checkpoint_io):
        trainer.save_checkpoint(path, weights_only=False)
    if loads_weights_only and trainer.is_global_zero and (file := path / "meta.pt" if path.is_dir() else path).exists():
        _reject_unsafe_globals(file)


def _reject_unsafe_globals(file: Path | io.BytesIO) -> None:
    if unsafe_globals := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise TypeError(
            f"Lightning could not load this checkpoint again, because it holds {', '.join(unsafe_globals)}. "
            "Exclude that from `save_hyperparameters`, use `add_safe_globals`, or call `fit` with `weights_only=False`."
        )


def load_fitting_weights(model: torch.nn.Module, state: dict[str, Any]) -> None:
    """A hook that has yet to run again may add or replace a module. The verification then loads or reports the rest."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not torch.nn.parameter.is_lazy(parameter) and name in state and state[name].shape != parameter.shape:
            del state[name]
    model.load_state_dict(state, strict=False)


def load_fitting_optimizers(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """The verification adds and loads the parameter groups that a hook within an epoch has added."""
    stored_sizes = [
        [len(group["params"]) for group in state["param_groups"]] for state in checkpoint["optimizer_states"]
    ]
    if stored_sizes == [[len(group["params"]) for group in optimizer.param_groups] for optimizer in trainer.optimizers]:
        trainer.strategy.load_optimizer_state_dict(checkpoint)
    for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
        config.scheduler.load_state_dict(state)


def list_pruned_parameters(model: torch.nn.Module) -> list[tuple[str, str]]:
    return [
        (module_name, hook._tensor_name)
        for module_name, module in model.named_modules()
        for hook in module._forward_pre_hooks.values()
        if isinstance(hook, prune.BasePruningMethod)
    ]


def add_pruning_masks(model: torch.nn.Module, pruned_parameters: list[tuple[str, str]]) -> None:
    """torch's pruning replaces a parameter with an original and a mask, into which the stored ones are then loaded."""
    existing_names = list_pruned_parameters(model)
    for module_name, name in pruned_parameters:
        if (module_name, name) not in existing_names:
            prune.identity(model.get_submodule(module_name), name)
