"""The Trainer saves some models' weights under other names or in other shapes, and then fails to load those."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from ..loaders import generators
from .overrides import override_attributes


def load_completely(trainer: Any, load: Callable[[], None], directory: str) -> None:
    """Call `load`, a method of the Trainer. If it has skipped weights, load them as `from_pretrained` converts them."""
    results: list[Any] = []
    issue_warnings = trainer._issue_warnings_after_load
    with override_attributes(trainer, _issue_warnings_after_load=results.append):
        load()
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    for result in results:
        if getattr(result, "unexpected_keys", None) and isinstance(model, PreTrainedModel):
            with generators.preserve_global_state():
                converted = type(model).from_pretrained(directory, config=model.config, dtype=model.dtype)
            model.load_state_dict(converted.state_dict())
        else:
            issue_warnings(result)
