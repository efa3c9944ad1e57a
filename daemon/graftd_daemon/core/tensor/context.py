"""How one request reads data: from which copies, with which checks, and on which executor."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from graftd_daemon.core.tensor.data import Data

_SPAN_BUDGET = 20 << 20  # for each thread
_Spans = dict["Data", tuple[int, memoryview]]

Outcome = TypeVar("Outcome")
# A piece of work as plain data, such as a `partial` of a module's function: it can be pickled.
Work = Callable[["ReadContext"], Outcome]


class Executor:
    """Runs independent pieces of work. This one runs them in turn; `compute` has the others."""

    def run(
        self, works: Sequence[Work[Outcome]], context: "ReadContext", per_process: int
    ) -> list[Outcome]:
        """Return the outcomes in order. The first error stops the rest, and is raised."""
        return [work(context) for work in works]


class ReadContext:
    """What every read is given. A copy in another process keeps only the checksum policy."""

    def __init__(
        self,
        verify_checksums: bool = True,
        resident_copy: "Callable[[Data], Data | None]" = lambda data: None,
        executor: Executor | None = None,
    ) -> None:
        self._executor = executor or Executor()
        self.verify_checksums = verify_checksums
        self.verified: set[Data] = set()
        self.gathers: dict[Data, int] = {}  # see `elements.gathers_in`
        self._resident_copy = resident_copy
        self._thread = threading.local()

    def __reduce__(self) -> tuple[type["ReadContext"], tuple[bool]]:
        return ReadContext, (self.verify_checksums,)

    def resolve(self, data: "Data") -> "Data":
        """Return the resident copy of some data, or else the data itself."""
        return self._resident_copy(data) or data

    def run(self, works: Sequence[Work[Outcome]], per_process: int = sys.maxsize) -> list[Outcome]:
        """Run work on the executor, with at most `per_process` pieces at once in any process."""
        return self._executor.run(works, self, per_process)

    def for_thread(self, make: Callable[[], Outcome]) -> Outcome:
        """Return this thread's own object from `make`, such as a buffer, made once a request."""
        made: dict[object, Outcome] = vars(self._thread).setdefault("made", {})
        if make not in made:
            made[make] = make()
        return made[make]

    def recall(self, data: "Data", offset: int, count: int) -> memoryview | None:
        """Return a range of some data, if it lies in the span that this thread last kept of it."""
        start, span = self.for_thread(_Spans).get(data, (0, None))
        if span is None or not start <= offset <= start + len(span) - count:
            return None
        return span[offset - start :][:count]

    def keep(self, data: "Data", offset: int, count: int) -> memoryview:
        """Read a span that is costly to compute, and keep it in place of the oldest ones."""
        spans, span = self.for_thread(_Spans), memoryview(bytearray(count))
        spans.pop(data, None)
        data.read_into(offset, span, self)
        while spans and count + sum(len(old) for _, old in spans.values()) > _SPAN_BUDGET:
            del spans[next(iter(spans))]
        spans[data] = offset, span
        return span
