"""A checkpoint's manifest: its schema in each format, and its checksum. docs/checkpoints.md describes the keys."""

import json
import re
from collections.abc import Sequence
from typing import Any

import xxhash

FORMAT = 3

type Manifest = dict[str, Any]
type BlockLocation = list[Any]  # [writer's rank, offset, size, XXH3-128 hex digest]


class CorruptionError(Exception):
    """A checkpoint's files differ from what was written."""


class NewerFormatError(ValueError):
    pass


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def is_relative_path(value: Any) -> bool:
    return not {"", ".", ".."} & set(value.split("/")) and "\0" not in value


def is_pack_name(value: Any) -> bool:
    return type(value) is str and bool(re.fullmatch(r"\d+-[0-9a-f]{8}-\d+", value))


# A schema is a type, a predicate, a tuple of item schemas, a list of one item schema, or a dict. A dict's key is a
# required key, or a schema for all keys.
_LOCATION = (is_count, is_count, is_count, str)
_FILES = {"files": {is_relative_path: (lambda name: re.fullmatch(r"file-\d+-\d+", str(name)), is_count, str)}}
_INDEXES = [(lambda name: re.fullmatch(r"[a-z]+-\d+\.json", str(name)), str)]
_CONTENT_SCHEMAS: dict[int, list[Any]] = {
    1: [{"optimizers": is_count, "extras": [str]}],
    2: [{"indexes": [_LOCATION], "plain": [str]}, _FILES],
    3: [
        {"world_size": is_count, "entries": {str: [{"index": _LOCATION, "ranks": [is_count]}]}, "plain": [str]},
        {"folder": _INDEXES},
        {"mirror": _INDEXES, "is_sharded": bool},
    ],
}
_OPTIONAL_SCHEMAS = {
    "resumptions": is_count,
    "age": int | float,
    "counted": int,
    "writer": {"run_id": str, "attempt": is_count, "round": is_count},
    "inputs": {str: str},
    "rank_files": [(is_count, lambda part_size: is_count(part_size) and part_size > 0)],
    "packs": [is_pack_name],
    "output": {"indexes": _INDEXES, "ranks": [[is_count]], "superseded": [str], "is_late": bool, "position": is_count},
    "notes": dict,
    "score": int | float,
    "best": {"name": str, "score": int | float, "path": str},
}


def matches_schema(value: Any, schema: Any) -> bool:
    if isinstance(schema, tuple):
        return type(value) is list and len(value) == len(schema) and all(map(matches_schema, value, schema))
    if isinstance(schema, list):
        return type(value) is list and all(matches_schema(item, schema[0]) for item in value)
    if isinstance(schema, dict):
        return type(value) is dict and all(
            key in value and matches_schema(value[key], item_schema)
            if isinstance(key, str)
            else all(matches_schema(name, key) and matches_schema(item, item_schema) for name, item in value.items())
            for key, item_schema in schema.items()
        )
    return isinstance(value, schema) if isinstance(schema, type) or not callable(schema) else bool(schema(value))


def is_block_location(value: Any) -> bool:
    return matches_schema(value, _LOCATION)


def encode_manifest(manifest: Manifest) -> bytes:
    return json.dumps(manifest | {"digest": hash_manifest(manifest)}).encode()


def decode_manifest(data: bytes) -> Manifest:
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError):
        manifest = None
    if not matches_schema(manifest, {"format": lambda number: is_count(number) and number > 0}):
        raise CorruptionError("manifest.json is not a JSON object with a format")
    if manifest["format"] > FORMAT:
        raise NewerFormatError(f"has format {manifest['format']}: upgrade flytekitplugins-pytorch to read it.")
    if manifest.pop("digest", None) != (None if manifest["format"] == 1 else hash_manifest(manifest)):
        raise CorruptionError("manifest.json does not match its checksum")
    schema = {"step": is_count} | {key: item for key, item in _OPTIONAL_SCHEMAS.items() if key in manifest}
    has_content = any(matches_schema(manifest, content) for content in _CONTENT_SCHEMAS[manifest["format"]])
    if not (matches_schema(manifest, schema) and has_content) or manifest.get("indexes") == []:
        raise CorruptionError(f"manifest.json has keys or values that format {manifest['format']} does not allow")
    return manifest


def hash_manifest(manifest: Manifest) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def merge_entry_locations(locations_by_rank: Sequence[dict[str, BlockLocation]]) -> dict[str, list[dict[str, Any]]]:
    """Return the manifest's "entries": for each key its distinct indexes, each with the ranks that have it."""
    variants_by_key: dict[str, dict[str, Any]] = {}
    for rank, locations in enumerate(locations_by_rank):
        for key, location in locations.items():
            variants = variants_by_key.setdefault(key, {})
            variants.setdefault(location[-1], {"index": location, "ranks": []})["ranks"].append(rank)
    return {key: list(variants.values()) for key, variants in variants_by_key.items()}
