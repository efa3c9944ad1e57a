"""The daemon's side of the processes that run the HDF5 library.

On a damaged file the library may crash or never return, and it has one lock for all threads. So it
runs apart from the sessions. It gets descriptors and no paths, and therefore locks nothing.
"""

import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from graftd_daemon.core import progress
from graftd_daemon.formats.hdf5 import descriptions
from graftd_daemon.storage.sources import Extent
from graftd_protocol.errors import Error, FormatError

_MOST_READERS = 2


class Library:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "graftd_daemon.formats.hdf5.library"]
        with theirs:
            environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)
        self._replies = select.poll()
        self._replies.register(self._socket, select.POLLIN)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def call(
        self, name: str, *arguments: object, files: Sequence[int] = (), returns: Any = Any
    ) -> Any:
        """Call the library. Raise `OSError` if I/O failed, and `FormatError` if the library did."""
        try:
            descriptions.send(self._socket, [name, arguments], files)
            while not self._replies.poll(100):
                progress.current().advance()
            body, _ = descriptions.receive(self._socket)
        except BaseException as error:
            self.stop()
            if isinstance(error, OSError | EOFError):
                raise FormatError("it is damaged: the HDF5 library crashed or hung on it") from None
            raise
        number, failure, result = msgspec.msgpack.decode(body, type=tuple[int, str, msgspec.Raw])
        if number == descriptions.NO_FILTER:
            raise Error(failure)
        if number:
            raise OSError(number, os.strerror(number))
        if failure:
            raise FormatError(failure)
        return msgspec.msgpack.decode(result, type=returns)

    def about(self, source: Extent, name: str, *arguments: object, **options: Any) -> Any:
        """Make a call whose first argument is the HDF5 file in `source`."""
        file = source.file
        identity = (*file.stamp, source.start, source.nbytes)
        descriptor = file.open()
        files = (descriptor.number, *options.pop("files", ()))
        try:
            return self.call(name, identity, *arguments, files=files, **options)
        finally:
            file.check()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()


_idle: list[Library] = []
_lock = threading.Lock()
_readers = threading.Semaphore(_MOST_READERS)


@contextmanager
def borrowed(stop_on_error: bool = False) -> Iterator[Library]:
    with _lock:
        library = _idle.pop() if _idle else None
    if library is None or not library.is_running:
        library = Library()
    try:
        yield library
    except BaseException:
        if stop_on_error:
            library.stop()
        raise
    finally:
        with _lock:
            if library.is_running and len(_idle) < _MOST_READERS:
                _idle.append(library)
            else:
                library.stop()


def ask(source: Extent, name: str, *arguments: object, **options: Any) -> Any:
    with _readers, borrowed() as library:
        return library.about(source, name, *arguments, **options)
