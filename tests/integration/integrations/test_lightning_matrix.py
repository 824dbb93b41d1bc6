"""Each configuration of a Lightning Trainer is interrupted at several points, and must end as without `resumable`."""

import inspect

import lightning
import pytest
from tasks import lightning_configurations as configurations
from tasks.differential import assert_resumes_exactly, run_training

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.frameworks]

QUICK_NAMES = {"attributes", "cumulative changes", "replaced objects", "StochasticWeightAveraging", "ModelPruning"}


# Plain Lightning draws a loader's seed before an epoch's hooks and twice at a reload, and `resumable` once after them.
OTHER_RANDOM_ORDER = {"reload_dataloaders_every_n_epochs", "growing batches", "cumulative changes"}


DISTRIBUTED_NAMES = [
    "attributes",
    "EMAWeightAveraging",
    "ModelCheckpoint",
    "ModelPruning",
    "StochasticWeightAveraging",
    "SpikeDetection",
    "partitioned optimizer",
    "manual optimization",
    "stripped checkpoint",
    "use_distributed_sampler",
    "stream",
    "curriculum",
]


def list_subjects(names):
    return {name.partition(":")[0] for name in names}


def test_every_callback_has_an_entry():
    names = list_subjects(configurations.CALLBACKS) | set(configurations.REFUSED_CALLBACKS)
    assert names == set(lightning.pytorch.callbacks.__all__)


def test_every_argument_has_an_entry():
    names = list_subjects(configurations.ARGUMENTS) | configurations.UNVARIED_ARGUMENTS
    assert names == set(inspect.signature(lightning.Trainer).parameters)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK_NAMES else [pytest.mark.thorough])
        for name in configurations.CONFIGURATIONS
    ],
)
def test_configuration_resumes_exactly(tmp_path, name):
    assert_resumes_exactly(configurations.train, name, tmp_path, equals_plain_run=name not in OTHER_RANDOM_ORDER)


@pytest.mark.parametrize("name", configurations.REFUSED_CALLBACKS)
def test_finder_callback_is_refused_before_the_first_step(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} would replace .* Run the search with `Tuner"):
        run_training(
            function="tasks.lightning_configurations:train", name=name, directory=str(tmp_path), is_resumable=True
        )


@pytest.mark.thorough
@pytest.mark.parametrize("name", DISTRIBUTED_NAMES)
def test_configuration_resumes_exactly_with_two_ranks(tmp_path, name):
    assert_resumes_exactly(configurations.train, name, tmp_path, "1x2")
