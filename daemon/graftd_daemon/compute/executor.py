"""The executor that runs independent pieces of one task on threads."""

from collections.abc import Sequence
from typing import TypeVar

from graftd_daemon.core.parallel import in_parallel
from graftd_daemon.core.tensor.context import Executor, ReadContext, Work

Outcome = TypeVar("Outcome")

_TINY_BYTES = 16 << 10


class Threads(Executor):
    def run(
        self, works: Sequence[Work[Outcome]], context: ReadContext, per_process: int
    ) -> list[Outcome]:
        return in_parallel(lambda work: work(context), works, per_process)


def by_size(works: Sequence[tuple[int, Work[Outcome]]], context: ReadContext) -> list[Outcome]:
    """Run pieces of work, each given with the bytes that it reads. Returns outcomes in order.

    The largest go first, so that no core is left with one at the end. Tiny ones are all
    interpreter time, and share one thread, since more would only fight over the GIL.
    """
    large = [number for number, (nbytes, _) in enumerate(works) if nbytes >= _TINY_BYTES]
    large.sort(key=lambda number: -works[number][0])
    tiny = [number for number, (nbytes, _) in enumerate(works) if nbytes < _TINY_BYTES]
    outcomes = context.run([works[number][1] for number in large])
    outcomes += context.run([works[number][1] for number in tiny], per_process=1)
    done = dict(zip(large + tiny, outcomes, strict=True))
    return [done[number] for number in range(len(works))]
