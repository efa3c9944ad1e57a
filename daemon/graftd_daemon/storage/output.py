"""A file being written, which has no name until it is whole."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable

from graftd_daemon.core.data import CHUNK_BYTES, Data, stream
from graftd_daemon.storage import system

_WRITEBACK_BYTES = 16 << 20
# Writes of a huge page (2 MB) or more can fill the page cache several times slower in a VM.
_WRITE_BYTES = 1 << 20
_GATHER_BELOW = 256 << 10
_TEMPORARY = re.compile(r"\.graftd-([0-9a-f]{8})-([0-9]+)-[0-9a-f]{8}")

# NFS and FUSE give such names to a file that was removed while a program had it open.
_DEBRIS = re.compile(r"\.graftd-.*|\.(nfs|fuse_hidden)[0-9a-f]{8,}")


def is_debris(name: str) -> bool:
    """Whether a name in a folder is a by-product of writing there, which no copy should include."""
    return bool(_DEBRIS.fullmatch(name))


def _host() -> str:
    import zlib

    return f"{zlib.crc32(os.uname().nodename.encode()):08x}"


def temporary_path(folder: str) -> str:
    """A hidden name that says which process owns it, so that `sweep` can tell it is debris."""
    return os.path.join(folder, f".graftd-{_host()}-{os.getpid()}-{os.urandom(4).hex()}")


def sweep(folder: str) -> None:
    """Remove what a daemon on this host left behind when it was killed in a save."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            match = _TEMPORARY.fullmatch(name)
            if match and match[1] == _host() and not _is_running(int(match[2])):
                remove(os.path.join(folder, name))


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        with open(f"/proc/{pid}/stat", "rb") as status:
            return not status.read().rpartition(b") ")[2].startswith(b"Z")
    except ProcessLookupError:
        return False
    except OSError:
        return True


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


class Output:
    def __init__(self, folder: str, mode: int = 0o666) -> None:
        self._name: str | None = None
        try:
            if not os.path.isdir("/proc/self/fd"):
                raise OSError("an unnamed file could not be linked")
            self.descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
        except (AttributeError, OSError):
            self._name = temporary_path(folder)
            self.descriptor = os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
        self.position = 0
        self._pending = bytearray()
        self._written_back = 0
        self._buffer: memoryview | None = None

    @property
    def buffer(self) -> memoryview:
        """Scratch space to stream through."""
        if self._buffer is None:
            self._buffer = memoryview(bytearray(CHUNK_BYTES))
        return self._buffer

    def write(self, chunk: bytes | bytearray | memoryview) -> None:
        self.position += len(chunk)
        if len(chunk) < _GATHER_BELOW:
            self._pending += chunk
            if len(self._pending) >= CHUNK_BYTES:
                self.flush()
            return
        self.flush()
        self._write_all(memoryview(chunk))
        if self.position - self._written_back >= _WRITEBACK_BYTES:
            start, self._written_back = self._written_back, self.position & ~(CHUNK_BYTES - 1)
            system.start_writeback(self.descriptor, start, self._written_back - start)

    def write_chunks(self, chunks: Iterable[bytes | memoryview]) -> None:
        for chunk in chunks:
            self.write(chunk)

    def copy(self, data: Data, label: str) -> None:
        self.write_chunks(stream(data, label, self.buffer))

    def flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._write_all(memoryview(pending))

    def _write_all(self, view: memoryview) -> None:
        while len(view):
            view = view[os.write(self.descriptor, view[:_WRITE_BYTES]) :]

    def finish(self, like: str | None = None) -> None:
        """Make the bytes durable, with the mode and owner of the file that they will replace."""
        self.flush()
        self._buffer = None
        if like is not None and os.path.isfile(like):
            status = os.stat(like)
            for owner in (status.st_uid, -1):
                with contextlib.suppress(OSError):
                    os.fchown(self.descriptor, owner, status.st_gid)
                    break
            with contextlib.suppress(OSError):
                os.fchmod(self.descriptor, status.st_mode & 0o777)
        system.sync_file(self.descriptor)

    def name(self, path: str) -> None:
        """Give the finished file its first name, which must be free."""
        if self._name is not None:
            os.rename(self._name, path)
            self._name = None
            return
        descriptors = os.open("/proc/self/fd", os.O_RDONLY)
        try:
            # Python only asks linkat to follow the link when it is given a folder's descriptor.
            os.link(str(self.descriptor), path, src_dir_fd=descriptors, follow_symlinks=True)
        finally:
            os.close(descriptors)

    def replace(self, path: str) -> None:
        folder = os.path.dirname(path)
        temporary = temporary_path(folder)
        self.name(temporary)
        try:
            os.rename(temporary, path)
        except OSError:
            remove(temporary)
            raise
        system.sync_folder(folder)

    def close(self) -> None:
        os.close(self.descriptor)
        if self._name is not None:
            remove(self._name)
