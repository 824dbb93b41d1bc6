"""Finds the root cause among the results of a round, and formats the failure message."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..serialization import JsonModel, json_field
from .gpu import find_lagging_ranks
from .process_result import FailureRole, ProcessResult, ResultKind, truncate_text
from .stacks import format_rank_ranges

# flytekit stores a message twice and indents its lines, and Flyte shows 100 KiB.
MAX_MESSAGE_BYTES = 30_000
_MAX_GROUPS = 10
_MAX_OTHER_FAILURES = 3


@dataclass(frozen=True)
class Round(JsonModel):
    """One start of all ranks. `world_shape` is empty if the round failed before any rank started."""

    results: Sequence[ProcessResult] = json_field("outcomes")
    start_time: float = json_field("began", default=0)  # Seconds since the job started.
    world_shape: str = json_field("shape", default="")

    @property
    def succeeded(self) -> bool:
        return all(result.kind is ResultKind.RETURNED for result in self.results)

    @cached_property
    def cause(self) -> ProcessResult | None:
        """The result with the highest-priority role. End time and rank only break ties."""
        failures = [result for result in self.results if result.failure_role is not FailureRole.NONE]
        return min(failures, key=lambda result: (result.failure_role, result.end_time, result.rank or 0), default=None)

    @cached_property
    def condensed(self) -> "Round":
        """This round with only what the messages of later rounds show: its root cause, without details."""
        if self.cause is None:
            return replace(self, results=[ProcessResult(ResultKind.STOPPED)])
        return replace(self, results=[replace(self.cause, detail="", last_lines="", stack_location=None)])


def group_by_location(results: Sequence[ProcessResult]) -> list[tuple[str, list[ProcessResult]]]:
    """Group ranks by stack location. The smallest group comes first, because it usually contains a hang's cause."""
    results_by_location = defaultdict(list)
    for result in results:
        if result.kind is ResultKind.RETURNED:
            results_by_location["had returned"].append(result)
        elif result.rank is not None:
            results_by_location[
                f"in {result.stack_location.label}" if result.stack_location else "with no stack"
            ].append(result)
    sorted_groups = sorted(results_by_location.items(), key=lambda item: len(item[1]))
    return [
        (f"{format_rank_ranges(result.rank or 0 for result in members)} {location}", members)
        for location, members in sorted_groups
    ]


def format_stack_locations(results: Sequence[ProcessResult], include_stacks: bool = False) -> str:
    groups = group_by_location(results)
    shown_groups = groups if len(groups) <= _MAX_GROUPS else [*groups[: _MAX_GROUPS - 1], groups[-1]]
    text = "; ".join(line for line, _ in sorted(shown_groups, key=lambda group: group[1][0].rank or 0))
    if len(shown_groups) < len(groups):
        text += f"; {sum(len(members) for _, members in groups[_MAX_GROUPS - 1 : -1])} more ranks elsewhere"
    if include_stacks and (lagging := find_lagging_ranks(results)):
        lagging_ranks = format_rank_ranges(result.rank or 0 for result in lagging)
        text += f"\nBehind the others in its count of collectives: {lagging_ranks}"
    if include_stacks:
        text += "".join(
            f"\n\n{line}:\n{location.stack}"
            for line, members in shown_groups
            if (location := members[0].stack_location)
        )
    return text


def _find_absent_ranks(results: Sequence[ProcessResult]) -> list[ProcessResult]:
    """Return the ranks that the others were waiting for in a collective."""
    unfailed_ranks = [
        result for result in results if result.rank is not None and result.failure_role is FailureRole.NONE
    ]
    outside_collectives = [
        result for result in unfailed_ranks if not (result.stack_location and result.stack_location.in_collective)
    ]
    lagging = {result.rank for result in find_lagging_ranks(results)}
    # Stacks take precedence over counts, because gloo also counts a send as a collective.
    if any(result.rank in lagging for result in outside_collectives):
        return [result for result in outside_collectives if result.rank in lagging or not result.collectives]
    return outside_collectives or [result for result in unfailed_ranks if result.rank in lagging]


def format_headline(round: Round) -> str:
    cause = round.cause
    if cause is None:
        return "The ranks were stopped so that another pod could join."
    line = f"{cause.subject} {cause.summary}"
    if cause.failure_role is FailureRole.SECONDARY and (absent_ranks := _find_absent_ranks(round.results)):
        names, pod = format_rank_ranges(result.rank or 0 for result in absent_ranks).capitalize(), absent_ranks[0].pod
        pod_label = f" (pod {pod})" if pod and all(result.pod == pod for result in absent_ranks) else ""
        absence = f"{names}{pod_label} never arrived at a collective: {format_stack_locations(absent_ranks)}."
        return f"{line}\n{absence}" if cause.kind is ResultKind.DIED else f"{absence}\n{line}"
    return line


def format_failure_message(rounds: Sequence[Round], brief: bool = False) -> str:
    """Return the message of a failed job. With `brief`, omit what the root cause's own exception already shows."""
    last_round = rounds[-1]
    cause = last_round.cause
    assert cause is not None
    other_results = [result for result in last_round.results if result is not cause]
    paragraphs = [format_headline(last_round)]
    if brief and cause.failure_role is not FailureRole.SECONDARY:
        paragraphs = [f"Raised in {cause.subject[0].lower()}{cause.subject[1:]}."]
    if cause.notes:
        paragraphs.append(cause.notes)
    if locations := format_stack_locations(other_results, include_stacks=cause.kind is ResultKind.STALLED):
        paragraphs.append(f"{'Ranks' if cause.rank is None else 'Other ranks'}: {locations}")
    # List each distinct failure once. Secondary errors are listed only if the root cause is uncertain.
    lowest_priority = (
        FailureRole.SECONDARY if cause.failure_role is FailureRole.POSSIBLE_CAUSE else FailureRole.POSSIBLE_CAUSE
    )
    results_by_summary = {
        result.summary: result
        for result in reversed(other_results)
        if result.summary and (result.failure_role <= lowest_priority or result.kind is ResultKind.STOPPED)
    }
    results_by_summary.pop(cause.summary, None)
    for other in sorted(results_by_summary.values(), key=lambda result: (result.failure_role, result.end_time))[
        :_MAX_OTHER_FAILURES
    ]:
        paragraphs.append(truncate_text(f"Also: {other.subject} {other.summary}", 500))
    if len(rounds) > 1:
        lines = [
            f"  Round {i + 1}: {truncate_text(' '.join(format_headline(round).split()), 300)}"
            for i, round in enumerate(rounds)
        ]
        paragraphs.append(truncate_text("\n".join([f"The job ran {len(rounds)} rounds:", *lines]), 6000))
    if cause.detail and not brief:
        paragraphs.append(f"\n{cause.detail.rstrip()}")
    if cause.kind is ResultKind.DIED and cause.last_lines:
        paragraphs.append(f"\nIts last output:\n{cause.last_lines}")
    message = "\n".join(paragraphs)
    # flytekit indents each line by four spaces, which counts against the limit.
    return truncate_text(message, MAX_MESSAGE_BYTES if message.count("\n") < 3000 else MAX_MESSAGE_BYTES // 4)
