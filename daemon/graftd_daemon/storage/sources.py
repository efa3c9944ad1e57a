"""Users' files, read with `pread` and checked with `fstat` afterwards.

They are never mapped or locked: trainers overwrite in place, which kills a mapping with SIGBUS
or changes it silently, and a lock would break the trainer's own save.
"""

import errno
import os
from collections.abc import Iterable
from typing import Any

from zlib_ng import zlib_ng

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data, walk
from graftd_daemon.storage import descriptors
from graftd_daemon.storage.descriptors import Descriptor, Entry, Pin, SourceRef
from graftd_daemon.storage.descriptors import Stamp as Stamp
from graftd_protocol.errors import Error, SourceChangedError, TruncatedError, from_os_error


def stamp_at(path: str) -> Stamp | None:
    try:
        return Stamp.of(os.stat(path))
    except OSError:
        return None


class SourceFile:
    """One version of a file. It pickles as its `SourceRef`, which another process opens again.

    `descriptor` is that of an unnamed file, which `path` then only labels. `staged_at` is where the
    file waits until a commit renames it to `path`.
    """

    def __init__(
        self, path: str, descriptor: int | None = None, staged_at: str | None = None
    ) -> None:
        self._use(descriptors.open_entry(path, descriptor, staged_at))

    def _use(self, entry: Entry) -> None:
        self._entry = entry
        self.path, self.stamp = entry.ref
        self.size = self.stamp.size

    @staticmethod
    def at(ref: SourceRef) -> "SourceFile":
        """Return the file that a reference names. Reads raise if another version is there."""
        file = SourceFile.__new__(SourceFile)
        file._use(descriptors.entry_for(ref))
        return file

    def __reduce__(self) -> tuple[Any, ...]:
        if self._entry.is_unnamed:
            raise Error(f"the temporary bytes of {self.path} cannot be sent to another process")
        return SourceFile.at, (SourceRef(self._entry.location, self.stamp),)

    @property
    def ref(self) -> SourceRef:
        return SourceRef(self.path, self.stamp)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def pinned(self) -> "SourceFile":
        """Keep a file that belongs to no checkpoint open for as long as anything refers to it."""
        self._pin = Pin([self.ref], "borrowed")
        return self

    def open(self) -> Descriptor:
        """Return a descriptor, whose number is valid for as long as the caller keeps it."""
        return self._entry.open()

    @property
    def why_closed(self) -> str | None:
        """Why no descriptor holds the file, if none does."""
        return None if self._entry.descriptor else self._entry.why_closed

    @property
    def can_be_shared(self) -> bool:
        """Whether another process could open these bytes by name."""
        return not self._entry.is_unnamed and self._entry.can_reopen

    @property
    def is_intact(self) -> bool:
        """Whether the bytes that were opened can still be read."""
        try:
            self.check()
        except SourceChangedError:
            return False
        return True

    @property
    def is_current(self) -> bool:
        """Whether the path still leads to those bytes."""
        return self._entry.is_current

    def check(self) -> None:
        if self._entry.descriptor or not self.is_current:
            self.read_into(0, memoryview(b""))

    def read_into(self, offset: int, out: memoryview) -> None:
        entry = self._entry
        descriptor, entry.idle_rounds = entry.descriptor or entry.open(), 0
        try:
            while len(out) and (count := os.preadv(descriptor.number, [out], offset)):
                out, offset = out[count:], offset + count
            status = os.fstat(descriptor.number)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise from_os_error(error, self.path) from None
            entry.is_gone = True
        if (
            entry.is_gone
            or status.st_mtime_ns != self.stamp.modified
            or status.st_size != self.size
        ):
            raise SourceChangedError(
                f"{self.path} changed on disk after it was opened; {descriptors.RELOAD_ADVICE}"
            )
        if len(out):
            raise truncated(offset + len(out), self.size, self.name)

    def extent(self, start: int = 0, nbytes: int | None = None) -> "Extent":
        return Extent(self.size - start if nbytes is None else nbytes, self, start)


def truncated(needed: int, size: int, subject: str = "the file") -> TruncatedError:
    return TruncatedError(f"{subject} is truncated: it needs {needed:,} bytes and has {size:,}")


class Extent(Data, frozen=True, tag="Extent"):
    file: SourceFile
    start: int

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        self.file.read_into(self.start + offset, out)

    def part(self, start: int, nbytes: int) -> Data:
        return self if nbytes == self.nbytes else Extent(nbytes, self.file, self.start + start)


def refs_of(files: Iterable[SourceFile]) -> list[SourceRef]:
    return [file.ref for file in files]


def files_under(tops: Iterable[Data]) -> set[SourceFile]:
    """The files that some data is read from."""
    return {data.file for data in walk(*tops) if isinstance(data, Extent)}


class Crc32(Checksum):
    name = "CRC"

    def __init__(self, expected: int) -> None:
        self.expected = expected
        self.value = 0

    def update(self, chunk: memoryview) -> None:
        self.value = zlib_ng.crc32(chunk, self.value)

    def matches(self, context: ReadContext) -> bool:
        return self.value == self.expected
