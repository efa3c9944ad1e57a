"""Changes to a session, as they happen."""

import queue
from collections.abc import Iterator
from typing import Any

from graftd_protocol.errors import DaemonError


class Change(dict[str, Any]):
    """The fields of `graftd/didChange`, the usual ones also as attributes."""

    @property
    def revision(self) -> int:
        return int(self["revision"])

    @property
    def author(self) -> str:
        return str(self["author"])

    @property
    def paths(self) -> list[str]:
        return list(self["paths"])

    @property
    def command(self) -> str:
        return str(self["command"])


class Watch(Iterator[Change]):
    """An iterator over a session's changes from now on. It ends when the session closes."""

    def __init__(self, timeout: float | None) -> None:
        self.events: queue.SimpleQueue[tuple[str, dict[str, Any]]] = queue.SimpleQueue()
        self._timeout = timeout

    def __next__(self) -> Change:
        while True:
            try:
                method, event = self.events.get(timeout=self._timeout)
            except queue.Empty:
                raise StopIteration from None
            if method == "graftd/didChange":
                return Change(event)
            if method == "graftd/didClose":
                self._timeout = 0
                raise StopIteration
            if method == "disconnected":
                raise DaemonError("the daemon stopped; call watch() again to go on with a new one")
