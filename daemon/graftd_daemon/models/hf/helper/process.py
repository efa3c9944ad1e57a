"""The daemon's side of a helper: a warm process that has imported transformers.

Importing takes seconds, and a config can ask for endless time or memory, so neither happens beside
unsaved edits. A helper holds nothing that cannot be made again, and restarts at the next need.
"""

import importlib.util
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar, get_type_hints

import msgspec

from graftd_daemon.core import progress
from graftd_daemon.models.hf.helper import messages
from graftd_protocol.errors import Error, UsageError, from_code

INSTALL = 'run `pip install ".[models]"` in your clone of graftd'
_START_SECONDS = 300  # a first import from a network disk can take minutes

Reply = TypeVar("Reply")


class HelperError(Error):
    """The helper died, or ran past a limit."""


class Request(msgspec.Struct, Generic[Reply], frozen=True):
    """A question for a helper. Its fields and its reply travel as msgpack."""

    def answer(self, descriptors: Sequence[int]) -> Reply:
        """Compute the reply, in the helper. The return annotation says how to decode it.

        The daemon imports this class too, so import torch and transformers from inside the method.
        The descriptors are closed afterwards.
        """
        raise NotImplementedError


def is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


class Helper:
    """One process, which starts at the first request and answers one at a time."""

    def __init__(
        self, *, memory_bytes: int = 0, environment: Mapping[str, str] | None = None
    ) -> None:
        self._memory_bytes = memory_bytes  # 0 for no limit
        self._environment = environment or {}
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @property
    def pid(self) -> int | None:
        running = self._running
        return running[0].pid if running and running[0].poll() is None else None

    def ask(
        self,
        request: Request[Reply],
        descriptors: Sequence[int] = (),
        seconds: float | None = None,
    ) -> Reply:
        """Return the request's answer. Cancelling, or running past `seconds`, ends the process."""
        if not is_installed():
            raise UsageError(f"this needs transformers: {INSTALL}")
        kind = type(request)
        body = msgspec.msgpack.encode([kind.__module__, kind.__name__, request])
        with self._turn():
            try:
                channel = self._channel()
                messages.send(channel, body, descriptors)
                reply = _receive(channel, seconds)
            except BaseException as error:
                self.stop()
                if isinstance(error, OSError | EOFError):
                    raise HelperError(
                        "the process that runs transformers died; the session is intact, "
                        "and a retry starts a new one"
                    ) from None
                raise
        code, result = msgspec.msgpack.decode(reply, type=tuple[int, msgspec.Raw])
        if code:
            raise from_code(code, msgspec.msgpack.decode(result))
        answer: Reply = msgspec.msgpack.decode(result, type=get_type_hints(kind.answer)["return"])
        return answer

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            process, channel = running
            process.kill()
            process.wait()
            channel.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        while not self._lock.acquire(timeout=0.1):
            progress.current().advance()
        try:
            yield
        finally:
            self._lock.release()

    def _channel(self) -> socket.socket:
        if self._running and self.pid:
            return self._running[1]
        self.stop()
        progress.current().begin("importing transformers")
        channel, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", __package__, str(self._memory_bytes)]
        with theirs:
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), env={**os.environ, **self._environment}
            )
        self._running = process, channel
        if failure := _receive(channel, _START_SECONDS):
            raise HelperError(f"transformers does not import ({failure.decode()}): {INSTALL}")
        return channel


def _receive(channel: socket.socket, seconds: float | None) -> bytes:
    replies, start = select.poll(), time.monotonic()
    replies.register(channel, select.POLLIN)
    while not replies.poll(100):
        progress.current().advance()
        if seconds is not None and time.monotonic() - start > seconds:
            raise HelperError(f"transformers ran past the limit of {seconds:g} seconds")
    return messages.receive(channel)[0]
