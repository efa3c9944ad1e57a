"""How one request reads data: from which copies, and whether it verifies checksums."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graftd_daemon.core.tensor.data import Data

_SPAN_BUDGET = 20 << 20  # for each thread


class ReadContext:
    """Passed to every read. Another process gets its checksum policy, and reads the files."""

    def __init__(
        self,
        verify_checksums: bool = True,
        resident_copy: "Callable[[Data], Data | None]" = lambda data: None,
    ) -> None:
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

    def _spans(self) -> "dict[Data, tuple[int, memoryview]]":
        spans: dict[Data, tuple[int, memoryview]] = vars(self._thread).setdefault("spans", {})
        return spans

    def recall(self, data: "Data", offset: int, count: int) -> memoryview | None:
        """Return a range of some data, if it lies in the span that this thread last kept of it."""
        start, span = self._spans().get(data, (0, None))
        if span is None or not start <= offset <= start + len(span) - count:
            return None
        return span[offset - start :][:count]

    def keep(self, data: "Data", offset: int, count: int) -> memoryview:
        """Read a span that is costly to compute, and keep it in place of the oldest ones."""
        spans, span = self._spans(), memoryview(bytearray(count))
        spans.pop(data, None)
        data.read_into(offset, span, self)
        while spans and count + sum(len(old) for _, old in spans.values()) > _SPAN_BUDGET:
            del spans[next(iter(spans))]
        spans[data] = offset, span
        return span
