"""The executors, which run independent pieces of one task: on threads, or in other processes."""

import copyreg
from collections.abc import Sequence
from concurrent import futures
from types import MappingProxyType
from typing import TypeVar

from graftd_daemon.core import progress
from graftd_daemon.core.parallel import in_parallel
from graftd_daemon.core.tensor.context import Executor, ReadContext, Work

Outcome = TypeVar("Outcome")

_TINY_BYTES = 16 << 10


class Threads(Executor):
    def run(
        self, works: Sequence[Work[Outcome]], context: ReadContext, per_process: int
    ) -> list[Outcome]:
        return in_parallel(lambda work: work(context), works, per_process)


def _reported(
    work: Work[Outcome], context: ReadContext
) -> tuple[Outcome, int, list[str], list[str]]:
    """Run work in another process, and return what it would have told the request's task."""
    task = progress.Task()
    with task.running():
        return work(context), task.done, task.notices, task.warnings


def _read_only(children: dict[str, object]) -> MappingProxyType[str, object]:
    return MappingProxyType(children)


class Pool(Executor):
    """Sends work to other processes, which must see the same files."""

    def __init__(self, pool: futures.Executor) -> None:
        self._pool = pool
        copyreg.pickle(MappingProxyType, lambda children: (_read_only, (dict(children),)))

    def run(
        self, works: Sequence[Work[Outcome]], context: ReadContext, per_process: int
    ) -> list[Outcome]:
        task, outcomes = progress.current(), []
        sent = [self._pool.submit(_reported, work, context) for work in works]
        try:
            for future in sent:
                while not futures.wait([future], 0.1).done:
                    task.advance()
                outcome, nbytes, notices, warnings = future.result()
                outcomes.append(outcome)
                task.advance(nbytes)
                for text in notices:
                    (task.warn if text in warnings else task.notice)(text)
        finally:
            for future in sent:
                future.cancel()
        return outcomes


def by_size(works: Sequence[tuple[int, Work[Outcome]]], context: ReadContext) -> list[Outcome]:
    """Run pieces of work, each given with the bytes that it reads. Returns outcomes in order.

    The largest go first, so that no core is left with one at the end. Tiny ones are all
    interpreter time, and stay on this thread, since more would only fight over the GIL.
    """
    large = [number for number, (nbytes, _) in enumerate(works) if nbytes >= _TINY_BYTES]
    large.sort(key=lambda number: -works[number][0])
    done = dict(zip(large, context.run([works[number][1] for number in large]), strict=True))
    task, outcomes = progress.current(), []
    for number, (_, work) in enumerate(works):
        task.advance()
        outcomes.append(done[number] if number in done else work(context))
    return outcomes
