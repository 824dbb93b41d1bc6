"""Any program, interrupted at any point, ends with the result of its uninterrupted run."""

import json

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from tasks import drawn_programs
from tasks.common import with_topology
from tasks.drawn_programs import EPOCH_COUNT

pytestmark = pytest.mark.filterwarnings("ignore")

FAULT_POINTS = st.one_of(
    st.tuples(st.just("step"), st.integers(1, 12)),
    st.tuples(st.sampled_from(["epoch start", "epoch end"]), st.integers(0, EPOCH_COUNT - 1)),
    st.just(("after loop", 0)),
)


@st.composite
def draw_program(draw):
    # Hypothesis favors the first of a few values, which would leave most combinations out.
    choose = draw(st.randoms(use_true_random=True)).choice
    options = {
        "loader": choose(list(drawn_programs.LOADERS)),
        "workers": choose(["none", *drawn_programs.WORKERS]),
        "scheduler": choose(list(drawn_programs.SCHEDULERS)),
        "wrapper": choose(drawn_programs.PROGRAM_WRAPPERS),
        "form": choose(drawn_programs.FORMS),
        "updates": choose(drawn_programs.UPDATES),
        "ending": choose(drawn_programs.ENDINGS),
        "save_every": choose([1, 1, 2, 5, None]),
        "fault": choose(["kill", "kill", "sigterm"]),
        "ranks": choose([1, 1, 2, 3]),
    }
    points = FAULT_POINTS.filter(lambda point: options["form"] != "steps" or "epoch" not in point[0])
    return options | {"fault_point": draw(points)}


def run_program(ranks=1, **options):
    result, step_count = with_topology(drawn_programs.run_program, f"1x{ranks}", max_restarts=1)(
        options=json.dumps(options)
    )
    return json.loads(result), step_count


def check_program(options):
    expected, total_step_count = run_program(**options | {"fault": "none"})
    actual, step_count = run_program(**options)
    assert actual == expected
    assert step_count <= total_step_count


@pytest.mark.parametrize("count", [6, pytest.param(100, marks=[pytest.mark.thorough, pytest.mark.timeout(1200)])])
def test_interrupted_program_equals_baseline(count):
    @settings(max_examples=count, phases=[Phase.explicit, Phase.generate])
    @given(draw_program())
    @example({"wrapper": "power sgd", "ranks": 2, "workers": "two", "fault": "kill", "fault_point": ("step", 7)})
    def check(options):
        check_program(options)

    check()


@pytest.mark.parametrize(
    ("options", "remaining_step_count"),
    [
        ({"fault": "kill", "fault_point": ("step", 7), "updates": "late optimizer"}, 6),
        ({"fault": "kill", "fault_point": ("epoch end", 1), "loader": "hidden state"}, 5),
        ({"fault": "sigterm", "fault_point": ("epoch end", 1), "loader": "in place", "save_every": 100}, 4),
        ({"fault": "sigterm", "fault_point": ("step", 5), "updates": "idle optimizer", "save_every": 100}, 7),
        ({"fault": "kill", "fault_point": ("after loop", 0), "ending": "break", "form": "steps"}, 0),
    ],
)
def test_resumed_program_repeats_only_unsaved_steps(options, remaining_step_count):
    assert run_program(**options) == (run_program(**options | {"fault": "none"})[0], remaining_step_count)
