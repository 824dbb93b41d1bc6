"""How the ranks' output is relayed to the console."""

import json
import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from programs import run_command
from tasks import console, faults, plain_python
from tasks.common import with_topology
from terminal import Terminal

from flytekitplugins.pytorch import JobFailedError
from flytekitplugins.pytorch.supervisor.lines import Console, LineFormatter


def test_lines_are_whole_and_prefixed_with_rank(capfd):
    with_topology(console.print_lines, "2x2")()
    out, err = capfd.readouterr()
    for rank in range(4):
        rank_lines = [
            line.removeprefix(f"[rank {rank}] ") for line in out.splitlines() if line.startswith(f"[rank {rank}] ")
        ]
        assert rank_lines == [*(f"line {i} of {rank}" for i in range(200)), "from C", "from a child", "unfinished"]
        assert rf"[rank {rank}] not text \xff\xfe" in err


@given(st.lists(st.text("ab é漢", max_size=5)), st.sampled_from(["\n", "\r\n"]), st.integers(1, 7))
def test_lines_do_not_depend_on_read_boundaries(lines, end, size):
    data, stream = "".join(f"\x1b[1m{line}{end}" for line in lines).encode(), LineFormatter("> ", Console(False), 0)
    formatted = "".join(stream.feed(data[i : i + size]) for i in range(0, len(data), size)) + stream.feed(b"")
    assert formatted == "".join(f"> \x1b[1m{line}\n" for line in lines)


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_single_rank_output_is_unchanged(capfdbinary, max_restarts):
    with_topology(console.print_lines, "1x1", max_restarts=max_restarts)()
    out, err = capfdbinary.readouterr()
    assert out.startswith(b"line 0 of 0\n")
    assert b"not text \xff\xfe\n" in err


def test_log_ranks_hides_other_ranks_unless_they_fail(capfd):
    with_topology(console.print_lines, "1x3", log_ranks=[2])()
    assert set(re.findall(r"\[rank \d\]", "".join(capfd.readouterr()))) == {"[rank 2]"}
    with pytest.raises(JobFailedError):
        with_topology(faults.inject_fault, "1x2", log_ranks=0)(fault="sigkill")
    assert "[rank 1] <b>last output</b>" in capfd.readouterr().err


@pytest.mark.thorough
def test_large_output_does_not_grow_supervisor_memory():
    code = """
import os, resource, sys
from tasks.console import print_lines
sys.stdout = open(os.devnull, "w")
print_lines()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print_lines(megabytes=1024)
print("grew by", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024, file=sys.stderr)
"""
    assert int(run_command("python", "-c", code).stdout.split("grew by")[1]) < 20


def test_progress_bars_do_not_flood_the_terminal(mark):
    terminal = Terminal("from tasks.console import show_progress_bars; show_progress_bars()", mark)
    screen = [line for line in terminal.finish() if "[Gloo]" not in line]
    expected = ["0] outer: 100%", "0] both: 100%", "1] both: 100%", "0] halfway", "1] halfway", "0] outside rich"]
    assert [sum(bool(re.match(rf"\[rank {text}", line)) for line in screen) for text in expected] == [1] * 6, screen
    assert len(screen) <= 12, "The nested bars and rich's display must not add lines at each refresh."
    assert "both:  30%" in terminal.text
    assert re.search("second[^%]*[^0-9][1-9]0%", terminal.text)


@pytest.mark.parametrize(
    ("line", "formatted"),
    [
        ('{"loss": 1e-07}', '{"rank": 3, "loss": 1e-07}'),
        ("{}", '{"rank": 3}'),
        ('{"rank": 3}', '{"rank": 3}'),
        ('{"rank": 16}', '{"global_rank": 3, "rank": 16}'),
        ("{'loss': 1}", "> {'loss': 1}"),
        ('{"a": 1} and more', '> {"a": 1} and more'),
        ("[1]", "> [1]"),
    ],
)
def test_json_line_gets_a_rank_field(line, formatted):
    assert LineFormatter("> ", Console(False), 3).feed(f"{line}\ntext\n".encode()) == f"{formatted}\n> text\n"


def test_pod_logs_keep_json_lines_and_have_no_errors(submit):
    job = submit(plain_python.write_logs).start()
    assert job.finish().succeeded
    for rank in (0, 1):
        lines = [json.loads(line) for line in job.read_log(rank).splitlines() if "MARK" in line]
        assert sorted((line["rank"], line["message"]) for line in lines) == [
            (rank, "MARK from Flyte's logger"),
            (rank, "MARK from print"),
        ]
        assert not re.search("Error|Traceback|failed", job.read_log(rank))


def test_ranks_inherit_the_callers_logging_level(capfd, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    for level, lines in ((logging.INFO, 2), (logging.WARNING, 0)):
        monkeypatch.setattr(logging.root, "level", level)
        plain_python.write_logs()
        assert capfd.readouterr().err.count("an info line") == lines
