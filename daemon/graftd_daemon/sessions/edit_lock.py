"""The right to change a session: one holder at a time, first come first served."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from graftd_daemon.core import progress
from graftd_daemon.sessions.client import Client
from graftd_protocol.errors import ConflictError


@dataclass(eq=False)
class Ticket:
    """A place in the queue. `wake` is called, on any thread, once the client has the turn."""

    client: Client
    wake: Callable[[], object]
    granted: bool = False


class Turn:
    """Held by a client rather than a thread, since a batch spans many requests."""

    def __init__(self) -> None:
        self.holder: Client | None = None
        self._depth = 0
        self._waiting: deque[Ticket] = deque()
        self._lock = threading.RLock()

    @property
    def author(self) -> str:
        """The holder's name, for those who wait."""
        holder = self.holder
        return holder.author if holder else "another client"

    def try_take(self, client: Client) -> bool:
        with self._lock:
            if self.holder not in (None, client):
                return False
            self.holder, self._depth = client, self._depth + 1
            return True

    def queue(self, client: Client, wake: Callable[[], object]) -> Ticket:
        """Ask for the turn without blocking. The ticket must be given to `leave` in the end."""
        with self._lock:
            ticket = Ticket(client, wake, self.try_take(client))
            if not ticket.granted:
                self._waiting.append(ticket)
            return ticket

    def leave(self, ticket: Ticket) -> None:
        """Give up the turn, or the place in the queue."""
        with self._lock:
            if ticket.granted:
                self.release()
            else:
                self._waiting.remove(ticket)

    def take(self, client: Client, patience: float = float("inf")) -> None:
        """Block until the client has the turn."""
        if self.try_take(client):
            return
        job, woken, deadline = progress.current(), threading.Event(), time.monotonic() + patience
        ticket = self.queue(client, woken.set)
        try:
            while not ticket.granted:
                if time.monotonic() > deadline:
                    raise ConflictError(f"{self.author} is in the middle of changing it; try again")
                job.begin(f"waiting for {self.author}")
                job.advance()
                woken.wait(0.1)
        except BaseException:
            self.leave(ticket)
            raise
        job.begin("")

    def release(self) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth:
                return
            if not self._waiting:
                self.holder = None
                return
            ticket = self._waiting.popleft()
            self.holder, self._depth, ticket.granted = ticket.client, 1, True
            ticket.wake()
