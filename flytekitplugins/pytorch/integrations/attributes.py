"""`AttributeTracker`: stores the attributes of a model, its callbacks and its data that the training has changed.

A framework's checkpoint holds only what `state_dict` methods return, and hooks seldom have one.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..checkpoint import extras, tensors
from ..checkpoint.state_entries import iterate_modules
from ..digests import SCALAR_TYPES
from ..loaders.generators import is_user_module
from . import attribute_values as values

type Key = tuple[str, str]  # The owner's path, and the attribute's name.
type Fingerprints = dict[Key, Any]

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_WRAPPER_PACKAGES = ("torch.distributed.fsdp.fully_", "torch.nn.parallel", "torch._dynamo", "deepspeed")
_MAX_OWNER_DEPTH, _MAX_OWNERS_IN_CONTAINER = 4, 100
_MAX_COPIED_BYTES = 1 << 20
_MISSING = object()


@dataclass(frozen=True)
class Owners:
    model: torch.nn.Module
    others: Mapping[str, Any]
    # Reading a dataset may fill a cache or open a file, so only what a hook changes between two epochs counts.
    datasets: Iterable[Any]
    ignored_names: Mapping[str, Collection[str]] = field(default_factory=dict)  # The framework's, by owner's path.


def name_callbacks(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Return `callbacks` by owner's path, such as `EarlyStopping#2`. Checkpoints store these paths."""
    callbacks_by_path, counts = {}, Counter[str]()
    for callback in callbacks:
        name = type(callback).__name__
        counts[name] += 1
        callbacks_by_path[f"{name}#{counts[name]}"] = callback
    return callbacks_by_path


class _Scan:
    """The attributes of the owners, and of the modules and the user's objects that they hold."""

    def __init__(self, owners: Owners) -> None:
        self.values: dict[Key, Any] = {}
        self.owners: dict[str, Any] = {}
        self._ignored_names = owners.ignored_names
        modules = [(f"model.{prefix}".rstrip("."), module) for prefix, module in iterate_modules(owners.model)]
        self.model_tensors = values.ModelTensors(owners.model)
        self._model_ids = {id(module) for _, module in modules}
        datasets = [(f"dataset{index}", dataset) for index, dataset in enumerate(owners.datasets)]
        roots = [*modules, *owners.others.items(), *datasets]
        self._visited_ids = {id(owner) for _, owner in roots}
        for path, owner in roots:
            self._add_owner(path, owner, 0)

    def _add_owner(self, path: str, owner: Any, depth: int) -> None:
        if type(owner).__module__.startswith(_WRAPPER_PACKAGES) or not hasattr(owner, "__dict__"):
            return
        self.owners[path], attributes = owner, vars(owner)
        if isinstance(owner, torch.nn.Module):
            attributes = {name: attributes[name] for name in sorted(attributes.keys() - _MODULE_INTERNALS)}
            if id(owner) not in self._model_ids:
                attributes |= owner._parameters | owner._buffers | owner._modules
        ignored_names = self._ignored_names.get(path, ())
        for name, value in attributes.items():
            if name not in ignored_names:
                self.values[path, name] = value
                if type(value) not in SCALAR_TYPES:
                    self._add_held_owners(f"{path}.{name}", value, depth)

    def _add_held_owners(self, path: str, value: Any, depth: int) -> None:
        is_module = isinstance(value, torch.nn.Module)
        if id(value) in self._visited_ids or (depth >= _MAX_OWNER_DEPTH and not is_module):
            return
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for index, (key, item) in enumerate(items if len(value) <= _MAX_OWNERS_IN_CONTAINER else ()):
                if type(item) not in SCALAR_TYPES:  # Other keys, such as IDs, may differ in another process.
                    self._add_held_owners(f"{path}[{key if type(key) is str else index!r}]", item, depth + 1)
        elif is_module or (is_user_module(type(value).__module__) and not isinstance(value, Dataset | DataLoader)):
            self._visited_ids.add(id(value))
            self._add_owner(path, value, depth + (not is_module))

    def take_fingerprints(self, is_sampled: bool, keys: Iterable[Key] | None = None) -> Fingerprints:
        return {
            key: values.take_fingerprint(self.values[key], is_sampled)
            for key in (self.values if keys is None else keys)
        }


@dataclass(frozen=True)
class Observation:
    """The attributes at one moment. It keeps the values alive, so that their IDs are not reused."""

    scan: _Scan
    fingerprints: Fingerprints

    def list_changed_keys(self, earlier: "Observation") -> set[Key]:
        return _list_changed_keys(self.fingerprints, earlier.fingerprints)

    def list_replaced_objects(self, earlier: "Observation") -> set[str]:
        """Return the paths of the objects that only the code that has created them can create again."""
        owners, earlier_owners = self.scan.owners, earlier.scan.owners
        paths = {path for path, owner in owners.items() if earlier_owners.get(path) is not owner}
        for key, value in self.scan.values.items():
            is_replaced = value is not earlier.scan.values.get(key, _MISSING)
            if is_replaced and not (
                values.is_container(value) or hasattr(value, "dtype") or type(value) in SCALAR_TYPES
            ):
                paths.add(".".join(key))
        return paths


def _list_changed_keys(fingerprints: Fingerprints, earlier: Fingerprints) -> set[Key]:
    return {
        key
        for key in fingerprints.keys() | earlier.keys()
        if fingerprints.get(key, _MISSING) != earlier.get(key, _MISSING)
    }


def _is_dataset_key(key: Key) -> bool:
    return key[0].startswith("dataset")


class AttributeTracker:
    def __init__(self, list_owners: Callable[[], Owners], convert_text: Callable[[str], str]) -> None:
        """The current values are the baseline, which a restarted program sets up again."""
        self._list_owners, self._convert_text = list_owners, convert_text
        self._changed_keys: set[Key] = set()
        self._sampled_baseline: Fingerprints = {}
        self._baseline: Fingerprints = {}
        self._object_ids: dict[Key, dict[tensors.StatePath, int]] = {}
        self.replayed_paths: set[str] = set()  # Of the objects that a hook creates again after a restart.
        self._late_parameters: Fingerprints = {}  # Of modules outside the model, as they were when first seen.
        initial = self.observe()
        self._initial_types = {path: type(owner) for path, owner in initial.scan.owners.items()}
        self._rebase(initial, initial.scan.values)

    def observe(self) -> Observation:
        scan = _Scan(self._list_owners())
        return Observation(scan, scan.take_fingerprints(is_sampled=True))

    def _rebase(self, now: Observation, keys: Iterable[Key]) -> None:
        keys = [key for key in keys if key in now.scan.values and not _is_dataset_key(key)]
        self._sampled_baseline |= {key: now.fingerprints[key] for key in keys}
        self._baseline |= now.scan.take_fingerprints(False, keys)
        self._object_ids |= {key: _get_object_ids(now.scan.values[key]) for key in keys}

    def accept_setup(self, earlier: Observation | None = None) -> None:
        """Add to the baseline what set-up code has changed since `earlier`, because that code runs again.

        Tensors are excepted. They may derive from the weights, which that code then finds already loaded.
        """
        now = self.observe()
        keys = _list_changed_keys(now.fingerprints, earlier.fingerprints if earlier else self._sampled_baseline)
        encoded = self._encode(now.scan, {key for key in keys if not _is_dataset_key(key)})
        self._rebase(now, [key for key in keys if not values.count_bytes(encoded.get(key, ()))])

    def mark_changes(self, earlier: Observation, now: Observation, is_dataset: bool) -> None:
        """Store these attributes from now on, even if they return to the baseline."""
        for key in now.list_changed_keys(earlier):
            is_same_owner = now.scan.owners.get(key[0]) is earlier.scan.owners.get(key[0])
            if _is_dataset_key(key) == is_dataset and (is_same_owner or not is_dataset):
                self._changed_keys.add(key)
                self._object_ids.setdefault(key, _get_object_ids(earlier.scan.values.get(key)))

    def _encode(self, scan: _Scan, keys: Collection[Key]) -> dict[Key, values.Encoded]:
        """The result lacks the attributes that cannot be stored."""
        encoded: dict[Key, values.Encoded] = {}
        for key in sorted(keys):
            with suppress(values.UnstorableError):
                if key in scan.values:
                    encoded[key] = values.encode(scan.values[key], scan.model_tensors)
        return encoded

    def capture(self, now: Observation | None = None) -> dict[str, Any]:
        """Return the changed attributes. They refer to the live tensors.

        With `now`, only sampled digests are compared, tensors are copied, and large values are left out.
        """
        scan = now.scan if now else _Scan(self._list_owners())
        keys = [key for key in scan.values if key not in self._changed_keys and not _is_dataset_key(key)]
        fingerprints = now.fingerprints if now else scan.take_fingerprints(False, keys)
        baseline = self._sampled_baseline if now else self._baseline
        self._changed_keys |= {
            key
            for key in keys
            if fingerprints[key] != baseline.get(key, _MISSING) or scan.model_tensors.is_shared(scan.values[key])
        }
        encoded = self._encode(scan, self._changed_keys)
        objects = {key: scan.values[key] for key in self._changed_keys & scan.values.keys() if key not in encoded}
        # A flag may say that such an object exists, which it does not in a new process.
        incomplete_paths = {
            key[0] for key in objects if ".".join(key) not in self.replayed_paths and self._baseline.get(key) is None
        }
        encoded = {
            key: item
            for key, item in encoded.items()
            if not (key[0] in incomplete_paths and type(scan.values[key]) is bool)
        }
        large_keys = [key for key, item in encoded.items() if now and values.count_bytes(item) > _MAX_COPIED_BYTES]
        encoded = {key: item for key, item in encoded.items() if key not in large_keys}
        return {
            "values": copy.deepcopy(encoded) if now else encoded,
            "omitted": large_keys,
            "kept": {key: _list_kept_paths(scan.values[key], self._object_ids.get(key, {})) for key in encoded},
            "deleted": sorted(self._changed_keys - scan.values.keys()),
            "callables": {} if now else self._describe_callables(scan, objects),
            "trained": [] if now else self._list_trained_owners(scan, encoded),
        }

    def _describe_callables(self, scan: _Scan, objects: Mapping[Key, Any]) -> dict[Key, str]:
        described = {key: values.describe_callable(value) for key, value in objects.items()}
        described |= {
            (path, ""): type(owner).__qualname__
            for path, owner in scan.owners.items()
            if self._initial_types.get(path, type(owner)) is not type(owner)
        }
        return {key: name for key, name in sorted(described.items()) if name}

    def _list_trained_owners(self, scan: _Scan, keys: Iterable[Key]) -> list[str]:
        """Return the modules that were created during the training, and whose parameters have changed since."""
        keys = [key for key in keys if key not in self._baseline and isinstance(scan.values[key], torch.nn.Parameter)]
        fingerprints = scan.take_fingerprints(True, keys)
        return sorted(
            {key[0] for key in keys if self._late_parameters.setdefault(key, fingerprints[key]) != fingerprints[key]}
        )

    def restore(self, stored: dict[str, Any], latest: dict[str, Any] | None = None) -> list[str]:
        """Return descriptions of what could not be restored. `latest` supplies the values that `stored` omits."""
        scan, problems = _Scan(self._list_owners()), []
        omitted = {key: latest["values"][key] for key in stored["omitted"] if latest and key in latest["values"]}
        for key, encoded in (stored["values"] | omitted).items():
            if (owner := scan.owners.get(key[0])) is not None:
                self._changed_keys.add(key)
                live = scan.values.get(key)
                self._object_ids.setdefault(key, _get_object_ids(live))
                try:
                    value = values.decode(encoded, live, scan.model_tensors, self._convert_text)
                except values.UnstorableError:
                    problems.append(f"{'.'.join(key)} does not exist")
                else:
                    _assign(owner, key[1], value, stored["kept"].get(key, ()))
        for path, name in stored["deleted"]:
            self._changed_keys.add((path, name))
            getattr(scan.owners.get(path), "__dict__", {}).pop(name, None)
        for (path, name), expected in stored["callables"].items():
            actual = values.describe_callable(scan.values.get((path, name)) if name else scan.owners.get(path))
            if actual not in (expected, None):
                problems.append(f"{'.'.join(filter(None, (path, name)))} is {actual}, and was {expected}")
        return problems + [f"{path} does not exist" for path in stored["trained"] if path not in scan.owners]

    @contextmanager
    def apply_scalars(self, stored: dict[str, Any]) -> Iterator[None]:
        """Give the existing attributes that are scalars their stored values, for the block."""
        scan = _Scan(self._list_owners())
        keys = [key for key, item in stored["values"].items() if item[0] == "scalar" and key in scan.values]
        try:
            for key in keys:
                _assign(
                    scan.owners[key[0]],
                    key[1],
                    values.decode(stored["values"][key], None, scan.model_tensors, self._convert_text),
                    (),
                )
            yield
        finally:
            for key in keys:
                _assign(scan.owners[key[0]], key[1], scan.values[key], ())


def _get_object_ids(value: Any) -> dict[tensors.StatePath, int]:
    return {} if type(value) in SCALAR_TYPES else extras.get_object_ids({"": [value]})


def _list_kept_paths(value: Any, initial_ids: dict[tensors.StatePath, int]) -> list[tensors.StatePath]:
    return [path[2:] for path in extras.list_kept_paths({"": [value]}, initial_ids)]


def _assign(owner: Any, name: str, value: Any, kept_paths: Collection[tensors.StatePath]) -> None:
    attributes = vars(owner)
    if name in attributes.get("_parameters", ()):  # An optimizer may refer to it.
        attributes, kept_paths = attributes["_parameters"], [()]
    elif name in attributes.get("_buffers", ()):
        attributes = attributes["_buffers"]
    attributes[name] = extras.merge_in_place(attributes.get(name), value, kept_paths)
