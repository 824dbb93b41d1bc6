import json

import pytest
import torch
from fake_cluster import parametrize_topologies
from programs import run_command
from tasks.common import read_markers, with_topology

from flytekitplugins.pytorch.integrations.lightning import guard_new_trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.frameworks]


@pytest.fixture(scope="module")
def tasks():
    from tasks import frameworks

    return frameworks


@pytest.fixture(scope="module")
def one_process_weights(tasks):
    model = tasks.Model()
    optimizer = model.configure_optimizers()
    for batch in tasks.make_loader():
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return model.net.weight.detach().flatten()


@parametrize_topologies("1x1", "1x2", "2x1", "2x2")
def test_lightning_trains_one_model(tasks, run_task, one_process_weights, shape):
    ranks = json.loads(run_task(with_topology(tasks.train_with_lightning, shape)))
    assert len(ranks) == int(shape[0]) * int(shape[2])
    assert sorted(sample for rank in ranks for sample in rank["seen_samples"]) == list(range(tasks.SAMPLES))
    for i, rank in enumerate(ranks):
        torch.testing.assert_close(torch.tensor(rank["trainer"]), one_process_weights)
        torch.testing.assert_close(torch.tensor(rank["fabric"]), one_process_weights)
        assert rank["zero"] == [True if i == 0 else None] * 2


REMEDY = "job's shape is 2x2.*devices=2, num_nodes=2"


@pytest.mark.parametrize(
    ("style", "expected_text"),
    [
        ("bare", f"shape 1x1.*{REMEDY}.*one_model_per_rank"),
        ("bare fabric", f"shape 1x1.*{REMEDY}"),
        ("old package", f"shape 1x1.*{REMEDY}"),
        ("one node", f"shape 1x2.*{REMEDY}"),
        ("wrong fabric", f"shape 1x2.*{REMEDY}"),
        ("flat", f"shape 4x1.*{REMEDY}"),
        ("spawn", "running already"),
        ("kubeflow", "KubeflowEnvironment.*2x2"),
    ],
)
def test_wrong_lightning_shape_fails_before_the_first_step(tasks, tmp_path, style, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        with_topology(tasks.fit_with_setup, "2x2")(style=style, directory=str(tmp_path))
    assert not read_markers(tmp_path, "stepped")


def test_multi_device_trainer_is_rejected_in_a_single_rank(tasks, tmp_path):
    with pytest.raises(ValueError, match=r"shape 1x2.*job's shape is 1x1"):
        tasks.fit_with_setup(style="one node", directory=str(tmp_path))


def test_kubeflow_environment_works_with_one_rank_per_pod(tasks, tmp_path):
    assert with_topology(tasks.fit_with_setup, "2x1")(style="kubeflow", directory=str(tmp_path)) == 2


def test_one_model_per_rank_trains_and_warns_once(tasks, tmp_path, caplog):
    assert with_topology(tasks.fit_with_setup, "2x1")(style="one model per rank", directory=str(tmp_path)) == 0
    assert len(read_markers(tmp_path, "stepped")) == 2
    assert caplog.text.count("never formed a process group") == 1
    with_topology(tasks.fit_with_setup, "2x1")(style="kubeflow", directory=str(tmp_path))
    assert caplog.text.count("never formed a process group") == 1


@pytest.mark.parametrize("shape", ["1x1", "1x2"])
def test_sigterm_stops_all_lightning_ranks_and_fails_the_job(tasks, submit, tmp_path, shape):
    job = submit(
        with_topology(tasks.fit_until_stopped, shape, shutdown_grace=1000), {"directory": str(tmp_path)}
    ).start()
    job.wait_until(lambda: len(read_markers(tmp_path, "training")) == int(shape[-1]), "the second fit")
    job.signal(0)
    result = job.get_failure()
    assert (result.retryable, "got SIGTERM" in result.message) == (True, True)
    assert read_markers(tmp_path, "stopped") == dict.fromkeys(range(int(shape[-1])), "SIGTERMException")


def test_checkpoint_on_only_one_node_fails_immediately(tasks):
    with pytest.raises(RuntimeError, match=r"Only some ranks have found a checkpoint.*resumable"):
        with_topology(tasks.resume_from_local_disk, "2x1")()


def test_lightning_outside_a_task_is_unchanged():
    code = "import lightning, sys\nt = lightning.Trainer(logger=False)\n"
    code += "print('plugin:', 'flytekit' in sys.modules, [c for c in t.callbacks if 'flyte' in type(c).__module__])"
    assert "plugin: False []" in run_command("python", "-c", code, RANK="1", WORLD_SIZE="2").stdout


@parametrize_topologies("1x1", "1x2", "2x1", "2x2")
def test_hugging_face_detects_the_world(run_task, shape):
    from tasks.hugging_face import describe_hugging_face_world

    world_size, nproc_per_node = int(shape[0]) * int(shape[2]), int(shape[2])
    expected = [[[world_size, rank == 0, rank % nproc_per_node == 0]] * 2 for rank in range(world_size)]
    assert json.loads(run_task(with_topology(describe_hugging_face_world, shape))) == expected


def test_accelerate_works_in_consecutive_tasks():
    from tasks.hugging_face import gather_with_accelerate

    assert [gather_with_accelerate(), gather_with_accelerate()] == [1, 1]


@pytest.mark.thorough
def test_lightning_is_validated_if_its_constructor_frame_is_missing(tasks, tmp_path):
    assert with_topology(tasks.fit_with_setup, "2x1")(style="unreadable", directory=str(tmp_path)) == 2
    with pytest.raises(ValueError, match="each rank would train alone"):
        with_topology(tasks.fit_with_setup, "2x1")(style="unreadable and bare", directory=str(tmp_path))


def test_unknown_callback_factory_caller_gets_a_warning():
    with pytest.warns(UserWarning, match="cannot be checked"):
        assert guard_new_trainer() == []
