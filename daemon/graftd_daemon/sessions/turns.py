"""The right to change a session: one holder at a time, first come first served."""

import threading
import time
from collections import deque

from graftd_daemon.core import task
from graftd_daemon.sessions.clients import Client
from graftd_protocol.errors import ConflictError


class Turn:
    """Held by a client rather than a thread, since a batch spans many requests."""

    def __init__(self) -> None:
        self.holder: Client | None = None
        self._depth = 0
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    def try_take(self, client: Client) -> bool:
        with self._changed:
            if self.holder is not client and (self.holder is not None or self._waiting):
                return False
            self.holder, self._depth = client, self._depth + 1
            return True

    def take(self, client: Client, patience: float = float("inf")) -> None:
        if self.try_take(client):
            return
        job, ticket, deadline = task.current(), object(), time.monotonic() + patience
        with self._changed:
            self._waiting.append(ticket)
            try:
                while self.holder is not None or self._waiting[0] is not ticket:
                    other = self.holder.author if self.holder else "another client"
                    if time.monotonic() > deadline:
                        raise ConflictError(f"{other} is in the middle of changing it; try again")
                    job.begin(f"waiting for {other}")
                    job.advance()
                    self._changed.wait(0.1)
                self.holder, self._depth = client, 1
                job.begin("")
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()

    def release(self) -> None:
        with self._changed:
            self._depth -= 1
            if not self._depth:
                self.holder = None
                self._changed.notify_all()
