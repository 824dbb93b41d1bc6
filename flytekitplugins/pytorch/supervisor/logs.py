"""Relays the ranks' output from pipes or pseudo-terminals to the supervisor's stdout and stderr."""

import fcntl
import os
import selectors
import shutil
import struct
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from ..diagnostics.gpu import StderrDiagnostics
from .lines import MAX_LINE_BYTES, Console, LineFormatter

_TAIL_LINES = 20


class LogRelay:
    """The output streams of one round's ranks, and the thread that reads them."""

    def __init__(self, world_size: int, shown_ranks: Sequence[int] | None) -> None:
        self.last_output_time = 0.0
        self._world_size, self._shown_ranks = world_size, shown_ranks
        self._outputs = (sys.stdout, sys.stderr)
        terminal = Console(is_terminal=True)  # stdout and stderr share one terminal.
        self._consoles = [terminal if output.isatty() else Console(False) for output in self._outputs]
        self._formatters: dict[int, list[LineFormatter]] = {}
        self._selector = selectors.DefaultSelector()
        self._lock = threading.Lock()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="flyte-pytorch-logs", daemon=True)

    def _get_prefix(self, rank: int) -> str:
        return f"[rank {rank:>{len(str(self._world_size - 1))}}] "

    def _is_shown(self, rank: int) -> bool:
        return self._shown_ranks is None or rank in self._shown_ranks

    @contextmanager
    def open_rank_outputs(self, rank: int) -> Iterator[dict[str, int]]:
        """Yield the descriptors for a new rank's stdout and stderr. With one rank, they are the supervisor's own."""
        if self._world_size == 1:
            yield {"stdout": 1, "stderr": 2}
            return
        write_fds, prefix = [], self._get_prefix(rank)
        for output, console in zip(self._outputs, self._consoles, strict=True):
            is_shown = self._is_shown(rank)
            read_fd, write_fd = _open_pseudo_terminal(len(prefix)) if console.is_terminal and is_shown else os.pipe()
            os.set_blocking(read_fd, False)
            formatter = LineFormatter(prefix, console if is_shown else Console(False), rank)
            self._formatters.setdefault(rank, []).append(formatter)
            self._selector.register(read_fd, selectors.EVENT_READ, (formatter, output if is_shown else None))
            write_fds.append(write_fd)
        try:
            yield dict(zip(("stdout", "stderr"), write_fds, strict=True))
        finally:
            for write_fd in write_fds:
                os.close(write_fd)

    def start(self) -> None:
        self._thread.start()

    def get_last_lines(self, rank: int) -> str:
        formatters = self._formatters.get(rank, [])
        if not self._is_closing:
            self._read_available(0)  # What a rank wrote just before it died may still be in the pipe.
        return "\n".join(line for formatter in formatters for line in formatter.last_lines.splitlines()[-_TAIL_LINES:])

    def get_diagnostics(self, rank: int) -> StderrDiagnostics:
        self.get_last_lines(rank)
        return self._formatters[rank][1].diagnostics if rank in self._formatters else StderrDiagnostics()

    def show_last_lines(self, rank: int) -> None:
        """Show the last lines of a failed rank that `log_ranks` hides."""
        if not self._is_shown(rank):
            _write(
                sys.stderr,
                "".join(f"{self._get_prefix(rank)}{line}\n" for line in self.get_last_lines(rank).splitlines()),
            )

    def close(self) -> None:
        if self._is_closing:
            return
        self._is_closing = True
        if self._thread.ident:
            self._thread.join()
        # Bounded, because a process that left the rank's process group may keep writing to a pipe.
        for _ in range(64):
            if not self._read_available(0):
                break
        for key in list(self._selector.get_map().values()):
            self._forward(key, b"")
        self._selector.close()

    def _run(self) -> None:
        is_idle = False
        while not self._is_closing and self._selector.get_map():
            if self._read_available(0.1):
                is_idle = False
            elif not is_idle:
                is_idle = True
                self._show_prompts()

    def _show_prompts(self) -> None:
        with self._lock:
            for key in self._selector.get_map().values():
                formatter, output = key.data
                if output and (text := formatter.format_prompt()):
                    _write(output, text)

    def _read_available(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        with self._lock:
            for key, _ in ready:
                if key.fd not in self._selector.get_map():
                    continue
                try:
                    data = os.read(key.fd, MAX_LINE_BYTES)
                except BlockingIOError:
                    continue
                except OSError:  # A pseudo-terminal reports end of file as an error.
                    data = b""
                self.last_output_time = time.monotonic()
                self._forward(key, data)
        return bool(ready)

    def _forward(self, key: selectors.SelectorKey, data: bytes) -> None:
        formatter, output = key.data
        if (text := formatter.feed(data)) and output:
            _write(output, text)
        if not data:
            self._selector.unregister(key.fd)
            os.close(key.fd)


def _write(output: TextIO, text: str) -> None:
    with suppress(OSError, ValueError):  # A closed console must not block the ranks.
        encoding = output.encoding or "utf-8"
        output.write(text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding))
        output.flush()


def _open_pseudo_terminal(margin: int) -> tuple[int, int]:
    """Open one that is `margin` columns narrower than the real terminal, because tqdm and rich fill its width."""
    read_fd, write_fd = os.openpty()
    tty.setraw(write_fd)
    columns, rows = shutil.get_terminal_size()
    fcntl.ioctl(write_fd, termios.TIOCSWINSZ, struct.pack("4H", rows, max(20, columns - margin - 1), 0, 0))
    return read_fd, write_fd
