"""The base class of dataclasses that are stored as JSON or sent between pods."""

from dataclasses import field
from typing import Any

from mashumaro import field_options
from mashumaro.config import BaseConfig
from mashumaro.mixins.json import DataClassJSONMixin


class JsonModel(DataClassJSONMixin):
    """A field that is stored declares its key with `json_field`, so renaming the field is safe."""

    class Config(BaseConfig):
        serialize_by_alias = True


def json_field(key: str, **options: Any) -> Any:
    """Return a dataclass field that is serialized under `key`. `options` are passed to `dataclasses.field`."""
    return field(metadata=field_options(alias=key), **options)
