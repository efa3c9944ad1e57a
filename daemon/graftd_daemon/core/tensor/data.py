"""Bytes that are read only when needed: from a file, from memory, or computed from others."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Protocol

from graftd_daemon.core import progress
from graftd_daemon.core.stored import Stored
from graftd_protocol.errors import ChecksumError

CHUNK_BYTES = 2 << 20


class Checksum(Protocol):
    """Fed all of some data in order, says whether it is what was stored."""

    name: str

    def update(self, chunk: memoryview) -> None: ...

    def matches(self) -> bool: ...


class Data(Stored, frozen=True):
    nbytes: int

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes from `offset` on. Safe to call from several threads."""
        raise NotImplementedError

    def checksum(self) -> Checksum | None:
        return None

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        """At most `count` bytes, for headers and small values."""
        left = max(self.nbytes - offset, 0)
        out = bytearray(left if count is None else min(count, left))
        if out:
            self.read_into(offset, memoryview(out))
        return bytes(out)

    def part(self, start: int, nbytes: int) -> "Data":
        return self if nbytes == self.nbytes else Part(nbytes, self, start)


class Inline(Data, frozen=True):
    content: bytes

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = memoryview(self.content)[offset : offset + len(out)]


class Part(Data, frozen=True):
    whole: Data
    start: int

    def read_into(self, offset: int, out: memoryview) -> None:
        self.whole.read_into(self.start + offset, out)


class Repeated(Data, frozen=True):
    pattern: bytes

    def read_into(self, offset: int, out: memoryview) -> None:
        skip = offset % len(self.pattern)
        out[:] = (self.pattern * (len(out) // len(self.pattern) + 2))[skip : skip + len(out)]


class Joined(Data, frozen=True):
    pieces: tuple[Data, ...]
    starts: tuple[int, ...]

    def read_into(self, offset: int, out: memoryview) -> None:
        index = bisect_right(self.starts, offset) - 1
        while len(out):
            piece, skip = self.pieces[index], offset - self.starts[index]
            count = min(len(out), piece.nbytes - skip)
            piece.read_into(skip, out[:count])
            out, offset, index = out[count:], offset + count, index + 1


class Elementwise(Data, frozen=True):
    """Data that is produced in whole elements, however a reader's range cuts them."""

    def element_size(self) -> int:
        raise NotImplementedError

    def read_elements(self, first: int, out: memoryview) -> None:
        raise NotImplementedError

    def read_into(self, offset: int, out: memoryview) -> None:
        size = self.element_size()
        first, skip = divmod(offset, size)
        if skip or len(out) % size:
            whole = memoryview(bytearray(-(-(skip + len(out)) // size) * size))
            self.read_elements(first, whole)
            out[:] = whole[skip : skip + len(out)]
        elif len(out):
            self.read_elements(first, out)


class Swapped(Elementwise, frozen=True):
    """The other byte order. Tensors are little-endian everywhere inside the daemon."""

    source: Data
    word: int

    def element_size(self) -> int:
        return self.word

    def read_elements(self, first: int, out: memoryview) -> None:
        import numpy as np

        self.source.read_into(first * self.word, out)
        np.frombuffer(out, f"u{self.word}").byteswap(inplace=True)


class _Upstream:
    """The checksum of derived data holds if those of all its sources do."""

    def __init__(self, stored: tuple[Data, ...]) -> None:
        self._stored = stored
        self.name = next((found.name for data in stored if (found := data.checksum())), "checksum")

    def update(self, chunk: memoryview) -> None:
        pass

    def matches(self) -> bool:
        try:
            for data in self._stored:
                verify(data, "it")
        except ChecksumError:
            return False
        return True


class Vouched(Data, frozen=True):
    """Derived data, with the stored data under it: damage must not pass into a fresh checksum."""

    source: Data
    stored: tuple[Data, ...]

    def read_into(self, offset: int, out: memoryview) -> None:
        self.source.read_into(offset, out)

    def checksum(self) -> Checksum | None:
        return _Upstream(self.stored)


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


def stream(data: Data, label: str, buffer: memoryview | None = None) -> Iterator[memoryview]:
    """All the bytes, in chunks that share one buffer.

    Counts progress, stops when cancelled, and verifies a stored checksum after the last chunk.
    """
    job = progress.current()
    data = job.resident.get(data, data)  # a resident copy was verified as it was loaded
    checksum = data.checksum() if job.verify_checksums else None
    if buffer is None:
        buffer = memoryview(bytearray(min(data.nbytes, CHUNK_BYTES) or 1))
    for offset in range(0, data.nbytes, len(buffer)):
        chunk = buffer[: data.nbytes - offset]
        data.read_into(offset, chunk)
        if checksum:
            checksum.update(chunk)
        job.advance(len(chunk))
        yield chunk
    if checksum and not checksum.matches():
        raise mismatch(checksum, label)


def mismatch(checksum: Checksum, label: str) -> ChecksumError:
    return ChecksumError(
        f"{checksum.name} mismatch in {label}: its bytes differ from those that were saved. "
        "Restore the file from a copy, remove that tensor, or save with --ignore-checksums"
    )


def verify(data: Data, label: str) -> None:
    """Check a stored checksum ahead of reading only part of the data, or reading out of order."""
    job = progress.current()
    data = job.resident.get(data, data)
    if isinstance(data, Vouched):
        for stored in data.stored:
            verify(stored, label)
    elif job.verify_checksums and data.checksum() and data not in job.verified:
        job.total += data.nbytes
        for _ in stream(data, label):
            pass
        job.verified.add(data)
