"""What NCCL's watchdog prints and does. No collective can fail in this way without a GPU."""

import mmap
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from flytekitplugins.pytorch import process_group
from flytekitplugins.pytorch.api import pending_collectives
from flytekitplugins.pytorch.checkpoint import Checkpoints
from flytekitplugins.pytorch.diagnostics import gpu
from flytekitplugins.pytorch.diagnostics.classification import PeerError
from flytekitplugins.pytorch.diagnostics.process_result import FailureRole, make_exit_result

REASONS = {
    "timeout - timeout watchdog detected operation timeout": FailureRole.SECONDARY,
    "error - timeout watchdog detected operation error": FailureRole.SECONDARY,
}


@pytest.mark.parametrize("reason", REASONS)
def test_abort_by_the_newer_backend_names_the_reason_and_not_the_waiting_rank(reason):
    diagnostics = gpu.StderrDiagnostics()
    diagnostics.scan(f"[rank3]:[E108 10:00:00.0] [TC][rank=3][name=0] Aborting process on rank 3 due to {reason}\n")
    result = diagnostics.annotate_result(make_exit_result(-signal.SIGABRT, ""), was_aborted=True)
    assert (result.summary, result.failure_role, result.retryable) == (
        f"was aborted by NCCL's watchdog: {reason}",
        REASONS[reason],
        False,
    )


def test_installed_library_has_a_known_watchdog_message():
    if not (path := Path(torch.__file__).parent / "lib/libtorch_cuda.so").exists():
        pytest.skip("needs a build of torch with CUDA")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
        old_offset, new_offset = (library.find(marker.encode()) for marker in gpu.WATCHDOG_MARKERS)
        assert old_offset >= 0 or new_offset >= 0
        assert new_offset < 0 or all(library.find(text.encode()) >= 0 for text in (" due to ", *REASONS))
    assert hasattr(torch.distributed.ProcessGroupNCCL, "get_error")


def test_nothing_is_saved_or_returned_after_a_failed_collective(tmp_path):
    with process_group():
        checkpoints, group = Checkpoints(torch.nn.Linear(1, 1), folder=tmp_path), mock.Mock()
        group._get_backend().get_error.return_value = torch._C._distributed_c10d.ErrorType.TIMEOUT
        with mock.patch.dict(torch.distributed.distributed_c10d._world.pg_map, {group: ("nccl", None)}):
            for operation in (lambda: checkpoints.save(1), pending_collectives.wait_for_pending_collectives):
                with pytest.raises(PeerError, match="has failed with TIMEOUT"):
                    operation()
    assert not list(tmp_path.rglob("manifest.json"))
