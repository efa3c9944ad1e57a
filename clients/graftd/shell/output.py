"""Where the shell sends a command's output: to a pager, a pipe or a file."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator

from graftd.language.interpreter import ask_terminal
from graftd.render.console import Console
from graftd.render.word_wrap import shown_width
from graftd_protocol.errors import UsageError

_PROMPT_LINES = 2  # the prompt and the toolbar
_LESS = "-FRX -Ps arrows and space scroll, / searches, q leaves$"
_NOT_RUN = 126, 127


def run_system(line: str, text: str | None = None, env: dict[str, str] | None = None) -> int:
    """Run a line in the user's shell, with `text` as its input. Ctrl-C is for it to handle."""
    usual = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.run(
            [os.environ.get("SHELL") or "/bin/sh", "-c", line],
            input=None if text is None else text.encode(sys.stdout.encoding, "backslashreplace"),
            env=env,
            check=False,
        ).returncode
    finally:
        signal.signal(signal.SIGINT, usual)


@contextlib.contextmanager
def paged(console: Console) -> Iterator[None]:
    """Show what is printed in a pager, if it is taller than the terminal."""
    try:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            yield
    finally:
        text, room = printed.getvalue(), console.height - _PROMPT_LINES
        lines = text.split("\n", room + 1)[:-1]
        height = sum(max(-(-shown_width(line) // console.width), 1) for line in lines)
        pager = os.environ.get("PAGER", "less" if shutil.which("less") else "more")
        pages = pager and height > room and console.is_terminal and os.getenv("TERM") != "dumb"
        settings = os.environ | {"LESS": f"{_LESS} {os.environ.get('LESS', '')}"}
        if not pages or run_system(pager, text, settings) in _NOT_RUN:
            print(text, end="", flush=True)


@contextlib.contextmanager
def plain(console: Console) -> Iterator[io.StringIO]:
    """Collect what is printed, as a one-shot call would print it to a pipe."""
    usual = console.is_terminal, console.colour
    console.is_terminal = console.colour = False
    try:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            yield printed
    finally:
        console.is_terminal, console.colour = usual


def check_file(file: str, appends: bool) -> None:
    """Before a command runs, refuse a file that it cannot write or that the user wants kept."""
    if os.path.isdir(file):
        raise UsageError(f"{file} is a folder")
    if not os.access(file if os.path.exists(file) else os.path.dirname(file) or ".", os.W_OK):
        raise UsageError(f"cannot write {file}: it is read-only, or its folder is missing")
    if not (os.path.isfile(file) and os.path.getsize(file)):
        return
    with open(file, "rb") as existing:
        if b"\0" in existing.read(1 << 16):
            raise UsageError(f"{file} is not text, so it was left as it is")
    if not (appends or ask_terminal(f"{file} exists. Overwrite?")):
        raise UsageError(f"{file} was left as it is, and the command was not run")
