"""`FLYTE_PYTORCH_VERIFY_RESUME=N`: runs a job uninterrupted and with a kill after step N, and compares the two."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..env_vars import TRACE, VERIFY_RESUME
from ..log import log
from ..report.formatting import format_clauses
from ..report.publisher import ReportPublisher
from ..resume_trace import TraceSettings, hash_files
from .job_result import JobResult
from .launch import Launch

type StepKey = tuple[str, int, int]  # The training's directory, the step and the rank.
type StartRanks = Callable[[Launch, dict[str, str]], JobResult]  # It also gets additional environment variables.

_MAX_NAMES = 5
_ADVICE = (
    "Some state is not in the checkpoint. Pass it in `extras`, in a dict or list that the loop changes in place: for "
    "example a counter for early stopping, a running mean, a best score, a gradient scaler or an EMA model."
)


@dataclass
class _Trace:
    result: JobResult
    was_killed: bool
    # A step is in several rounds if it was repeated.
    steps: dict[StepKey, list[tuple[list[str], list[str]]]] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)


def verify_resume(launch: Launch, kill_step: int, start_ranks: StartRanks) -> JobResult:
    """Return the uninterrupted run's result if the resumed run equals it. Raise `ValueError` otherwise."""

    def run(description: str, step: int | None = None) -> _Trace:
        log.warning("%s=%d: running the task %s.", VERIFY_RESUME, kill_step, description)
        settings = replace(launch.settings, max_restarts=launch.settings.max_restarts + bool(step))
        report = launch.report
        if report.has_started:  # It shows the first run.
            report = ReportPublisher(launch.job_context, launch.entrypoint.name, in_pod=False)
            report.disable()
        with tempfile.TemporaryDirectory(prefix="flyte-verify-") as directory:
            trace_settings = TraceSettings(directory, step)
            result = start_ranks(
                replace(launch, settings=settings, report=report), {TRACE: str(trace_settings.to_json())}
            )
            return _read_trace(trace_settings, result)

    baseline = run("without interruption")
    if not baseline.result.succeeded:
        return baseline.result
    if not baseline.steps:
        log.warning("%s: the task saves no step, so there is no resume to verify.", VERIFY_RESUME)
        return baseline.result
    if kill_step > (last_step := max(step for _, step, _ in baseline.steps)):
        raise ValueError(f"`{VERIFY_RESUME}` must be at most the task's last step, {last_step}, but is {kill_step}.")
    resumed = run("again. Its ranks will be killed on purpose, and then resume", kill_step)
    if resumed.result.succeeded and not resumed.was_killed:
        raise ValueError(f"{VERIFY_RESUME}: the second run saved no checkpoint at step {kill_step} or later.")
    has_difference = _find_step_difference(baseline, resumed) or _list_output_differences(baseline, resumed)
    if resumed.result.succeeded and not has_difference:
        log.warning("%s: the resumed run equals the uninterrupted one in every step, output and file.", VERIFY_RESUME)
        return baseline.result
    control = run("once more without interruption, to see whether it is deterministic")
    if not control.result.succeeded:
        return control.result
    if not (resumed.result.succeeded or _find_step_difference(baseline, control)):
        return resumed.result
    raise ValueError(_explain_difference(baseline, resumed, control, kill_step))


def _read_trace(settings: TraceSettings, result: JobResult) -> _Trace:
    trace, output_directories = _Trace(result, settings.kill_marker.exists()), dict[Path, None]()
    # A `folder` may be a temporary directory with another name in each run, so roots count by their order.
    root_numbers: dict[str, int] = {}
    for round_number, rank, path in settings.list_trace_files():
        names_by_training: dict[str, list[str]] = {}
        round_steps: dict[StepKey, tuple[list[str], list[str]]] = {}
        # A kill may have cut off the last line.
        for record in map(json.loads, path.read_text().split("\n")[:-1]):
            if "step" in record:
                root_number = root_numbers.setdefault(record["root"], len(root_numbers))
                training = repr(record["training"]) + f" (in folder {root_number + 1})" * bool(root_number)
                names = names_by_training[training] = record.get("names", names_by_training.get(training, []))
                round_steps.setdefault((training, record["step"], rank), (names, record["digests"]))
            elif round_number == len(result.rounds) - 1:
                trace.outputs |= record["outputs"]
                output_directories[Path(record["output_directory"])] = None
        for key, digests in round_steps.items():
            trace.steps.setdefault(key, []).append(digests)
    for directory in output_directories:
        trace.outputs |= dict(hash_files(directory, "`output_folder()`"))
    return trace


def _find_step_difference(expected: _Trace, actual: _Trace) -> str | None:
    """Describe the first step at which the runs differ."""
    keys = list(expected.steps | actual.steps)
    training_order = {training: index for index, training in enumerate(dict.fromkeys(key[0] for key in keys))}
    for key in sorted(keys, key=lambda key: (training_order[key[0]], *key[1:])):
        training, step, rank = key
        location = f"step {step} of the training {training}, in rank {rank}"
        if key not in expected.steps or key not in actual.steps:
            return f"only the {'first' if key in expected.steps else 'second'} run has {location}"
        expected_digests = dict(zip(*expected.steps[key][-1], strict=True))
        for names, digests in actual.steps[key]:
            if differences := _list_differences(expected_digests, dict(zip(names, digests, strict=True))):
                return f"the first difference is after {location}: {_format_differences(differences)}"
    return None


def _list_output_differences(expected: _Trace, actual: _Trace) -> dict[str, str]:
    return _list_differences(expected.outputs, actual.outputs)


def _list_differences(expected: dict[str, str], actual: dict[str, str]) -> dict[str, str]:
    def describe(name: str) -> str:
        if name not in expected or name not in actual:
            return f"{name} is only in the {'first' if name in expected else 'second'} run"
        has_digest = "#" in expected[name] + actual[name]
        return f"{name} differs" if has_digest else f"{name} is {actual[name]} instead of {expected[name]}"

    return {name: describe(name) for name in expected | actual if expected.get(name) != actual.get(name)}


def _format_differences(differences: dict[str, str]) -> str:
    return format_clauses(differences.values(), _MAX_NAMES)


def _explain_difference(baseline: _Trace, resumed: _Trace, control: _Trace, kill_step: int) -> str:
    unstable_outputs = _list_output_differences(baseline, control)
    resumed_outputs = _list_output_differences(baseline, resumed)
    output_differences = {name: text for name, text in resumed_outputs.items() if name not in unstable_outputs}
    step_difference = _find_step_difference(baseline, resumed)
    if (unstable_step := _find_step_difference(baseline, control)) or not (step_difference or output_differences):
        difference = unstable_step or f"all steps are equal, but {_format_differences(unstable_outputs)}"
        return (
            f"The task is nondeterministic by itself, so its resume cannot be verified. In two uninterrupted runs, "
            f"{difference}. Seed all generators, keep times and temporary paths out of the outputs, and on a GPU "
            "call `torch.use_deterministic_algorithms(True)`."
        )
    difference = step_difference or f"all steps are equal, but {_format_differences(output_differences)}"
    return (
        f"The task resumes wrongly. Between an uninterrupted run and a second one that was killed after step "
        f"{kill_step}, {difference}. {_ADVICE}"
    )
