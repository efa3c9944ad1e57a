"""Protocol 2 has no bytes, so it stores them as text: each byte a character, in UTF-8."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import CHUNK_BYTES, Data
from graftd_protocol.errors import FormatError

_BLOCK = 64 << 10


def _decode(encoded: bytes) -> bytes:
    try:
        return encoded.decode("utf-8").encode("latin-1")
    except UnicodeError:
        raise FormatError("the bytes of an array in the pickle are damaged") from None


def _blocks(text: Data) -> list[tuple[int, int]]:
    """Where each block starts, in decoded bytes and in the text; and where the last one ends."""
    marks = [(0, 0)]
    while marks[-1][1] < text.nbytes:
        progress.current().advance()
        decoded, position = marks[-1]
        block = text.read(position, _BLOCK)
        if len(block) > 1 and block[-1] >= 0xC0:  # the first half of a character
            block = block[:-1]
        marks.append((decoded + len(_decode(block)), position + len(block)))
    return marks


class Latin1(Data, frozen=True, tag="Latin1"):
    text: Data
    marks: list[tuple[int, int]]  # filled by the first read, so that opening stays cheap

    def inputs(self) -> Sequence[Data]:
        return (self.text,)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        if not self.marks:
            self.marks[:] = _blocks(self.text)
        if self.marks[-1][0] != self.nbytes:
            raise FormatError("an array in the pickle has more or fewer bytes than its shape needs")
        first = self.marks[bisect_right(self.marks, offset, key=lambda mark: mark[0]) - 1]
        after = bisect_right(self.marks, offset + len(out), key=lambda mark: mark[0])
        last = self.marks[min(after, len(self.marks) - 1)]
        decoded = _decode(self.text.read(first[1], last[1] - first[1]))
        out[:] = memoryview(decoded)[offset - first[0] :][: len(out)]


def decoded(text: Data, nbytes: int | None = None) -> Data:
    if nbytes is not None:
        return Latin1(nbytes, text, [])
    marks = _blocks(text)
    return Latin1(marks[-1][0], text, marks)


def encoded(data: Data) -> Iterator[bytes]:
    for offset in range(0, data.nbytes, CHUNK_BYTES):
        progress.current().advance()
        yield data.read(offset, CHUNK_BYTES).decode("latin-1").encode("utf-8")
