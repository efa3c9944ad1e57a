"""Requests run on other threads, so that a wait for one can be cancelled."""

import asyncio
import functools
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from concurrent import futures
from typing import Any, TypeVar

from graftd_daemon.core import progress
from graftd_daemon.storage.remote.failures import FailureError, as_failure, explained
from graftd_protocol.errors import Error

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

AT_ONCE = 32  # of requests that carry no tensors
_LONGEST_PAUSE = 15 * 60  # in all, for one request; the Hub's limits last five minutes
_starting = threading.Lock()


class RateLimit:
    """The time until which a server wants no requests. All readers of a checkpoint share one."""

    def __init__(self) -> None:
        self._until = 0.0

    @property
    def seconds_left(self) -> float:
        return max(self._until - time.monotonic(), 0)

    def accepts(self, failure: FailureError, began: float) -> bool:
        """Start the pause that a failure asks for, unless a request has waited long enough."""
        if failure.pause is None:
            return False
        until = time.monotonic() + max(failure.pause, 1)
        if until - began > _LONGEST_PAUSE:
            return False
        self._until = max(self._until, until)
        return True


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="requests", daemon=True).start()
    return loop


def start(request: Coroutine[Any, Any, Outcome]) -> futures.Future[Outcome]:
    with _starting:
        return asyncio.run_coroutine_threadsafe(request, _loop())


def result(future: futures.Future[Outcome], limit: RateLimit | None = None) -> Outcome:
    task = progress.current()
    while not futures.wait([future], 0.1).done:
        task.advance()
        if limit and limit.seconds_left:
            task.notice("the server limits the rate of requests, so this waited as it asked")
            if "rate limit" not in task.title:
                task.title += f" (waiting {limit.seconds_left:.0f} s for a rate limit)"
    return future.result()


def blocking(name: str, advice: str, work: Callable[[], Outcome]) -> Outcome:
    """Run a library's network call, which makes its own tries, and explain its failure."""
    threads, limit, began = futures.ThreadPoolExecutor(1), RateLimit(), time.monotonic()
    try:
        while True:
            try:
                return result(threads.submit(work))
            except (Error, ImportError):
                raise
            except Exception as error:
                failure = as_failure(error)
            if not limit.accepts(failure, began):
                raise explained(failure, name, advice) from None
            result(start(asyncio.sleep(limit.seconds_left)), limit)
    finally:
        threads.shutdown(wait=False)


def each(
    work: Callable[[Item], Outcome], items: Iterable[Item], only_reads: bool = False
) -> list[Outcome]:
    """Map over threads. An error stops the rest, and is raised once no write is under way."""
    threads = futures.ThreadPoolExecutor(AT_ONCE)
    try:
        return [result(future) for future in [threads.submit(work, item) for item in items]]
    finally:
        threads.shutdown(wait=not only_reads, cancel_futures=True)
