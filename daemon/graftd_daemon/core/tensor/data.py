"""`Data`: bytes that are read only when needed, from a file, from memory or from other data.

Each kind declares its inputs, so all the data of a session is one graph without cycles. Nodes are
shared, and the paths through them can be exponentially many: `walk` is the way to visit them.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Protocol

from graftd_daemon.core import progress
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.context import ReadContext
from graftd_protocol.errors import ChecksumError

CHUNK_BYTES = 2 << 20


class Checksum(Protocol):
    """A stored checksum. Once it has been fed all of its data in order, it can be compared."""

    name: str

    def update(self, chunk: memoryview) -> None: ...

    def matches(self, context: ReadContext) -> bool: ...


class Data(Stored, frozen=True, tag="Data"):
    nbytes: int

    def inputs(self) -> Sequence["Data"]:
        """The data that this is computed from."""
        return ()

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        """Fill `out` with the bytes from `offset` on. Safe to call from several threads."""
        raise NotImplementedError

    def checksum(self) -> Checksum | None:
        return None

    def read(
        self, offset: int = 0, count: int | None = None, context: ReadContext | None = None
    ) -> bytes:
        """Return at most `count` bytes. For headers and small values."""
        left = max(self.nbytes - offset, 0)
        out = bytearray(left if count is None else min(count, left))
        if out:
            self.read_into(offset, memoryview(out), context or ReadContext())
        return bytes(out)

    def part(self, start: int, nbytes: int) -> "Data":
        return self if nbytes == self.nbytes else Part(nbytes, self, start)


def walk(*tops: Data, is_opaque: Callable[[Data], object] = lambda data: False) -> Iterator[Data]:
    """Yield each node at or beneath `tops` once, inputs first, without entering opaque ones."""
    job, seen, stack = progress.current(), set[Data](), [(top, False) for top in tops]
    while stack:
        data, is_done = stack.pop()
        if is_done:
            yield data
        elif data not in seen:
            job.advance()
            seen.add(data)
            stack.append((data, True))
            if not is_opaque(data):
                stack += [(source, False) for source in reversed(data.inputs())]


class Wrapper(Data, frozen=True, tag="Wrapper"):
    """The bytes of its source, with something more known about them."""

    source: Data

    def inputs(self) -> Sequence[Data]:
        return (self.source,)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        self.source.read_into(offset, out, context)


class Inline(Data, frozen=True, tag="Inline"):
    content: bytes

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        out[:] = memoryview(self.content)[offset : offset + len(out)]


class Part(Data, frozen=True, tag="Part"):
    whole: Data
    start: int

    def inputs(self) -> Sequence[Data]:
        return (self.whole,)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        self.whole.read_into(self.start + offset, out, context)


class Repeated(Data, frozen=True, tag="Repeated"):
    pattern: bytes

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        skip = offset % len(self.pattern)
        out[:] = (self.pattern * (len(out) // len(self.pattern) + 2))[skip : skip + len(out)]


class Joined(Data, frozen=True, tag="Joined"):
    pieces: tuple[Data, ...]
    starts: tuple[int, ...]

    def inputs(self) -> Sequence[Data]:
        return self.pieces

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        index = bisect_right(self.starts, offset) - 1
        while len(out):
            piece, skip = self.pieces[index], offset - self.starts[index]
            count = min(len(out), piece.nbytes - skip)
            piece.read_into(skip, out[:count], context)
            out, offset, index = out[count:], offset + count, index + 1


class Elementwise(Data, frozen=True, tag="Elementwise"):
    """Data that is produced in whole elements, however a reader's range cuts them."""

    def element_size(self) -> int:
        raise NotImplementedError

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        raise NotImplementedError

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        size = self.element_size()
        first, skip = divmod(offset, size)
        if skip or len(out) % size:
            whole = memoryview(bytearray(-(-(skip + len(out)) // size) * size))
            self.read_elements(first, whole, context)
            out[:] = whole[skip : skip + len(out)]
        elif len(out):
            self.read_elements(first, out, context)


class Swapped(Elementwise, frozen=True, tag="Swapped"):
    """The other byte order. Tensors are little-endian everywhere inside the daemon."""

    source: Data
    word: int

    def inputs(self) -> Sequence[Data]:
        return (self.source,)

    def element_size(self) -> int:
        return self.word

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        self.source.read_into(first * self.word, out, context)
        np.frombuffer(out, f"u{self.word}").byteswap(inplace=True)


class SecondPass(Checksum):
    """Stands for checksums that cover other ranges than those being read. It reads them again."""

    def __init__(self, ranges: Iterable[Data]) -> None:
        self._ranges = tuple(ranges)
        sums = (data.checksum() for data in self._ranges)
        self.name = next((found.name for found in sums if found), "checksum")

    def update(self, chunk: memoryview) -> None:
        pass

    def matches(self, context: ReadContext) -> bool:
        try:
            for data in self._ranges:
                verify(data, "it", context)
        except ChecksumError:
            return False
        return True


class Vouched(Wrapper, frozen=True, tag="Vouched"):
    """Derived data, with the stored data under it: damage must not pass into a fresh checksum."""

    stored: tuple[Data, ...]

    def inputs(self) -> Sequence[Data]:
        return (self.source, *self.stored)

    def checksum(self) -> Checksum | None:
        return SecondPass(self.stored)


def checksummed(top: Data) -> list[Data]:
    """The outermost data with a stored checksum, at or beneath `top`."""
    if not top.inputs() or top.checksum():  # nearly every tensor of a file, so spare it the walk
        return [top] if top.checksum() else []
    return [data for data in walk(top, is_opaque=lambda data: data.checksum()) if data.checksum()]


def inline(content: bytes) -> Data:
    return Inline(len(content), content)


def join(pieces: list[Data]) -> Data:
    pieces = [piece for piece in pieces if piece.nbytes]
    if len(pieces) == 1:
        return pieces[0]
    *starts, total = accumulate((piece.nbytes for piece in pieces), initial=0)
    return Joined(total, tuple(pieces), tuple(starts))


def swapped(data: Data, word: int) -> Data:
    if isinstance(data, Swapped) and data.word == word:
        return data.source
    return data if word == 1 else Swapped(data.nbytes, data, word)


def stream(
    data: Data, label: str, context: ReadContext, buffer: memoryview | None = None
) -> Iterator[memoryview]:
    """Yield all the bytes, in chunks that share one buffer.

    Counts progress, stops when cancelled, and verifies a stored checksum after the last chunk.
    """
    job, data = progress.current(), context.resolve(data)  # a copy was verified as it was loaded
    checksum = data.checksum() if context.verify_checksums else None
    if buffer is None:
        buffer = memoryview(bytearray(min(data.nbytes, CHUNK_BYTES) or 1))
    for offset in range(0, data.nbytes, len(buffer)):
        chunk = buffer[: data.nbytes - offset]
        data.read_into(offset, chunk, context)
        if checksum:
            checksum.update(chunk)
        job.advance(len(chunk))
        yield chunk
    if checksum and not checksum.matches(context):
        raise mismatch(checksum, label)


def mismatch(checksum: Checksum, label: str) -> ChecksumError:
    return ChecksumError(
        f"{checksum.name} mismatch in {label}: its bytes differ from those that were saved. "
        "Restore the file from a copy, remove that tensor, or save with --ignore-checksums"
    )


def verify(data: Data, label: str, context: ReadContext) -> None:
    """Check a stored checksum ahead of reading only part of the data, or reading out of order."""
    data = context.resolve(data)
    if isinstance(data, Vouched):
        for stored in data.stored:
            verify(stored, label, context)
    elif context.verify_checksums and data.checksum() and data not in context.verified:
        progress.current().total += data.nbytes
        for _ in stream(data, label, context):
            pass
        context.verified.add(data)
