"""Reads what NCCL and CUDA report only on stderr, and finds the ranks that the others wait for."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .classification import is_peer_failure_message
from .process_result import MAX_SUMMARY_BYTES, FailureRole, ProcessResult, ResultKind, truncate_text

# torch's NCCL backend up to 2.15, and from 2.16 on.
WATCHDOG_MARKERS = ("watchdog thread terminated with exception: ", "Aborting process on rank ")
_WATCHDOG_MESSAGE = re.compile(rf"(?:{WATCHDOG_MARKERS[0]}|{WATCHDOG_MARKERS[1]}\d+ due to )(.*)")
_ASSERTION_MARKER = "] Assertion `"
_CPP_FRAME = re.compile(r"^(frame #\d+: |Exception raised from .*\(most recent call first\):).*\n?", re.MULTILINE)
_NO_SUCH_DEVICE = re.compile(r"invalid device (ordinal|id|argument)|device.* out of range|machine only has", re.I)


@dataclass
class StderrDiagnostics:
    """Messages that are kept apart from a rank's last lines, because pages of C++ frames or assertions follow them."""

    watchdog_reason: str = ""
    kernel_assertion: str = ""

    def scan(self, lines: str) -> None:
        if any(marker in lines for marker in WATCHDOG_MARKERS) and (reasons := _WATCHDOG_MESSAGE.findall(lines)):
            self.watchdog_reason = truncate_text(reasons[-1].strip(), MAX_SUMMARY_BYTES)
        if not self.kernel_assertion and _ASSERTION_MARKER in lines:
            self.kernel_assertion = truncate_text(
                next(line for line in lines.split("\n") if _ASSERTION_MARKER in line), MAX_SUMMARY_BYTES
            )

    def annotate_result(self, result: ProcessResult, was_aborted: bool) -> ProcessResult:
        if was_aborted and self.watchdog_reason:
            # NCCL's watchdog aborts where gloo raises an exception, so this is not retryable either.
            # The newer backend's reasons do not name NCCL, and do not tell a lost peer from another error.
            is_secondary = is_peer_failure_message(f"NCCL {self.watchdog_reason}")
            failure_role = FailureRole.SECONDARY if is_secondary else FailureRole.ROOT_CAUSE
            summary = f"was aborted by NCCL's watchdog: {self.watchdog_reason}"
            result = replace(result, failure_role=failure_role, summary=summary, detail="", retryable=False)
        if self.kernel_assertion and "device-side assert" in result.summary:
            result = result.with_note(f"Kernel assertion: {self.kernel_assertion}")
        return result


def strip_cpp_frames(lines: str) -> str:
    return _CPP_FRAME.sub("", lines) if "frame #" in lines else lines


def is_missing_device_error(result: ProcessResult) -> bool:
    return result.kind is ResultKind.RAISED and bool(_NO_SUCH_DEVICE.search(result.summary))


def find_lagging_ranks(results: Sequence[ProcessResult]) -> list[ProcessResult]:
    """Return the ranks that have started fewer collectives than a peer in some group, and are ahead in no group.

    With NCCL a stack does not show this: a rank enqueues its collectives, and blocks in its next synchronization, such
    as `.item()`.
    """
    counts = defaultdict(set)
    for result in results:
        for group, count in result.collectives.items():
            counts[group].add(count)
    count_ranges = {group: (min(group_counts), max(group_counts)) for group, group_counts in counts.items()}
    return [
        result
        for result in results
        if any(count < count_ranges[group][1] for group, count in result.collectives.items())
        and not any(count > count_ranges[group][0] for group, count in result.collectives.items())
    ]
