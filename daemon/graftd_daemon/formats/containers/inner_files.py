"""The files inside an archive or a compressed file, in the form that readers and writers take.

Nothing is unpacked under its own name: compressed bytes go to one temporary file that has none.
"""

import io
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from graftd_daemon.core.limits import EXPANSION_ALLOWANCE, MAX_EXPANSION
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.formats.api import Candidate, FolderPlan, Plan, PlannedFile
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import Extent, SourceFile, truncated
from graftd_protocol import urls
from graftd_protocol.errors import DiskError, UnreadFormatError, UsageError
from graftd_protocol.units import format_size


class InnerFile(SourceFile):
    """A range of another file, under a path of its own."""

    def __init__(self, path: str, bytes_: Extent) -> None:
        self.path, self.size, self._bytes = path, bytes_.nbytes, bytes_
        self.stamp = bytes_.file.stamp

    def read_into(self, offset: int, out: memoryview) -> None:
        self._bytes.file.read_into(self.extent(offset, len(out)).start, out)

    def extent(self, start: int = 0, nbytes: int | None = None) -> Extent:
        nbytes = self.size - start if nbytes is None else nbytes
        if start + nbytes > self.size:
            raise truncated(start + nbytes, self.size, self.name)
        return self._bytes.file.extent(self._bytes.start + start, nbytes)


class InnerCandidate(Candidate):
    """A file in a container. Its path is below the container's, so nothing lies beside it."""

    def __init__(self, path: str, bytes_: Extent) -> None:
        super().__init__(path)
        self.file = InnerFile(path, bytes_)


class Reader(io.RawIOBase):
    """Data as the standard library's archive modules want it: a file object that can seek."""

    def __init__(self, data: Data) -> None:
        self._data, self._position = data, 0

    def read(self, size: int = -1) -> bytes:
        if size > EXPANSION_ALLOWANCE:
            raise UnreadFormatError(f"it has a header of more than {EXPANSION_ALLOWANCE:,} bytes")
        chunk = self._data.read(self._position, None if size < 0 else size)
        self._position += len(chunk)
        return chunk

    def readinto(self, buffer: Any) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._data.nbytes)[whence], 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


def check_expansion(packed: int, expanded: int) -> None:
    if expanded > EXPANSION_ALLOWANCE + MAX_EXPANSION * packed:
        raise UnreadFormatError(
            f"{format_size(packed)} of it expand to {format_size(expanded)}, past the limit of "
            f"{MAX_EXPANSION} times plus {format_size(EXPANSION_ALLOWANCE)}; if you trust it, "
            "unpack it yourself"
        )


def expanded(path: str, chunks: Iterable[bytes | memoryview]) -> Extent:
    """Write bytes to a temporary file, which is freed with the last tensor that refers to it."""
    folder = tempfile.gettempdir()
    room = shutil.disk_usage(folder).free // 2
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            if file.tell() + len(chunk) > room:
                raise DiskError(
                    f"{path} expands to over {format_size(room)}, half of the free space in "
                    f"{folder}; unpack it yourself, or start the daemon with another TMPDIR"
                )
            file.write(chunk)
        file.flush()
        return SourceFile(path, file.fileno()).extent()


def single_file(plan: Plan) -> PlannedFile:
    if not isinstance(plan, FolderPlan):
        return plan
    if len(plan.files) != 1:
        raise UsageError("this checkpoint is several files, so it cannot be packed as one")
    return next(iter(plan.files.values()))


def written(plan: PlannedFile, destination: str, outer: Output) -> Data:
    """Write an inner file out of sight, since its size must be known before it is packed."""
    folder = tempfile.gettempdir() if urls.is_url(destination) else os.path.dirname(destination)
    with closing(Output(folder, 0o600, outer.context)) as scratch:
        plan.write(scratch)
        scratch.flush()
        return SourceFile(destination, scratch.descriptor).extent()
