"""The arrays of an Orbax checkpoint, which are zarr arrays in files or in an OCDBT database."""

import threading
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.limits import MAX_TENSOR_BYTES, MAX_ZARR_CHUNK_BYTES
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise
from graftd_daemon.core.tensor.geometry import Box, covered
from graftd_daemon.core.tensor.tensor import Shape, Tensor, contiguous_strides, dense
from graftd_daemon.storage.descriptors import RELOAD_ADVICE
from graftd_daemon.storage.sources import Extent
from graftd_protocol.errors import Error, FormatError, SourceChangedError, UnreadFormatError

# A chunk is compressed as a whole, and is often the whole array. So a command decodes a large
# window at a time, and keeps the last few.
_WINDOW_BYTES = 256 << 20
_KEPT_BYTES = 2 * _WINDOW_BYTES
_lock = threading.Lock()
_windows: WeakKeyDictionary[progress.Task, dict[tuple[Data, int], memoryview]] = WeakKeyDictionary()


def _cause(error: Exception) -> str:
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]


class Store:
    """Where the arrays of one tree are. Arrays that share a context share the database's index."""

    def __init__(self, folder: str, is_ocdbt: bool, driver: str, is_dense: bool) -> None:
        try:
            import tensorstore
        except ImportError:
            raise UnreadFormatError(
                "an Orbax checkpoint needs the orbax extra: "
                'run `pip install ".[orbax]"` in your clone of graftd'
            ) from None
        self._open, self._context = tensorstore.open, tensorstore.Context()
        self.settings = folder, is_ocdbt, driver, is_dense

    def open(self, name: str) -> Any:
        folder, is_ocdbt, driver, is_dense = self.settings
        place: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
        if is_ocdbt:
            place = {"driver": "ocdbt", "base": place}
        spec = {"driver": driver, "kvstore": place, "path": name}
        # zarr takes a missing chunk for zeros, unless it is told that all were written.
        options = {"fill_missing_data_reads": not is_dense}
        return self._open(spec | options, read=True, context=self._context).result()

    def tensor(self, name: str, files: tuple[Extent, ...]) -> Tensor:
        try:
            array = self.open(name)
        except ValueError as error:
            raise FormatError(f"the array {name} is missing or damaged: {_cause(error)}") from None
        dtype, shape = array.dtype.name, tuple(array.shape)
        if dtype not in dtypes.ITEM_SIZES:
            raise UnreadFormatError(f"cannot read {name}, whose type is {dtype}")
        size = dtypes.ITEM_SIZES[dtype]
        chunk = size * prod(array.chunk_layout.read_chunk.shape or ())
        if chunk > MAX_ZARR_CHUNK_BYTES or size * prod(shape) > MAX_TENSOR_BYTES:
            raise UnreadFormatError(
                f"{name} is over the limit of {MAX_ZARR_CHUNK_BYTES:,} bytes for a chunk, or of "
                f"{MAX_TENSOR_BYTES:,} for an array"
            )
        data = ZarrArray(size * prod(shape), self.settings, name, dtype, shape, files)
        return dense(data, dtype, shape)


class ZarrArray(Elementwise, frozen=True, tag="ZarrArray"):
    """An array's elements. tensorstore reads by path, so `files` show if the version changes."""

    store: tuple[str, bool, str, bool]
    name: str
    dtype: str
    shape: Shape
    files: tuple[Extent, ...]

    def inputs(self) -> tuple[Data, ...]:
        return self.files

    def element_size(self) -> int:
        return dtypes.ITEM_SIZES[self.dtype]

    def _decode(self, first: int, last: int) -> memoryview:
        import numpy as np

        failure: Error | None = None
        try:
            array, pieces = Store(*self.store).open(self.name), []
            for box in Box(0, self.shape, contiguous_strides(self.shape)).cover(first, last):
                index = tuple(slice(axis.start, axis.stop) for axis in covered(box, self.shape))
                pieces.append(array[index].read(order="C").result().reshape(-1).view(np.uint8))
        except (ValueError, IndexError) as error:
            failure = FormatError(f"{self.name} is missing or damaged: {_cause(error)}")
        if changed := [extent.file.path for extent in self.files if not extent.file.is_current]:
            raise SourceChangedError(
                f"{changed[0]} changed or went away after it was opened; {RELOAD_ADVICE}"
            )
        if failure:
            raise failure
        window: memoryview = (np.concatenate(pieces) if pieces[1:] else pieces[0]).data
        return window

    def _window(self, number: int) -> memoryview:
        length, task = _WINDOW_BYTES // self.element_size(), progress.current()
        with _lock:
            kept = _windows.setdefault(task, {})
            window = kept.pop((self, number), None)
            if window is None:
                task.advance()
                window = self._decode(number * length, min((number + 1) * length, prod(self.shape)))
            while sum(map(len, kept.values())) > _KEPT_BYTES or len(kept) > 64:
                del kept[next(iter(kept))]
            kept[self, number] = window
            return window

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        offset = first * self.element_size()
        while len(out):
            number, skip = divmod(offset, _WINDOW_BYTES)
            piece = self._window(number)[skip : skip + len(out)]
            out[: len(piece)] = piece
            out, offset = out[len(piece) :], offset + len(piece)
