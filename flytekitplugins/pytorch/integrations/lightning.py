"""Checks that a Lightning Trainer or Fabric matches the job's shape. This module does not import Lightning."""

import inspect
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypedDict

from ..api.process_group import is_group_open
from ..api.world import get_world
from ..rank_context import get_rank_context
from ..report.recorder import get_recorder
from ..world import World
from .lightning_report import ReportHooks


class LightningArgs(TypedDict):
    devices: int
    num_nodes: int


def lightning_args() -> LightningArgs:
    """Return the running job's shape as the `devices` and `num_nodes` arguments of `Trainer` or `Fabric`.

    Example:
        trainer = lightning.Trainer(**lightning_args(), max_epochs=3)
    """
    world = get_world()
    return {"devices": world.nproc_per_node, "num_nodes": world.num_nodes}


@contextmanager
def one_model_per_rank() -> Iterator[None]:
    """Let a one-device Trainer or Fabric train independently in each rank. Otherwise that is an error.

    Example:
        with one_model_per_rank():
            lightning.Trainer(devices=1).fit(Model(rates[get_world().rank]), loader)
    """
    was_allowed, get_rank_context().allows_one_model_per_rank = get_rank_context().allows_one_model_per_rank, True
    try:
        yield
    finally:
        get_rank_context().allows_one_model_per_rank = was_allowed


def guard_new_trainer() -> list[Any]:
    """Validate the Trainer or Fabric under construction, and return the callbacks that validate it later.

    Lightning passes no arguments to a callback factory, and with a wrong shape it hangs or fails with an unclear error
    before any callback runs. So the instance is read from its constructor's frame. If that fails, the callback
    validates it.
    """
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    instances = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__init__")
    owner = next((instance for instance in instances if hasattr(instance, "strategy")), None)
    is_fabric = owner is not None and not hasattr(owner, "fit")
    is_unintended_single_device = owner is None or _is_unintended_single_device(owner.strategy)
    # Fabric does not say whether it will train. After a distributed run, assume that it evaluates.
    if is_fabric and is_unintended_single_device and not get_rank_context().has_run_distributed_lightning:
        raise _make_single_device_error(get_world())
    needs_checks = is_unintended_single_device or get_world().world_size > 1
    needs_report = (
        get_recorder().is_open and get_world().rank == 0 and not (owner and _starts_processes(owner.strategy))
    )
    if is_fabric or not (needs_checks or needs_report):
        return []

    # Lightning is distributed as two packages, and the callback must derive from the caller's `Callback`.
    callback_class = next((frame.f_globals["Callback"] for frame in frames if _has_callback_class(frame)), None)
    if callback_class is None:
        warnings.warn(
            "The shape of this version of Lightning cannot be checked. Pass it `**lightning_args()`.", stacklevel=1
        )
        return []

    class FlyteChecks(callback_class):  # type: ignore[misc, valid-type]
        def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
            if _is_unintended_single_device(trainer.strategy) and stage == "fit":
                raise _make_single_device_error(get_world())
            if trainer.world_size > 1:
                _defer_sigterm_to_step_boundary(trainer)

        def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
            _require_equal_in_all_ranks(
                trainer, int(bool(trainer.ckpt_path)), "Only some ranks have found a checkpoint"
            )

        def on_train_start(self, trainer: Any, pl_module: Any) -> None:
            _require_equal_in_all_ranks(trainer, trainer.global_step, "The ranks would resume at different steps")

    return [FlyteChecks()] * needs_checks + [type("FlyteReport", (ReportHooks, callback_class), {})()] * needs_report


def _require_equal_in_all_ranks(trainer: Any, number: int, problem: str) -> None:
    if trainer.world_size > 1 and is_group_open():
        import torch

        local_tensor = torch.tensor([number], device=trainer.strategy.root_device)
        gathered = [torch.empty_like(local_tensor) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(gathered, local_tensor)
        numbers = [int(tensor) for tensor in gathered]
        if len(set(numbers)) > 1:
            raise RuntimeError(
                f"{problem} ({numbers[:16]} by rank), and would hang. Pods share no disk: use `resumable(trainer)`."
            )


def _defer_sigterm_to_step_boundary(trainer: Any) -> None:
    """Replace Lightning's SIGTERM handler, which starts a collective at an arbitrary point and can deadlock.

    Before each step, Lightning broadcasts rank 0's SIGTERM flag, and all ranks then stop together. The flag is now set
    only at that point.
    """
    loop = trainer.fit_loop.epoch_loop
    received_signals: list[int] = []
    if hasattr(loop, "_broadcast_sigterm_tensor"):

        def broadcast() -> None:
            trainer._signal_connector.received_sigterm = bool(received_signals) and trainer.is_global_zero
            type(loop)._broadcast_sigterm_tensor(loop)

        trainer._signal_connector._sigterm_notifier_fn = lambda number, _: received_signals.append(number)
        loop._broadcast_sigterm_tensor = broadcast


def disable_sigterm_handler(trainer: Any) -> None:
    trainer._signal_connector._sigterm_notifier_fn = lambda *_: None


def _has_callback_class(frame: FrameType) -> bool:
    return "lightning" in frame.f_globals.get("__name__", "").partition(".")[0] and "Callback" in frame.f_globals


def _is_unintended_single_device(strategy: Any) -> bool:
    """Return whether each rank would train independently by mistake. A distributed strategy is validated instead."""
    world = get_world()
    if not hasattr(strategy, "cluster_environment") or strategy.cluster_environment is None:
        return world.world_size > 1 and not get_rank_context().allows_one_model_per_rank
    _validate_distributed_strategy(strategy, world)
    get_rank_context().has_run_distributed_lightning = True
    return False


def _validate_distributed_strategy(strategy: Any, world: World) -> None:
    shape = f"{getattr(strategy, 'num_nodes', 1)}x{len(strategy.parallel_devices)}"
    environment = type(strategy.cluster_environment).__name__
    if environment == "KubeflowEnvironment" and world.nproc_per_node > 1:
        raise ValueError(
            f"KubeflowEnvironment assumes one rank per pod, but the job's shape is {world.shape}. "
            "Remove it from `plugins`: Lightning detects the job's ranks without it."
        )
    if shape != world.shape:
        raise ValueError(_format_shape_mismatch(shape, world))
    if world.world_size > 1 and (_starts_processes(strategy) or environment == "LightningEnvironment"):
        raise ValueError(
            f"The job's ranks ({world.shape}) are running already, and Lightning is set to start its own. "
            'Use `strategy="ddp"` instead of a spawn, fork or notebook strategy, and pass no LightningEnvironment.'
        )


def _starts_processes(strategy: Any) -> bool:
    return getattr(strategy, "_start_method", "popen") != "popen"


def _format_shape_mismatch(shape: str, world: World) -> str:
    return (
        f"Lightning is set up for the shape {shape} (nodes x devices), but the job's shape is {world.shape}. "
        f"Pass `devices={world.nproc_per_node}, num_nodes={world.num_nodes}`, or `**lightning_args()`."
    )


def _make_single_device_error(world: World) -> ValueError:
    return ValueError(
        f"{_format_shape_mismatch('1x1', world)} As it is, each rank would train alone; "
        "if that is intended, do it inside `with one_model_per_rank():`."
    )
