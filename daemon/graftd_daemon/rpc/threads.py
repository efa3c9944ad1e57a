"""The threads that run requests: a bounded number, shared fairly among clients."""

import asyncio
import resource
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from graftd_daemon.core.limits import STACK_BYTES
from graftd_protocol.errors import DeviceError

_MOST_THREADS = 64
_MOST_PER_CLIENT = 8
_KEPT_IDLE = 4
_SPARE = 2  # beyond the bound, for work that ends other work
_ARENA_BYTES = 64 << 20  # the address space that glibc's malloc reserves for a thread


def _bound() -> int:
    """The most threads for requests. Under `ulimit -v` they take a quarter of what is allowed."""
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    if allowed == resource.RLIM_INFINITY:
        return _MOST_THREADS
    return max(2, min(_MOST_THREADS, allowed // 4 // (STACK_BYTES + _ARENA_BYTES)))


@dataclass(eq=False)
class Work:
    """A function to call on a thread. `outcome` gets what it returns or raises."""

    client: object
    function: Callable[[], Any]
    outcome: asyncio.Future[Any]
    urgent: bool


_Inbox = SimpleQueue[Work | None]


class Threads:
    """A pool whose methods are called on the event loop.

    A client's further requests start only while half of the pool is free, so the other half is
    there for clients that have nothing running.
    """

    def __init__(self) -> None:
        self._waiting: list[Work] = []
        self._running: Counter[object] = Counter()
        self._idle: list[_Inbox] = []

    def submit(self, client: object, function: Callable[[], Any], urgent: bool = False) -> Work:
        """Queue a function. An `urgent` one goes first, and may use a spare thread."""
        work = Work(client, function, asyncio.get_running_loop().create_future(), urgent)
        self._waiting.append(work)
        self._dispatch()
        return work

    def is_waiting(self, work: Work) -> bool:
        return work in self._waiting

    def withdraw(self, work: Work) -> None:
        self._waiting.remove(work)

    def _may_start(self, work: Work) -> bool:
        busy, own, most = self._running.total(), self._running[work.client], _bound()
        if work.urgent:
            return busy < most + _SPARE
        return busy < most if not own else own < _MOST_PER_CLIENT and busy < most // 2

    def _dispatch(self) -> None:
        while self._waiting:
            work = min(self._waiting, key=lambda w: (not w.urgent, self._running[w.client]))
            if not self._may_start(work):
                return
            if inbox := self._idle.pop() if self._idle else self._start_thread():
                self._running[work.client] += 1
                inbox.put(work)
            elif self._running:
                return  # it gets the next thread that finishes
            else:
                work.outcome.set_exception(no_thread())
            self._waiting.remove(work)

    def _start_thread(self) -> _Inbox | None:
        inbox, loop = _Inbox(), asyncio.get_running_loop()
        try:
            threading.Thread(target=self._serve, args=(inbox, loop), daemon=True).start()
        except (RuntimeError, MemoryError):
            return None
        return inbox

    def _serve(self, inbox: _Inbox, loop: asyncio.AbstractEventLoop) -> None:
        while work := inbox.get():
            try:
                loop.call_soon_threadsafe(self._finished, inbox, work, work.function(), None)
            except BaseException as error:
                loop.call_soon_threadsafe(self._finished, inbox, work, None, error)
            del work  # an idle thread must not keep a closed file's tree alive

    def _finished(
        self, inbox: _Inbox, work: Work, result: object, error: BaseException | None
    ) -> None:
        if error is None:
            work.outcome.set_result(result)
        else:
            work.outcome.set_exception(error)
        self._running -= Counter([work.client])
        self._idle.append(inbox)
        self._dispatch()
        if len(self._idle) > _KEPT_IDLE:
            self._idle.pop().put(None)


def no_thread() -> DeviceError:
    return DeviceError(
        "the system will not let the daemon start a thread; see `ulimit -u` and `ulimit -v`"
    )
