"""The request being served: its progress, its notices, and whether it was cancelled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

from graftd_protocol.errors import CancelledError


class Task:
    def __init__(self, find_umask: Callable[[], int] = lambda: 0o077) -> None:
        self._find_umask = find_umask
        self.cancelled = False
        self._interruptible = True
        self.title = ""
        self.done = 0
        self.total = 0
        self.notices: list[str] = []
        self.warnings: list[str] = []
        self.imports: set[str] = set()  # what the pickles that it has read name

    @cached_property
    def umask(self) -> int:
        """The permissions that the caller withholds from new files."""
        return self._find_umask()

    def begin(self, title: str, total_bytes: int = 0) -> None:
        self.title, self.done, self.total = title, 0, total_bytes

    def advance(self, nbytes: int = 0) -> None:
        """Count work done. This is also where a cancelled task stops."""
        self.done += nbytes
        if self.cancelled and self._interruptible:
            raise CancelledError("cancelled; nothing was changed")

    @property
    def is_committing(self) -> bool:
        return not self._interruptible

    def uninterruptible(self) -> None:
        """Ignore cancellation from here on, since files are being replaced."""
        self._interruptible = False

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def warn(self, text: str) -> None:
        """Add a notice that tells of harm: something may not load, is stale, or was lost."""
        self.notice(text)
        if text not in self.warnings:
            self.warnings.append(text)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make this the current task. A thread that helps with it enters this too."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Task | None] = ContextVar("task", default=None)


def current() -> Task:
    return _current.get() or Task()


def notice(text: str) -> None:
    current().notice(text)


def warn(text: str) -> None:
    current().warn(text)
