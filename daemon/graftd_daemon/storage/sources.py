"""Users' files, read with `pread` on a held descriptor and checked with `fstat` afterwards.

They are never mapped or locked: trainers overwrite in place, which kills a mapping with SIGBUS
or changes it silently, and a lock would break the trainer's own save.
"""

import errno
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from zlib_ng import zlib_ng

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data, walk
from graftd_protocol.errors import FormatError, SourceChangedError, TruncatedError, from_os_error


class Stamp(NamedTuple):
    """ctime is left out: it also moves on chmod and rename, which leave the bytes intact."""

    size: int
    modified: int
    inode: int
    device: int

    @staticmethod
    def of(status: os.stat_result) -> "Stamp":
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ino, status.st_dev)


def stamp_at(path: str) -> Stamp | None:
    try:
        return Stamp.of(os.stat(path))
    except OSError:
        return None


class SourceFile:
    """Closes when the last tensor that refers to it is gone."""

    descriptor = -1
    _is_gone = False  # NFS drops a held file when another machine replaces or deletes it

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        self.path = path
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            flags = os.O_RDONLY | os.O_NONBLOCK
            self.descriptor = os.open(path, flags) if descriptor is None else os.dup(descriptor)
            status = os.fstat(self.descriptor)
        except OSError as error:
            raise from_os_error(error, path) from None
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is not a regular file")
        self.stamp = Stamp.of(status)
        self.size = status.st_size

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_intact(self) -> bool:
        """Whether the held bytes are still those that were opened."""
        try:
            status = os.fstat(self.descriptor)
        except OSError as error:
            self._explain(error)
            return False
        same = status.st_mtime_ns == self.stamp.modified and status.st_size == self.size
        return same and not self._is_gone

    def _explain(self, error: OSError) -> None:
        """Note that the file is gone, or raise what else is wrong."""
        if error.errno != errno.ESTALE:
            raise from_os_error(error, self.path) from None
        self._is_gone = True

    @property
    def is_current(self) -> bool:
        """Whether the path still leads to those bytes."""
        return not self._is_gone and stamp_at(self.path) == self.stamp

    def check(self) -> None:
        if not self.is_intact:
            raise SourceChangedError(
                f"{self.path} changed on disk after it was opened; "
                "`reload` reads the new file and replays your unsaved edits"
            )

    def read_into(self, offset: int, out: memoryview) -> None:
        try:
            while len(out) and (count := os.preadv(self.descriptor, [out], offset)):
                out, offset = out[count:], offset + count
        except OSError as error:
            self._explain(error)
        self.check()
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
