"""Splits a rank's output into whole lines that carry its rank, and keeps progress bars on one line."""

import codecs
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from ..diagnostics.gpu import StderrDiagnostics, strip_cpp_frames

MAX_LINE_BYTES = 1 << 16
_TAIL_CHARACTERS = 2_000
_BAR_LOG_INTERVAL_SECONDS = 30.0  # How often a progress bar is logged as a line when the console is not a terminal.
# Line endings and terminal commands. Color codes do not match, and stay in the text.
_CONTROL_SEQUENCE = re.compile(r"(\r|\n|\x1b\[[0-9;?]*[A-Za-ln-z])")
_COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_PARTIAL_SEQUENCE = re.compile(r"\x1b(\[[0-9;?]{0,20})?\Z")
_CURSOR_UP = re.compile(r"\x1b\[(\d{0,3})A")
_BLANK_OR_BAR = re.compile(r"\A\s*\Z|(?<!100)%\||━")  # An unfinished tqdm bar, or any of rich's.
_CLEAR_LINE = "\r\x1b[K"


@dataclass
class Console:
    """The console that all ranks write to. On a terminal, its last line shows the latest progress bar of any rank."""

    is_terminal: bool
    has_bar: bool = False


class LineFormatter:
    """One rank's stdout or stderr. Cursor movement is discarded, because it would overwrite other ranks' lines."""

    def __init__(self, prefix: str, console: Console, rank: int) -> None:
        self.tail, self.diagnostics = "", StderrDiagnostics()
        self._prefix, self._console, self._rank = prefix, console, rank
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        self._partial_sequence = ""
        self._line = ""
        self._is_at_line_start = False  # After a carriage return, new text replaces `_line`.
        self._is_bar = False
        self._rows_to_redraw = 0  # How many rows the rank has asked to move the cursor up.
        self._bar_log_time = time.monotonic()

    @property
    def last_lines(self) -> str:
        return _COLOR_CODE.sub("", self.tail + self._line[-_TAIL_CHARACTERS:])

    def feed(self, data: bytes) -> str:
        """Consume `data`, which is empty at the end of the stream, and return the text to write to the console."""
        text = self._partial_sequence + self._decoder.decode(data, final=not data)
        partial_match = _PARTIAL_SEQUENCE.search(text[-24:]) if data else None
        self._partial_sequence = partial_match[0] if partial_match else ""
        text = text.removesuffix(self._partial_sequence)
        if "\r" in text or "\x1b" in text or self._is_bar or self._rows_to_redraw:
            output = [self._consume_token(token) for token in _CONTROL_SEQUENCE.split(text) if token]
        else:
            whole_lines, newline, self._line = (self._line + text).rpartition("\n")
            output = [self._format_lines(whole_lines) if newline else ""]
        if len(self._line) > MAX_LINE_BYTES or (self._line and not data):
            output.append(self._end_line())
        elif self._line and self._is_bar:
            output.append(self._format_bar())
        return "".join(output)

    def format_prompt(self) -> str:
        """Return the text that displays an unfinished line on a terminal, because it may be a prompt for input."""
        return self._format_bar() if self._line and self._console.is_terminal and not self._is_bar else ""

    def _consume_token(self, token: str) -> str:
        if token == "\n":
            return self._end_line()
        if token == "\r":
            self._is_at_line_start = self._is_bar = True
        elif token == "\x1b[2K":
            self._line, self._is_bar = "", True
        elif cursor_up := _CURSOR_UP.fullmatch(token):
            bar = self._format_bar() if self._line else ""
            self._line = ""
            self._rows_to_redraw += int(cursor_up[1] or 1)
            return bar
        elif not _CONTROL_SEQUENCE.fullmatch(token):
            self._line = token if self._is_at_line_start else self._line + token
            self._is_at_line_start = False
        return ""

    def _end_line(self) -> str:
        # A display of several lines would otherwise add all of them to the log at each refresh.
        is_refresh = self._rows_to_redraw > 0 and bool(_BLANK_OR_BAR.search(self._line))
        output = (self._format_bar() if self._line else "") if is_refresh else self._format_lines(self._line)
        self._line = ""
        self._is_at_line_start = False
        self._is_bar = is_refresh  # The next line of the same display has no carriage return.
        self._rows_to_redraw = max(0, self._rows_to_redraw - 1)
        return output

    def _format_lines(self, lines: str) -> str:
        self.diagnostics.scan(lines)
        self.tail = (self.tail + strip_cpp_frames(lines + "\n")[-_TAIL_CHARACTERS:])[-_TAIL_CHARACTERS:]
        clear_bar = _CLEAR_LINE if self._console.has_bar else ""
        self._console.has_bar = False
        if "{" not in lines:
            return clear_bar + self._prefix + lines.replace("\n", "\n" + self._prefix) + "\n"
        return clear_bar + "".join(f"{self._add_rank(line)}\n" for line in lines.split("\n"))

    def _add_rank(self, line: str) -> str:
        """Prefix `line` with the rank. A JSON object gets a `rank` field instead, so log collectors can parse it."""
        if line.startswith("{"):
            with suppress(ValueError, RecursionError):
                fields = json.loads(line)
                if fields.get("rank") == self._rank:
                    return line
                key = "global_rank" if "rank" in fields else "rank"
                return f'{{"{key}": {self._rank}{", " if fields else ""}{line[1:]}'
        return self._prefix + line

    def _format_bar(self) -> str:
        if self._console.is_terminal:
            self._console.has_bar = True
            return f"{_CLEAR_LINE}{self._prefix}{self._line}"
        if time.monotonic() - self._bar_log_time < _BAR_LOG_INTERVAL_SECONDS:
            return ""
        self._bar_log_time = time.monotonic()
        return self._format_lines(self._line)
