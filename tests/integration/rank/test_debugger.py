"""`breakpoint()` and standard input."""

import os
import time

import pytest
from programs import wait_until
from tasks import console
from tasks.common import with_topology
from terminal import Terminal


def test_breakpoint_prompts_in_one_rank_at_a_time(mark):
    terminal = Terminal("from tasks.console import hit_breakpoint as f; print('result', f())", mark)
    terminal.type_at_prompt(1, "")
    time.sleep(4)  # Longer than the task's `stall_timeout`.
    for prompt_count, keys in enumerate(["p value\n", "c\n", "p value\n", "c\n"], start=1):
        terminal.type_at_prompt(prompt_count, keys)
    screen = terminal.finish()
    for rank in (0, 1):
        assert screen[screen.index(f"(rank {rank}) p value") + 1] == str(40 + rank)
    assert screen[-1] == "result 40"


@pytest.mark.parametrize("shape", ["1x1", "1x2"])
def test_breakpoint_does_not_hang_a_pod(submit, shape):
    assert submit(with_topology(console.hit_breakpoint, shape)).start().get_outputs() == 40


@pytest.mark.thorough
def test_rank_zero_reads_input_from_the_callers_terminal(mark):
    terminal = Terminal("from tasks.plain_python import read_stdin; print('result', read_stdin())", mark)
    wait_until(lambda: "[rank 0] Overwrite? " in terminal.text, lambda: terminal.text)
    os.write(terminal.master_fd, b"yes\n")
    assert terminal.finish()[-1] == "result yes"
