"""The daemon's side of the worker: the one process that imports torch and owns the GPU.

Importing torch takes seconds and a CUDA fault kills its process, so neither happens beside
unsaved edits. The worker holds nothing that cannot be read again, and restarts at the next need.

A channel is a socket and a buffer that both processes map, served by one thread of the worker.
The daemon reads a chunk into the buffer and names a kernel to run on it.
"""

import mmap
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from graftd_daemon.compute.worker import messages
from graftd_daemon.core import progress
from graftd_daemon.storage import system
from graftd_protocol.errors import DeviceError, from_code

_IDLE_CHANNELS = 4


class Channel:
    def __init__(
        self, process: "subprocess.Popen[bytes]", control: socket.socket, nbytes: int
    ) -> None:
        self.process = process
        self.in_step = True  # false while a reply is owed
        self._socket, theirs = socket.socketpair()
        self._replies = select.poll()
        self._replies.register(self._socket, select.POLLIN)
        descriptor = system.shared_memory(nbytes)
        try:
            self.buffer = memoryview(mmap.mmap(descriptor, nbytes))
            socket.send_fds(control, [b"c"], [theirs.fileno(), descriptor])
        except OSError:
            raise _died() from None
        finally:
            os.close(descriptor)
            theirs.close()

    def call(self, kernel: messages.Kernel, **params: object) -> Any:
        """Run a kernel on the buffer, and return its result."""
        self.in_step = False
        try:
            messages.send(self._socket, [kernel, params])
            while not self._replies.poll(100):
                progress.current().advance()
            reply = messages.receive(self._socket)
        except (OSError, EOFError):
            self._end_worker()
            raise _died() from None
        self.in_step = True
        code, result, is_fatal = reply
        if is_fatal:
            self._end_worker()
        if code:
            raise from_code(code, result)
        return result

    def _end_worker(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self._socket.close()


def _died() -> DeviceError:
    return DeviceError("the torch worker died; the session is intact, and a retry starts a new one")


class Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[Channel] = []

    @property
    def pid(self) -> int | None:
        running = self._running
        return running[0].pid if running and running[0].poll() is None else None

    def _take(self, nbytes: int | None = None) -> Channel:
        with self._lock:
            if self.pid is None:
                self._discard()
            if self._running is None:
                control, theirs = socket.socketpair()
                command = [sys.executable, "-P", "-m", "graftd_daemon.compute.worker.kernels"]
                with theirs:
                    self._running = subprocess.Popen(command, stdin=theirs.fileno()), control
            if self._idle and not nbytes:
                return self._idle.pop()
            return Channel(*self._running, nbytes or messages.BUFFER_BYTES)

    def window(self, nbytes: int) -> closing[Channel]:
        """A channel for one upload. The worker pins its buffer until it is closed."""
        return closing(self._take(nbytes))

    @contextmanager
    def channel(self) -> Iterator[Channel]:
        channel = self._take()
        try:
            yield channel
        finally:
            with self._lock:
                reusable = channel.in_step and channel.process.pid == self.pid
                if reusable and len(self._idle) < _IDLE_CHANNELS:
                    self._idle.append(channel)
                else:
                    channel.close()

    def _discard(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._running is not None:
            process, control = self._running
            self._running = None
            control.close()
            process.kill()
            process.wait()

    def stop(self) -> None:
        with self._lock:
            self._discard()


WORKER = Worker()
