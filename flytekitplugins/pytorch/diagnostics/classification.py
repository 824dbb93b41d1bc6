"""Classifies an exception as a root cause, or as a secondary error that a peer's failure has caused."""

import ast
import dis
import functools
import linecache
import re
import traceback

from .process_result import FailureRole, format_exception_line

_PEER_FAILURE_PATTERN = re.compile(
    r"closed by peer|reset by peer|broken pipe|connection refused|socket closed|read error|timed out|timeout"
    r"|failed to recv|was aborted|remote process exited|monitoredBarrier",
    re.IGNORECASE,
)
_TRANSPORT_PATTERN = re.compile(
    r"gloo/|\bgloo\b|NCCL|monitoredBarrier|\bDist(Network|Store|Backend)Error", re.IGNORECASE
)


class PeerError(RuntimeError):
    """Another rank failed in a collective operation. That rank raises the original error."""


def is_peer_failure_message(text: str) -> bool:
    """Return whether `text`, which must come from torch, reports a lost connection or a timeout."""
    return bool(_TRANSPORT_PATTERN.search(text) and _PEER_FAILURE_PATTERN.search(text))


def find_root_cause_exception(error: BaseException) -> tuple[BaseException, FailureRole]:
    """Return the exception to report from the chain of `error`, and its role.

    An exception that wraps a secondary error is secondary too. If a secondary error interrupted an exception that was
    still propagating, that exception is returned as a possible cause.
    """
    chain = [error]
    while (earlier_error := chain[-1].__cause__ or chain[-1].__context__) and not any(
        earlier_error is seen for seen in chain
    ):
        chain.append(earlier_error)
    secondary_indexes = [i for i, chained_error in enumerate(chain) if _is_secondary(chained_error)]
    if not secondary_indexes:
        return error, FailureRole.ROOT_CAUSE
    for later_error, interrupted in zip(
        chain[secondary_indexes[-1] :], chain[secondary_indexes[-1] + 1 :], strict=False
    ):
        if not is_exception_handled(interrupted, later_error):
            return interrupted, FailureRole.POSSIBLE_CAUSE
    return error, FailureRole.SECONDARY


def _is_secondary(error: BaseException) -> bool:
    return isinstance(error, PeerError) or (
        _is_raised_by_torch(error) and is_peer_failure_message(format_exception_line(error))
    )


def _is_raised_by_torch(error: BaseException) -> bool:
    """Return whether `torch.distributed` or native code raised `error`, and not a `raise` statement of the user's."""
    if type(error) is not RuntimeError and not type(error).__module__.startswith("torch"):
        return False
    traceback_entry = error.__traceback__
    while traceback_entry and traceback_entry.tb_next:
        traceback_entry = traceback_entry.tb_next
    if traceback_entry is None or traceback_entry.tb_frame.f_globals.get("__name__", "").startswith(
        "torch.distributed"
    ):
        return True
    return traceback_entry.tb_frame.f_code.co_code[traceback_entry.tb_lasti] != dis.opmap["RAISE_VARARGS"]


def is_exception_handled(error: BaseException, later_error: BaseException | None = None) -> bool:
    """Return whether `error` is in an `except` clause that recovers from it: now, or when `later_error` was raised.

    In a `finally` block, in `__exit__` or in a clause that re-raises, `error` is still propagating. The interpreter's
    state is the same in all of these cases, so only the source can tell them apart. The answer affects which error is
    reported, never whether the job fails.
    """
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    line = dict(traceback.walk_tb(later_error and later_error.__traceback__)).get(frame, frame.f_lineno)  # type: ignore[arg-type]
    raise_line = error.__traceback__.tb_lineno
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return any(raise_line in body and line in clause for body, clause in _find_recovering_clauses(source))


@functools.lru_cache(maxsize=8)
def _find_recovering_clauses(source: str) -> list[tuple[range, range]]:
    """Return the line ranges of each `try` body and its `except` clause, for clauses that neither raise nor exit."""
    try:
        statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try)]
    except SyntaxError:  # A notebook cell, or a file that was edited after it was imported.
        return []
    return [
        (range(statement.lineno, statement.handlers[0].lineno), range(clause.lineno, (clause.end_lineno or 0) + 1))
        for statement in statements
        for clause in statement.handlers
        if not any(map(_raises_or_exits, ast.walk(clause)))
    ]


def _raises_or_exits(node: ast.AST) -> bool:
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Call) and ast.unparse(node.func).endswith("exit"))
