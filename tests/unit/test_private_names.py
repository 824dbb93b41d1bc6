"""The private names of other libraries that the plugin uses, and its own names that it refers to as strings."""

import inspect
import os
import pkgutil

import pytest
import torch
import torch.distributed as dist
from flytekit import FlyteContextManager
from flytekit.configuration import StatsConfig
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.condition import BranchNode
from flytekit.core.node import Node
from flytekit.interfaces.stats.taggable import get_stats

from flytekitplugins.pytorch.api.pending_collectives import count_collectives
from flytekitplugins.pytorch.diagnostics import stacks
from flytekitplugins.pytorch.flyte import context, task
from flytekitplugins.pytorch.job_context import AMBIENT_CONTEXT_CLASSES
from flytekitplugins.pytorch.launcher.entrypoint import call_task_function
from flytekitplugins.pytorch.rank import library_patches
from flytekitplugins.pytorch.supervisor import forkserver_main, preload_plan


@pytest.mark.parametrize(
    "name",
    [
        "accelerate.state:AcceleratorState._reset_state",
        "_signal:getsignal",
        "atexit:_run_exitfuncs",
        "cloudpickle.cloudpickle:_get_or_create_tracker_id",
        "cloudpickle.cloudpickle:_lookup_class_or_track",
        "flytekit.core.data_persistence:FileAccessProvider._put",
        "flytekit.deck.deck:_get_deck",
        "flytekit.interfaces.random:random.seed",
        "flytekitplugins.kfpytorch.task:PyTorchFunctionTask._convert_replica_spec",
        "lightning.pytorch.loops.fit_loop:_FitLoop.on_iteration_done",
        "lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop._broadcast_sigterm_tensor",
        "lightning.pytorch.trainer.connectors.signal_connector:_SignalConnector._sigterm_notifier_fn",
        "transformers:Trainer._load_optimizer_and_scheduler",
        "lightning.pytorch.trainer.call:_call_callback_hooks",
        "lightning.pytorch.trainer.call:_call_lightning_module_hook",
        "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector.dump_checkpoint",
        "lightning.pytorch.trainer.connectors.logger_connector.result:_Metadata.sync",
        "transformers:Trainer._issue_warnings_after_load",
        "transformers:Trainer._load_scaler",
        "transformers:Trainer._save_checkpoint",
        "lightning_utilities.core.rank_zero:rank_zero_only",
        "subprocess:_args_from_interpreter_flags",
        "sys:_current_exceptions",
        "sys:_current_frames",
        "threading:_shutdown",
        "weakref:finalize._registry",
        "torch.distributed._shard.sharded_tensor:ShardedTensor.local_shards",
        "torch.distributed.tensor:DTensor.__create_chunk_list__",
        "torch.distributed.checkpoint.metadata:Metadata",
        "torch.autograd:_get_sequence_nr",
        "torch.distributed.distributed_c10d:_get_default_store",
        "torch.distributed.tensor.placement_types:_StridedShard._split_tensor",
        "torch.serialization:_get_layout",
        "torchmetrics.utilities.prints:rank_zero_only",
        "torch._C:_distributed_c10d._dump_fr_trace_json",
        "torch._C:_nn._parse_to",
        "torch._dynamo:config",
        "torch._inductor:compile",
        task.RESOLVER,
        *AMBIENT_CONTEXT_CLASSES.values(),
        forkserver_main.PRELOAD_MODULE + ".preload_modules",
        *forkserver_main.RANK_MODULES,
        preload_plan._RUN_SCRIPT,
        preload_plan._CHECKPOINTS,
    ],
)
def test_private_api_exists(name):
    assert pkgutil.resolve_name(name) is not None


def test_flytekit_context_and_task_have_private_attributes():
    current = FlyteContextManager.current_context()
    builder = current.user_space_params.builder()
    builder.checkpoint = SyncCheckpoint("/here", "/there")
    state = current.execution_state.with_params(user_space_params=builder.build())
    assert context.get_checkpoint_prefixes(current.with_execution_state(state).build()) == ("/here", "/there")
    assert {"_attrs", "_output_metadata_prefix"} <= set(vars(current.user_space_params))
    assert {"_execution_metadata", "_default_remote"} <= set(vars(current.file_access))
    assert get_stats(StatsConfig(), "prefix", {"a": "b"})._tags["a"] == "b"
    base = task.PythonFunctionTask("the config", test_flytekit_context_and_task_have_private_attributes)
    assert (base._task_config, base._get_command_fn) == ("the config", base.get_default_command)
    assert {"_resources", "_container_image", "_task_function", "_task_resolver"} <= set(vars(base))
    assert hasattr(base, "_get_container")
    assert {"_resources", "_container_image", "_pod_template"} <= set(vars(Node("n", None, [], [], base)))
    assert BranchNode("branch", "the block")._ifelse_block == "the block"


def test_process_group_exposes_sequence_number_and_backend():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before = count_collectives()
    dist.barrier()
    after = count_collectives()
    dist.destroy_process_group()
    assert (
        [after[group] - before[group] for group in after],
        count_collectives(),
        library_patches.has_ever_initialized_group(),
    ) == ([1], {}, True)


def test_ddp_exposes_bucket_order():
    for name in ("_rebuild_buckets", "_get_zeros_like_grad_buckets", "_autograd_hook", "prepare_for_forward"):
        assert hasattr(dist.Reducer, name)
    source = inspect.getsource(torch.nn.parallel.DistributedDataParallel.__init__)
    assert all(f"self.{name}" in source for name in ("_comm_hooks", "_has_rebuilt_buckets", "_use_python_reducer"))


def test_lightning_exposes_logged_metrics():
    lightning = pytest.importorskip("lightning")
    assert lightning.Trainer(logger=False)._logger_connector._logged_metrics == {}
    assert lightning.Trainer(logger=False).fit_loop.epoch_loop._batches_that_stepped == 0


def test_torch_rendezvous_calls_create_c10d_store():
    module = inspect.getmodule(dist.rendezvous)
    assert "def _create_c10d_store(hostname,port,rank,world_size,".replace(" ", "") in "".join(
        inspect.getsource(module).split()
    )
    for handler in (module._tcp_rendezvous_handler, module._env_rendezvous_handler):
        assert "_create_c10d_store" in handler.__code__.co_names


def test_paths_used_in_stack_parsing_exist():
    assert (call_task_function.__code__.co_filename, call_task_function.__name__) == stacks.TASK_CALLER
    assert forkserver_main.__file__ == stacks.FORK_SERVER_FILE
    assert all(map(os.path.isdir, stacks.LAUNCHER_DIRECTORIES))
