"""HDF5 files opened through a descriptor, and ranges of their datasets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5z

from graftd_daemon.core.tensor.geometry import Box, covered
from graftd_daemon.core.tensor.tensor import Shape, contiguous_strides
from graftd_daemon.formats.hdf5.library import elements, watchdog

_CACHE_BYTES = 24 << 20
_MOST_FILES = 2


class Window:
    """Part of a file as a file object. It leaves the descriptor's shared position alone."""

    failure = 0  # the last errno, which the library would report as damage

    def __init__(self, descriptor: int, start: int = 0, size: int = 0) -> None:
        self._descriptor = os.dup(descriptor)
        self._start, self._size, self._position = start, size, 0

    def __del__(self) -> None:
        os.close(self._descriptor)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        out = bytearray(count)
        self.readinto(out)
        return bytes(out)

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        total, end = len(out), self._size
        while out and self._position < end:
            part, at = out[: end - self._position], self._start + self._position
            count = self._attempt(os.preadv, [part], at)
            end = end if count else self._position
            out, self._position = out[count:], self._position + count
        out[:] = bytes(len(out))
        return total

    def write(self, buffer: Any) -> int:
        left = whole = memoryview(buffer).cast("B")
        while left:
            count = self._attempt(os.pwrite, left, self._position)
            left, self._position = left[count:], self._position + count
        self._size = max(self._size, self._position)
        return len(whole)

    def truncate(self, size: int) -> None:
        self._attempt(os.ftruncate, size)
        self._size = size

    def flush(self) -> None:
        pass

    def _attempt(self, call: Any, *arguments: object) -> Any:
        try:
            return call(self._descriptor, *arguments)
        except OSError as error:
            Window.failure = error.errno or 0
            raise


class Source:
    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.file = h5py.File(Window(descriptor, start, size), "r")
        self._last: tuple[bytes, Any, int] | None = None

    def dataset(self, path: bytes) -> tuple[Any, int]:
        """Open a dataset, and keep it open for its cache. Also return the bytes of one chunk."""
        if self._last is None or self._last[0] != path:
            self._last, dataset = None, h5d.open(self.file.id, path)
            settings, chunk_bytes = dataset.get_create_plist(), 0
            if settings.get_layout() == h5d.CHUNKED:
                chunk_bytes = prod(settings.get_chunk()) * dataset.get_type().get_size()
                dataset.close()
                access = h5p.create(h5p.DATASET_ACCESS)
                access.set_chunk_cache(10_007, max(_CACHE_BYTES, chunk_bytes), 0.75)
                dataset = h5d.open(self.file.id, path, access)
            self._last = path, dataset, chunk_bytes
        return self._last[1:]


_open: dict[tuple[int, ...], Source] = {}


def opened(descriptor: int, identity: list[int]) -> Source:
    key = tuple(identity)
    source = _open[key] = _open.pop(key) if key in _open else Source(descriptor, *key[-2:])
    if len(_open) > _MOST_FILES:
        _open.pop(next(iter(_open))).file.close()
    return source


def close_all() -> None:
    while _open:
        _open.popitem()[1].file.close()


def selection(dataset: Any, starts: Shape, sizes: Shape) -> tuple[Any, Any]:
    """The spaces in memory and in the file of a box of elements."""
    space = dataset.get_space()
    if not sizes:
        return space, space
    space.select_hyperslab(tuple(starts), tuple(sizes))
    return h5s.create_simple(tuple(sizes)), space


def boxes(shape: Shape, first: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The starts and sizes of the boxes that make up a range of elements."""
    for box in Box(0, shape, contiguous_strides(shape)).cover(first, stop):
        axes = covered(box, shape)
        yield tuple(axis.start for axis in axes), tuple(map(len, axes))


class MissingFilterError(Exception):
    """A dataset is compressed in a way that this installation cannot undo. That is no damage."""


@contextmanager
def decompressing(dataset: Any, path: bytes) -> Iterator[None]:
    """Blame a failed read on a filter that is not installed, if the dataset has one."""
    try:
        yield
    except OSError:
        settings = dataset.get_create_plist()
        for number in range(settings.get_nfilters()):
            if not h5z.filter_avail(code := settings.get_filter(number)[0]):
                raise MissingFilterError(
                    f"cannot read {path.decode('utf-8', 'replace')}: it needs the compression "
                    f"filter {code}; `pip install hdf5plugin`, then restart the daemon"
                ) from None
        raise


def read(descriptor: int, identity: list[int], path: bytes, first: int, count: int) -> Any:
    """Read a range of a dataset's numbers or records."""
    dataset, chunk_bytes = opened(descriptor, identity).dataset(path)
    memory_type = elements.memory_type(dataset.get_type())
    out = left = np.zeros(count * memory_type.get_size(), np.uint8)
    watchdog.allow(min(count * chunk_bytes, 1 << 30))
    with decompressing(dataset, path):
        for starts, sizes in boxes(dataset.shape, first, first + count):
            dataset.read(*selection(dataset, starts, sizes), left, memory_type)
            left = left[prod(sizes) * memory_type.get_size() :]
    return out.data
