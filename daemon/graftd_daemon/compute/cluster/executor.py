"""The executor that deals work out to a cluster's workers."""

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from graftd_daemon.compute.cluster import batch, settings
from graftd_daemon.compute.cluster.link import Link
from graftd_daemon.compute.executor import Threads
from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext, Work
from graftd_protocol.errors import ClusterError

Outcome = TypeVar("Outcome")

_BATCH_BYTES = 256 << 20  # a task costs the scheduler a few milliseconds
_BATCHES_FOR_EACH_SLOT = 2


class _Batch:
    """Some of the works, by their numbers, and how many of their bytes are done."""

    def __init__(self, numbers: range) -> None:
        self.numbers, self.heard, self._counted = numbers, 0, 0

    def hear(self, done: int) -> None:
        self.heard = max(self.heard, done)  # a second attempt counts from zero

    def news(self) -> int:
        before, self._counted = self._counted, self.heard
        return self._counted - before


class Cluster(Threads):
    """Runs large jobs on workers, and small ones on threads. `on_loss` detaches the cluster."""

    def __init__(self, link: Link, on_loss: Callable[[], None]) -> None:
        self._link, self._on_loss = link, on_loss

    def _slots(self) -> int:
        if self._link.lost:
            raise self._link.loss()
        return sum(worker.threads for worker in self._link.workers)

    def run(
        self, works: Sequence[Work[Outcome]], context: ReadContext, per_process: int
    ) -> list[Outcome]:
        task = progress.current()
        if not works or task.total <= settings.min_bytes():
            return super().run(works, context, per_process)
        try:
            if not self._slots():
                self._link.recount()
            if not self._slots():
                progress.notice("the cluster has no workers, so this ran on the daemon's machine")
                return super().run(works, context, per_process)
            outcomes = self._deal(works, context)
        finally:
            if self._link.lost:
                self._on_loss()
        if kept := [number for number in range(len(works)) if number not in outcomes]:
            progress.notice("some of this ran in the daemon, since only it can read those tensors")
            here = super().run([works[number] for number in kept], context, per_process)
            outcomes.update(zip(kept, here, strict=True))
        return [outcomes[number] for number in range(len(works))]

    def _deal(self, works: Sequence[Work[Any]], context: ReadContext) -> dict[int, Any]:
        """Keep one batch on each worker thread. Returns the outcomes of all that could be sent."""
        task, outcomes = progress.current(), dict[int, Any]()
        wanted = (task.total - task.done) // _BATCH_BYTES
        count = min(max(wanted, _BATCHES_FOR_EACH_SLOT * self._slots(), 1), len(works))
        # Neighbours are of a size, so dealing them round gives even batches.
        waiting = [_Batch(range(first, len(works), count)) for first in reversed(range(count))]
        running: dict[futures.Future[batch.Report], _Batch] = {}
        staffed = time.monotonic()
        try:
            while waiting or running:
                if slots := self._slots():
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > self._link.patience:
                    raise ClusterError("every worker has left the cluster; nothing was changed")
                while waiting and len(running) < max(slots, 1):
                    task.advance()
                    some = waiting.pop()
                    if packed := batch.pack([works[n] for n in some.numbers], context):
                        running[self._link.submit(packed, some.hear)] = some
                    elif len(some.numbers) > 1:
                        waiting += [_Batch(some.numbers[::2]), _Batch(some.numbers[1::2])]
                finished, _ = futures.wait(running, 0.1, futures.FIRST_COMPLETED)
                for future in finished:
                    if future.cancelled():
                        raise self._link.loss()
                    some, report = running[future], future.result()
                    if report.error:
                        raise report.error
                    some.hear(report.done)
                    outcomes.update(zip(some.numbers, report.outcomes, strict=True))
                    for text in report.notices:
                        (task.warn if text in report.warnings else task.notice)(text)
                task.advance(sum(some.news() for some in running.values()))
                running = {f: some for f, some in running.items() if f not in finished}
        finally:
            for future in running:
                future.cancel()
        return outcomes
