"""Allocations that hold many storages: in shared memory, or on a device in the worker.

A descriptor or an IPC handle for each of 100,000 tensors would be too many.
"""

import contextlib
import os
import threading
from typing import Any

from graftd_daemon.compute.memory.feed import Feed, Placed
from graftd_daemon.compute.worker import messages
from graftd_daemon.compute.worker.channel import WORKER, Channel
from graftd_daemon.core import progress
from graftd_daemon.core.parallel import in_parallel
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Part, stream
from graftd_daemon.storage import system
from graftd_protocol.errors import DeviceError, Error

HOST = "cpu"
_ALIGNMENT = 512
_LOADERS = 4


class Block:
    """One allocation, which holds many storages."""

    def __init__(self, device: str, nbytes: int) -> None:
        self.number = fresh()
        self.device = device
        self.nbytes = nbytes

    @property
    def is_alive(self) -> bool:
        return True

    def fill(self, placed: Placed, context: ReadContext) -> None:
        """Copy each data to its offset."""
        raise NotImplementedError

    def read_into(self, start: int, out: memoryview) -> None:
        raise NotImplementedError


class HostBlock(Block):
    """Shared memory. It is sealed once it is filled, so a client can only map it copy-on-write."""

    descriptor = -1

    def __init__(self, nbytes: int) -> None:
        super().__init__(HOST, nbytes)
        self.descriptor = system.shared_memory(nbytes)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    def fill(self, placed: Placed, context: ReadContext) -> None:
        count = _LOADERS if self.nbytes > len(placed) << 16 else 1
        shares = [placed[first::count] for first in range(min(count, len(placed)))]
        in_parallel(lambda share: self._write(share, context), shares)
        system.seal(self.descriptor)

    def _write(self, placed: Placed, context: ReadContext) -> None:
        buffer = memoryview(bytearray(1 << 20))
        for start, data, label in placed:
            for chunk in stream(data, label, context, buffer):
                if os.pwrite(self.descriptor, chunk, start) != len(chunk):
                    raise DeviceError("out of memory; `unload` frees some")
                start += len(chunk)

    def read_into(self, start: int, out: memoryview) -> None:
        while len(out):
            count = os.preadv(self.descriptor, [out], start)
            out, start = out[count:], start + count


class Loan:
    """Another process's use of a device's block, which lasts while `descriptor` is open anywhere.

    That is one end of a pipe, so the kernel ends the loan of a process that is killed.
    """

    def __init__(self, handle: dict[str, Any], descriptor: int) -> None:
        self.handle = handle
        self.descriptor = descriptor

    def __del__(self) -> None:
        os.close(self.descriptor)


class WorkerBlock(Block):
    """Memory on a device. It is freed once it has been dropped and its loans have ended."""

    def __init__(self, device: str, nbytes: int) -> None:
        super().__init__(device, nbytes)
        self.is_dropped = False
        self._lock = threading.Lock()
        self._loans: list[int] = []  # the other ends of their pipes
        self._pid: int | None = None
        with WORKER.channel() as channel:
            self._pid = channel.process.pid
            channel.call("devices.allocate", number=self.number, name=device, nbytes=nbytes)

    @property
    def is_alive(self) -> bool:
        return self._pid is not None and self._pid == WORKER.pid

    def lend(self) -> Loan:
        with WORKER.channel() as channel:
            handle = channel.call("devices.lend", number=self.number)
        with self._lock:
            if self.is_dropped:
                raise DeviceError("they were unloaded meanwhile")
            ours, theirs = os.pipe()
            os.set_blocking(ours, False)
            self._loans.append(ours)
            return Loan(handle, theirs)

    def settle(self) -> bool:
        """Forget the loans that have ended, and return whether any is left."""
        with self._lock:
            for pipe in list(self._loans):
                with contextlib.suppress(BlockingIOError):
                    if not self.is_alive or not os.read(pipe, 1):
                        self._loans.remove(pipe)
                        os.close(pipe)
            return bool(self._loans)

    def release(self) -> None:
        if self.is_alive:
            with contextlib.suppress(Error), progress.Task().running(), WORKER.channel() as channel:
                channel.call("devices.release", number=self.number)
            self._pid = None

    def fill(self, placed: Placed, context: ReadContext) -> None:
        feed = Feed(placed, self.nbytes, context)
        with WORKER.window(feed.window_bytes) as channel:
            while not feed.is_done:
                channel.call("devices.upload", number=self.number, copies=feed.fill(channel.buffer))
            channel.call("devices.upload", number=self.number, copies=[])  # waits for the last

    def read_into(self, start: int, out: memoryview) -> None:
        with WORKER.channel() as channel:
            while len(out):
                count = min(len(out), messages.BUFFER_BYTES)
                channel.call("devices.download", number=self.number, start=start, nbytes=count)
                out[:count] = channel.buffer[:count]
                out, start = out[count:], start + count


class Resident(Data, frozen=True, tag="Resident"):
    block: Block
    start: int

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        self.block.read_into(self.start + offset, out)


def _located(data: Data, offset: int, context: ReadContext) -> tuple[Data, int]:
    """The whole that `data` is part of, or its resident copy, and the offset into that."""
    while isinstance(data, Part):
        offset += data.start
        data = data.whole
    return context.resolve(data), offset


def place_on_device(data: Data, offset: int, nbytes: int, context: ReadContext) -> list[Any] | None:
    """Where a kernel finds a range of data, if it is resident in the worker."""
    data, offset = _located(data, offset, context)
    if isinstance(data, Resident) and isinstance(data.block, WorkerBlock):
        return [data.block.number, data.start + offset, nbytes]
    return None


def stage(
    channel: Channel, data: Data, offset: int, nbytes: int, at: int, context: ReadContext
) -> list[Any]:
    """Make a range of data available to a kernel, and return its place.

    If it is resident on a device, the kernel takes it from there. Otherwise it is read into the
    channel's buffer at `at`.
    """
    if place := place_on_device(data, offset, nbytes, context):
        return place
    data, offset = _located(data, offset, context)
    data.read_into(offset, channel.buffer[at : at + nbytes], context)
    return [None, at, nbytes]


def lay_out(wanted: dict[Data, str]) -> tuple[Placed, int]:
    """Each data's offset in a new block, and that block's size."""
    placed, size = [], 0
    for data, label in wanted.items():
        size += -size % (_ALIGNMENT if data.nbytes > 4096 else 64)
        placed.append((size, data, label))
        size += data.nbytes
    return placed, max(size, 1)


def populate(block: Block, placed: Placed, context: ReadContext) -> dict[Data, Resident]:
    progress.current().begin(f"loading to {block.device}", block.nbytes)
    block.fill(placed, context)
    return {data: Resident(data.nbytes, block, start) for start, data, _ in placed}
