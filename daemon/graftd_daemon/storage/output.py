"""A file being written, which has no name until it is whole."""

import contextlib
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from graftd_daemon.core.parallel import in_parallel
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import CHUNK_BYTES, Data, stream
from graftd_daemon.core.tensor.elements import stream_tensor
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.storage import system

Labelled = tuple[Tensor, str]  # a tensor, and its name for errors

_WRITEBACK_BYTES = 16 << 20
# Writes of a huge page (2 MB) or more can fill the page cache several times slower in a VM.
_WRITE_BYTES = 1 << 20
_GATHER_BELOW = 256 << 10
_SECTION_BYTES = 32 << 20
_TEMPORARY = re.compile(r"\.graftd-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8}")

PENDING = ".graftd-pending"  # the record of a commit that is under way in a folder
GIVEN_UP = "given-up"  # marks a staging folder whose files are kept for the user
_ABANDONED_SECONDS = 7 * 24 * 3600
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
# NFS and FUSE give such names to a file that was removed while a program had it open.
_DEBRIS = re.compile(r"\.graftd-.*|\.(nfs|fuse_hidden)[0-9a-f]{8,}")


def is_debris(name: str) -> bool:
    """Whether a name in a folder is a by-product of writing there, which no copy should include."""
    return bool(_DEBRIS.fullmatch(name))


def _host() -> str:
    """Names the processes that this one can see: containers may share a host name."""
    import zlib

    name = os.uname().nodename
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid").removeprefix(_FIRST_PID_NAMESPACE)
    return f"{zlib.crc32(name.encode()):08x}"


def temporary_path(folder: str) -> str:
    """A hidden name that says which process owns it, so that `sweep` can tell it is debris."""
    return os.path.join(folder, f".graftd-{_host()}-{os.getpid()}-{os.urandom(4).hex()}")


def is_temporary(name: str) -> bool:
    return bool(_TEMPORARY.fullmatch(name))


def is_own(name: str) -> bool:
    """Whether a temporary name was made by this process."""
    match = _TEMPORARY.fullmatch(name)
    return bool(match and match[1] == _host() and int(match[2]) == os.getpid())


def is_orphan(name: str) -> bool:
    """Whether a temporary name belongs to a process that is known to be dead."""
    match = _TEMPORARY.fullmatch(name)
    return bool(match and match[1] == _host() and not _is_running(int(match[2])))


def sweep(folder: str) -> None:
    """Remove what killed daemons left behind, unless a commit still needs it."""
    with contextlib.suppress(OSError):
        for name in filter(is_temporary, os.listdir(folder)):
            path = os.path.join(folder, name)
            if is_orphan(name) or time.time() - os.lstat(path).st_mtime > _ABANDONED_SECONDS:
                marks = os.path.join(folder, PENDING), os.path.join(path, GIVEN_UP)
                if not any(map(os.path.lexists, marks)):
                    remove(path)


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


class Section:
    """Writes on from one place in an open file."""

    def __init__(
        self, descriptor: int, position: int, context: ReadContext, turn: threading.Lock
    ) -> None:
        self.descriptor, self.position = descriptor, position
        self.context = context  # for reading what is copied in
        self._turn = turn  # a file takes one write at a time, and the kernel would spin to wait
        self._pending = bytearray()
        self._written_back = position

    @property
    def buffer(self) -> memoryview:
        """Scratch space to stream through."""
        return self.context.for_thread(_scratch)

    def write(self, chunk: bytes | bytearray | memoryview) -> None:
        if len(chunk) < _GATHER_BELOW:
            self._pending += chunk
            self.position += len(chunk)
            if len(self._pending) >= CHUNK_BYTES:
                self.flush()
            return
        self.flush()
        self.position += len(chunk)
        self._write_last(memoryview(chunk))
        if self.position - self._written_back >= _WRITEBACK_BYTES:
            start, self._written_back = self._written_back, self.position & ~(CHUNK_BYTES - 1)
            system.start_writeback(self.descriptor, start, self._written_back - start)

    def write_chunks(self, chunks: Iterable[bytes | memoryview]) -> None:
        for chunk in chunks:
            self.write(chunk)

    def copy(self, data: Data, label: str) -> None:
        self.write_chunks(stream(data, label, self.context, self.buffer))

    def write_tensors(self, tensors: Sequence[Labelled]) -> None:
        for tensor, label in tensors:
            self.write_chunks(stream_tensor(tensor, label, self.context, self.buffer))

    def flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._write_last(memoryview(pending))

    def _write_last(self, view: memoryview) -> None:
        """Write the bytes that end at the position."""
        while len(view):
            at = self.position - len(view)
            with self._turn:
                view = view[os.pwrite(self.descriptor, view[:_WRITE_BYTES], at) :]


def _scratch() -> memoryview:
    return memoryview(bytearray(CHUNK_BYTES))


class Output(Section):
    def __init__(
        self, folder: str, mode: int = 0o666, context: ReadContext | None = None, threads: int = 1
    ) -> None:
        self._name: str | None = None
        try:
            if not os.path.isdir("/proc/self/fd"):
                raise OSError("an unnamed file could not be linked")
            descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
        except (AttributeError, OSError):
            self._name = temporary_path(folder)
            descriptor = os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
        super().__init__(descriptor, 0, context or ReadContext(), threading.Lock())
        self._threads = threads

    def write_tensors(self, tensors: Sequence[Labelled]) -> None:
        """Write tensors one after another. Threads share those that take computing."""
        if any(tensor.storage.data.inputs() for tensor, _ in tensors):
            sizes = [tensor.nbytes for tensor, _ in tensors]
            self.write_each(sizes, lambda at, n: Section.write_tensors(at, tensors[n : n + 1]))
        else:
            super().write_tensors(tensors)

    def write_each(self, sizes: Sequence[int], write: Callable[[Section, int], None]) -> None:
        """Lay parts of these sizes one after another, and have threads write each by its number."""
        if self._threads == 1:
            for number in range(len(sizes)):
                write(self, number)
            return
        self.flush()
        runs: list[tuple[int, list[int]]] = []
        for number, size in enumerate(sizes):
            if not runs or self.position - runs[-1][0] >= _SECTION_BYTES:
                runs.append((self.position, []))
            runs[-1][1].append(number)
            self.position += size

        def write_run(run: tuple[int, list[int]]) -> None:
            section = Section(self.descriptor, run[0], self.context, self._turn)
            for number in run[1]:
                write(section, number)
            section.flush()

        in_parallel(write_run, runs, self._threads)
        self._written_back = self.position

    def finish(self) -> None:
        """Make the bytes durable."""
        self.flush()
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
        except OSError:  # a file system with unnamed files, but no hard links
            mode = os.fstat(self.descriptor).st_mode & 0o777
            with open(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode), "wb") as copy:
                while chunk := os.pread(self.descriptor, _WRITE_BYTES, copy.tell()):
                    copy.write(chunk)
                copy.flush()
                system.sync_file(copy.fileno())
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


@dataclass(frozen=True)
class Portable:
    """A file's writer that another process may run, even twice, since it changes nothing else.

    What it returns, such as where it put each tensor, comes back to `then` in the daemon.
    """

    write: Callable[[Output], Any]
    then: Callable[[Any], object] = lambda _: None

    def __call__(self, output: Output) -> None:
        self.then(self.write(output))


@dataclass(frozen=True)
class Pieces:
    """A file's contents as plain data, so that any executor can write it."""

    head: bytes
    tensors: Sequence[Labelled] = ()

    def __call__(self, output: Output) -> None:
        output.write(self.head)
        output.write_tensors(self.tensors)
