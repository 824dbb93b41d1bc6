"""A real pseudo-terminal, for the tests of what a person sees and types."""

import os
import re
import threading
from contextlib import suppress

import pyte
from forked_processes import start_process
from programs import build_program_env, wait_until


class Terminal:
    """A program on a real pseudo-terminal, and the screen that a person would see."""

    def __init__(self, code, mark):
        self.screen, self.text = pyte.Screen(100, 50), ""
        self.master_fd, slave_fd = os.openpty()
        env = build_program_env(**mark, COLUMNS="100", LINES="50", TERM="xterm")
        self.process = start_process(["python", "-c", code], env, slave_fd, stdin=slave_fd)
        os.close(slave_fd)
        self.reader = threading.Thread(target=self._read_output, daemon=True)
        self.reader.start()

    def _read_output(self):
        stream = pyte.ByteStream(self.screen)
        with suppress(OSError):
            while data := os.read(self.master_fd, 4096):
                self.text += data.decode(errors="replace")
                stream.feed(data)

    def type_at_prompt(self, prompt_count, keys):
        wait_until(lambda: len(re.findall(r"\(rank \d\) ", self.text)) == prompt_count, lambda: self.text)
        os.write(self.master_fd, keys.encode())

    def finish(self):
        assert self.process.wait(120) == 0, self.text
        self.reader.join()
        os.close(self.master_fd)
        return [line.rstrip() for line in self.screen.display if line.strip()]
