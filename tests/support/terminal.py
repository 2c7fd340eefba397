"""A command on a real pseudo-terminal, and what an emulator makes of its output."""

import os
import pty
import re
import select
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import pyte

from tests.support.nodes import BIN, wait_for

_TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Screen:
    def __init__(self, columns=100, rows=24):
        self.screen, self.received = pyte.HistoryScreen(columns, rows, history=10_000), b""
        self._stream = pyte.ByteStream(self.screen)

    def feed(self, data):
        self.received += data
        self._stream.feed(data)

    @property
    def text(self):
        """With what has scrolled away."""
        gone = ("".join(line[x].data for x in range(self.screen.columns)) for line in self.screen.history.top)
        return "\n".join(line.rstrip() for line in [*gone, *self.screen.display]).rstrip()


class Terminal(Screen):
    def __init__(self, process, descriptor):
        super().__init__()
        self.process, self._descriptor = process, descriptor

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read(self):
        with suppress(OSError):  # it has ended
            while select.select([self._descriptor], [], [], 0)[0] and (data := os.read(self._descriptor, 2**16)):
                self.feed(data)
        return self.text

    def shows(self, pattern):
        return wait_for(lambda: re.search(pattern, self.read()), pattern)

    def exit_status(self):
        wait_for(lambda: (self.read(), self.process.poll())[1] is not None, "it ends")
        return self.process.returncode


@contextmanager
def on_terminal(*arguments, env=None):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"} | (env or {})
    command = [sys.executable, "-c", _TAKE_TERMINAL, BIN / "hearth", *map(str, arguments)]
    terminal = Terminal(subprocess.Popen(command, stdin=theirs, env=env), ours)
    os.close(theirs)
    try:
        yield terminal
    finally:
        terminal.process.terminate()
        terminal.exit_status()
        os.close(ours)
        print(terminal.text)
    assert "Traceback" not in terminal.text
