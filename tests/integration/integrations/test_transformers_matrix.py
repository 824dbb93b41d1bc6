"""Each configuration of transformers' Trainer is interrupted at several points, and must end as without `resumable`."""

import dataclasses

import pytest
import transformers
from tasks import transformers_configurations as configurations
from tasks.differential import assert_resumes_exactly

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.frameworks]

QUICK_NAMES = {"adapter", "callback", "early stopping", "auto_find_batch_size", "mixtral"}
# In the plain Trainer, a stream shares the global generators with the model, and persistent workers skip a draw.
OTHER_RANDOM_ORDER = {"stream with a random collator", "dataloader_persistent_workers"}
DISTRIBUTED_NAMES = [
    "adapter",
    "callback",
    "subclass",
    "average_tokens_across_devices",
    "ddp_static_graph",
    "load_best_model_at_end",
    "accelerator_config: split",
    "stream of each rank",
    "stream with a partial batch",
    "stream with a random collator",
    "shuffled stream",
]


def parametrize_names(names):
    marks = {False: [pytest.mark.thorough], True: []}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name in QUICK_NAMES]) for name in names])


def test_every_argument_has_an_entry():
    names = {name.partition(":")[0] for name in configurations.ARGUMENTS} | configurations.UNVARIED_ARGUMENTS
    assert names == {field.name for field in dataclasses.fields(transformers.TrainingArguments)}


@parametrize_names(configurations.CONFIGURATIONS)
def test_configuration_resumes_exactly(tmp_path, name):
    assert_resumes_exactly(configurations.train, name, tmp_path, equals_plain_run=name not in OTHER_RANDOM_ORDER)


@parametrize_names(["SFT", "DPO", "sentence-transformers"])
def test_trainer_of_another_library_resumes_exactly(tmp_path, name):
    assert_resumes_exactly(configurations.train_with_library, name, tmp_path)


@parametrize_names(configurations.list_converted_families())
def test_family_with_converted_keys_resumes_exactly(tmp_path, name):
    assert_resumes_exactly(configurations.train_family, name, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("name", DISTRIBUTED_NAMES)
def test_configuration_resumes_exactly_with_two_ranks(tmp_path, name):
    assert_resumes_exactly(configurations.train, name, tmp_path, "1x2", name not in OTHER_RANDOM_ORDER)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["SFT", "DPO", "sentence-transformers"])
def test_trainer_of_another_library_resumes_exactly_with_two_ranks(tmp_path, name):
    assert_resumes_exactly(configurations.train_with_library, name, tmp_path, "1x2")
