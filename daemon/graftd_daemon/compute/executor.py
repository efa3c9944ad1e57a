"""Independent pieces of one task, spread over the cores."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from graftd_daemon.core import progress

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")

# Each thread has its own buffers, and memory bandwidth runs out before more would help.
_MOST_THREADS = 16
_TINY_BYTES = 16 << 10


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def in_parallel(work: Callable[[Piece], Outcome], pieces: Sequence[Piece]) -> list[Outcome]:
    """Like `map`. The first error stops the rest, and is raised once they have stopped."""
    job, numbers = progress.current(), iter(range(len(pieces)))
    outcomes: dict[int, Outcome] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        with job.running():
            try:
                for number in numbers:
                    if errors:
                        return
                    job.advance()
                    outcomes[number] = work(pieces[number])
            except BaseException as error:
                errors.append(error)

    threads = []
    with contextlib.suppress(RuntimeError):  # the system has no more threads, and fewer will do
        for _ in range(min(thread_count(), len(pieces)) - 1):
            thread = threading.Thread(target=drain)
            thread.start()
            threads.append(thread)
    drain()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [outcomes[number] for number in range(len(pieces))]


def by_size(
    work: Callable[[Piece], Outcome], pieces: Sequence[Piece], size: Callable[[Piece], int]
) -> list[Outcome]:
    """Like `in_parallel`, for pieces of very different sizes in bytes.

    The largest go first, so that no core is left with one at the end. Tiny ones are all
    interpreter time, and stay on this thread, since more would only fight over the GIL.
    """
    sizes, job = list(map(size, pieces)), progress.current()
    large = [number for number, nbytes in enumerate(sizes) if nbytes >= _TINY_BYTES]
    large.sort(key=lambda number: -sizes[number])
    done = dict(zip(large, in_parallel(work, [pieces[number] for number in large]), strict=True))
    outcomes = []
    for number, piece in enumerate(pieces):
        job.advance()
        outcomes.append(done[number] if number in done else work(piece))
    return outcomes
