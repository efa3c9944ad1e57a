"""Read a header from front to back, and step over what should stay in the file."""

from graftd_daemon.core import progress
from graftd_daemon.core.limits import MAX_HEADER_BYTES
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.storage.sources import truncated
from graftd_protocol.errors import FormatError

_WINDOW = 16 << 10


class Cursor:
    def __init__(self, data: Data) -> None:
        self.data = data
        self.position = 0
        self._window = b""
        self._start = 0

    def need(self, count: int) -> None:
        if self.position + count > self.data.nbytes:
            raise truncated(self.position + count, self.data.nbytes)

    def take(self, count: int) -> bytes:
        at = self.position - self._start
        if at + count > len(self._window):
            self.need(count)
            if count > MAX_HEADER_BYTES:
                raise FormatError(f"it has a value of {count:,} bytes in its header")
            progress.current().advance()
            self._window = self.data.read(self.position, max(count, _WINDOW))
            self._start, at = self.position, 0
        self.position += count
        return self._window[at : at + count]

    def skip(self, count: int) -> Data:
        self.need(count)
        self.position += count
        return self.data.part(self.position - count, count)
