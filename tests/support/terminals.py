"""A real pseudo-terminal, and the screen that a person would see on it."""

import contextlib
import signal
import time

import pexpect
import pyte

from support.daemons import GRAFTD


class Terminal:
    def __init__(self, daemon, *words, columns=100, rows=30, env=None, program=GRAFTD):
        settings = daemon.env | {"TERM": "xterm-256color", **(env or {})}
        for name in ("GRAFTD_AUTHOR", "COLUMNS", "LINES"):
            settings.pop(name, None)
        command = [*program, *map(str, words)]
        self.process = pexpect.spawn(
            command[0],
            command[1:],
            env=settings,
            dimensions=(rows, columns),
            # A test run in the background would otherwise pass on that it ignores Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.process.delaybeforesend = None
        self.screen = pyte.Screen(columns, rows)
        self.screen.write_process_input = self.process.send  # answers "where is the cursor?"
        self.raw = b""
        self._stream = pyte.ByteStream(self.screen)

    def read(self):
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            chunk = self.process.read_nonblocking(1 << 16, 0.05)
            self.raw += chunk
            self._stream.feed(chunk)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"gave up; the screen shows:\n{self.text}"
            self.read()

    def wait_for(self, text):
        self.wait_until(lambda: text in self.text)

    def wait_for_prompt(self):
        def is_at_prompt():
            line = self.screen.display[self.screen.cursor.y][: self.screen.cursor.x]
            return line.endswith("> ")

        self.wait_until(is_at_prompt)

    def type(self, keys):
        self.process.send(keys)

    def enter(self, line):
        self.wait_for_prompt()
        self.type(line)
        self.wait_until(lambda: line[-20:] in self.screen.display[self.screen.cursor.y])
        self.type("\r")

    def wait_for_exit(self):
        self.wait_until(lambda: not self.process.isalive())
        self.read()
        return self.process.exitstatus

    def close(self):
        self.process.close(force=True)
