"""The golden files in `data/` still load, and new files have the same keys."""

import dataclasses
import json
import shutil
from datetime import timedelta

import pytest
import torch
from flytekit import Resources
from programs import TESTS
from tasks import basics, resumable_trainings, sharded_state
from tasks.common import with_topology

from flytekitplugins import pytorch
from flytekitplugins.pytorch.checkpoint import Checkpoints, FolderCheckpoints
from flytekitplugins.pytorch.flyte.config import get_settings
from flytekitplugins.pytorch.flyte.task_names import HASHED_CONFIG_FIELDS
from flytekitplugins.pytorch.report.summary import RunSummary
from flytekitplugins.pytorch.settings import Settings
from flytekitplugins.pytorch.supervisor.job_state import JobState

DATA = TESTS / "data"
REGISTRATIONS = json.loads((DATA / "registrations.json").read_text())
TRAININGS = {
    "steps": resumable_trainings.train_with_steps,
    "lightning": resumable_trainings.train_with_lightning,
    "transformers": resumable_trainings.train_with_transformers,
}
SAVED_STEP = 16


@pytest.mark.parametrize("expression", REGISTRATIONS)
def test_resized_task_keeps_its_name_and_settings(expression):
    public_names = {name: getattr(pytorch, name) for name in pytorch.__all__}
    config = eval(expression, public_names | {"Resources": Resources, "timedelta": timedelta})
    resized, expected = pytorch.with_config(basics.count_ranks, config), dict(REGISTRATIONS[expression])
    assert resized.name == basics.count_ranks.name + expected.pop("suffix")
    assert expected.items() <= resized.environment.items()
    assert Settings.from_env(expected) == get_settings(config)


@pytest.mark.parametrize("config_class", HASHED_CONFIG_FIELDS)
def test_every_config_field_is_hashed_into_the_task_name(config_class):
    field_names = {field.name for field in dataclasses.fields(config_class)}
    assert set(HASHED_CONFIG_FIELDS[config_class].split()) == field_names


@pytest.mark.parametrize(("model", "name"), [(RunSummary, "report.json"), (JobState, "history.json")])
def test_json_file_round_trips_with_the_same_keys(model, name):
    def drop_later_keys(fields):
        return {
            key: value
            for key, value in fields.items()
            if key not in ("checkpoint", "failed_saves", "handed_over", "forbids_restart")
        }

    text = (DATA / name).read_text()
    assert json.loads(model.from_json(text).to_json(), object_hook=drop_later_keys) == json.loads(text)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", TRAININGS)
@pytest.mark.frameworks
def test_format_2_training_resumes_at_the_next_batch(tmp_path, kind):
    def train(log_directory, **plan):
        log_directory.mkdir()
        with_topology(TRAININGS[kind], "1x2")(plan=json.dumps({"log": str(log_directory), "save_every": 100, **plan}))
        return resumable_trainings.read_log(log_directory, "steps"), torch.load(log_directory / "weights.pt")

    checkpoints = shutil.copytree(DATA / "format-2" / kind, tmp_path / "checkpoints")
    steps, weights = train(tmp_path / "resumed", directory=str(checkpoints))
    baseline_steps, baseline_weights = train(tmp_path / "baseline")
    assert steps == baseline_steps[SAVED_STEP:]
    # Another CPU computed the first steps, so the last bits may differ.
    torch.testing.assert_close(weights, baseline_weights, atol=1e-3, rtol=1e-3)


def test_format_2_directory_checkpoint_loads():
    loaded = FolderCheckpoints(folder=DATA / "format-2" / "files").load()
    contents = {str(path.relative_to(loaded)): path.read_text() for path in loaded.rglob("*") if path.is_file()}
    assert contents == {"shards/rank [0].txt": "step 7", "empty": ""}


def test_strided_shards_of_format_2_load_only_with_the_same_sharding(tmp_path):
    directory = shutil.copytree(DATA / "format-2" / "strided", tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="model weight differs between them"):
        Checkpoints(torch.nn.Linear(2, 12, bias=False), folder=directory).load()
    assert with_topology(sharded_state.reload_strided, "1x2")(directory=str(directory)) == list(range(24))
