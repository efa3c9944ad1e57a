"""Spread one request's work over threads."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from graftd_daemon.core import allowance, progress

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")

# Each thread has its own buffers, and memory bandwidth runs out before more would help.
_MOST_THREADS = 16


def thread_count() -> int:
    return min(allowance.cores(), _MOST_THREADS)


def in_parallel(
    work: Callable[[Piece], Outcome], pieces: Sequence[Piece], most_threads: int = _MOST_THREADS
) -> list[Outcome]:
    """Map over threads. The first error stops the rest, and is raised once they have stopped."""
    task, numbers = progress.current(), iter(range(len(pieces)))
    outcomes: dict[int, Outcome] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        with task.running():
            try:
                for number in numbers:
                    if errors:
                        return
                    task.advance()
                    outcomes[number] = work(pieces[number])
            except BaseException as error:
                errors.append(error)

    threads = []
    with contextlib.suppress(RuntimeError):  # the system has no more threads, and fewer will do
        for _ in range(min(thread_count(), len(pieces), most_threads) - 1):
            thread = threading.Thread(target=drain)
            thread.start()
            threads.append(thread)
    drain()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [outcomes[number] for number in range(len(pieces))]
