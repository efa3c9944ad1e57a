"""Tensors on their way in from a client, and out to one."""

import contextlib
import errno
import mmap
import os
import tempfile
import threading
from typing import IO

from graftd_daemon.compute.memory.blocks import HostBlock, Loan
from graftd_daemon.compute.memory.feed import Feed
from graftd_daemon.core.tensor.data import Data, inline
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.journal import folders
from graftd_daemon.storage.descriptors import Pin
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import locations
from graftd_protocol.errors import DiskError

_IN_MEMORY_BYTES = 256 << 10


class Upload:
    """Bytes that arrive in pieces. Large ones go to a file that has no name."""

    def __init__(self) -> None:
        self._small = bytearray()
        self._file: IO[bytes] | None = None

    def add(self, piece: bytes) -> None:
        if self._file is None and len(self._small) + len(piece) <= _IN_MEMORY_BYTES:
            self._small += piece
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=locations.state_folder())  # noqa: SIM115
                self._file.write(self._small)
            self._file.write(piece)
            self._file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):
                if self._file is not None:
                    self._file.close()
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            report = folders.space_report()
            raise DiskError(f"there is no room for the values. {report}") from None

    def finish(self) -> Data:
        if self._file is None:
            return inline(bytes(self._small))
        with self._file as file:
            return SourceFile("an upload", file.fileno()).extent()


class Download:
    """A feed that a client draws on, with its window. It keeps the files that it reads open."""

    def __init__(self, feed: Feed, sources: Pin) -> None:
        self.feed = feed
        self.block = HostBlock(feed.window_bytes)
        self.window = memoryview(mmap.mmap(self.block.descriptor, feed.window_bytes))
        self._sources = sources


class Offers:
    """Descriptors that clients may collect over the second socket, each offer once."""

    _MOST_PER_CLIENT = 16

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._offers: dict[str, tuple[Client, list[HostBlock | Loan]]] = {}

    def make(self, client: Client, blocks: list[HostBlock | Loan]) -> str:
        ticket = os.urandom(16).hex()
        with self._lock:
            waiting = [old for old, (owner, _) in self._offers.items() if owner is client]
            for old in waiting[: -self._MOST_PER_CLIENT]:
                del self._offers[old]
            self._offers[ticket] = client, blocks
        return ticket

    def collect(self, ticket: str) -> list[HostBlock | Loan]:
        with self._lock:
            return self._offers.pop(ticket)[1] if ticket in self._offers else []

    def withdraw(self, client: Client) -> None:
        with self._lock:
            self._offers = {t: offer for t, offer in self._offers.items() if offer[0] is not client}
