"""Regular expressions that come from a user or a file, applied to many names at once.

`re` holds the GIL and cannot be interrupted, and a short pattern can backtrack for years. So these
run in a process that can be killed. The `regex` package has timeouts, but reads some patterns
differently, such as `a{e}` and `[[:alpha:]]`.
"""

import contextlib
import select
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from graftd_daemon.core import pattern_process, progress
from graftd_daemon.core.limits import MAX_PATTERN_SECONDS, MAX_TEXT_GROWTH, NAMES_PER_PATTERN_RUN
from graftd_protocol.errors import Error


class PatternError(Exception):
    """A pattern is wrong or too costly. Callers add where it came from."""


class _Matcher:
    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", pattern_process.__file__, str(MAX_PATTERN_SECONDS)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def ask(self, *request: object) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests and replies
        ready = select.poll()
        ready.register(replies, select.POLLIN)
        try:
            pattern_process.send(requests, request)
            while not ready.poll(50):
                progress.current().advance()
            return pattern_process.receive(replies)
        except (EOFError, BrokenPipeError):
            if self.process.wait() != -signal.SIGPROF:
                raise Error("the process that runs regular expressions died; try again") from None
            raise PatternError(
                f"it ran past the limit of {MAX_PATTERN_SECONDS} seconds. A repeat inside a "
                r"repeat, as in (\w+\.?)+, can backtrack without end; use one, as in [\w.]+"
            ) from None

    def end(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


# One is kept between requests, since starting it costs more than most renames.
_idle: deque[_Matcher] = deque()


def _take() -> _Matcher:
    with contextlib.suppress(IndexError):
        while (matcher := _idle.pop()).process.poll() is not None:
            matcher.end()
        return matcher
    return _Matcher()


def _run(operation: str, pattern: str, names: list[str], replacement: str = "") -> Iterator[Any]:
    for start in range(0, len(names) or 1, NAMES_PER_PATTERN_RUN):  # a typo is refused even so
        progress.current().advance()
        matcher, some = _take(), names[start : start + NAMES_PER_PATTERN_RUN]
        try:
            problem, results = matcher.ask(operation, pattern, replacement, some)
        except BaseException:
            matcher.end()
            raise
        if _idle:
            matcher.end()
        else:
            _idle.append(matcher)
        if problem is not None:
            raise PatternError(problem)
        yield from results


def search(pattern: str, names: list[str]) -> list[bool]:
    """Whether the pattern occurs in each name."""
    return list(_run("search", pattern, names))


def fullmatch(pattern: str, names: list[str]) -> list[bool]:
    """Whether the pattern matches the whole of each name."""
    return list(_run("fullmatch", pattern, names))


def sub(pattern: str, replacement: str, names: list[str]) -> list[str]:
    """Each name as `re.sub` changes it."""
    changed, growth = [], 0
    for old, new in zip(names, _run("sub", pattern, names, replacement), strict=True):
        changed.append(new)
        growth += len(new) - len(old)
        if growth > MAX_TEXT_GROWTH:
            raise PatternError(f"it adds more than {MAX_TEXT_GROWTH:,} characters to the names")
    return changed
