"""`LoaderDescription`: what identifies a training's data, so that a checkpoint is not resumed with other data."""

from dataclasses import dataclass
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ..serialization import JsonModel, json_field
from . import inspection

_initial_digests: WeakIdKeyDictionary = WeakIdKeyDictionary()  # By dataset.


@dataclass(frozen=True)
class Difference:
    name: str  # What `accept_changes` calls it.
    description: str


@dataclass(frozen=True)
class LoaderDescription(JsonModel):
    batch_size: int | None = json_field("batch_size")
    dataset_length: int | None = json_field("dataset_length")
    # A training may change its dataset. A restarted one then has either the initial state or this epoch's.
    dataset_digests: list[str] = json_field("dataset")

    def list_differences(self, stored: "LoaderDescription", world_size_ratio: float) -> list[Difference]:
        """At a different world size, either a rank's size or the sum over all ranks must be unchanged."""
        differences = [
            Difference(name, f"{name} is {value}, and was {stored_value}")
            for name, value, stored_value in (
                ("batch_size", self.batch_size, stored.batch_size),
                ("dataset_length", self.dataset_length, stored.dataset_length),
            )
            if value != stored_value and not _is_scaled(value, stored_value, world_size_ratio)
        ]
        is_comparable = world_size_ratio == 1 and self.dataset_length == stored.dataset_length
        if is_comparable and set(self.dataset_digests).isdisjoint(stored.dataset_digests):
            advice = "give `random_split` or whatever selects them a seeded generator, and sort listed files"
            differences.append(Difference("dataset", f"the dataset has other samples or another order ({advice})"))
        return differences


def _is_scaled(value: int | None, stored_value: int | None, world_size_ratio: float) -> bool:
    if value is None or stored_value is None or world_size_ratio == 1:
        return False
    return abs(value * world_size_ratio - stored_value) < max(1, world_size_ratio)  # Both were rounded.


def describe_loader(loader: Any) -> LoaderDescription:
    dataset, digest = getattr(loader, "dataset", loader), inspection.hash_dataset(loader)
    # The samplers' indexes are in the digest too, so the loader is the key if it has such a sampler.
    has_indexes = any(hasattr(sampler, "indices") for sampler in inspection.list_samplers(loader))
    key = loader if has_indexes or not hasattr(dataset, "__weakref__") else dataset
    initial_digest = _initial_digests.setdefault(key, digest) if hasattr(key, "__weakref__") else digest
    return LoaderDescription(
        inspection.get_batch_size(loader), inspection.get_length(dataset), [initial_digest, digest]
    )
