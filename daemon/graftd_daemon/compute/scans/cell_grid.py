"""Shrink a tensor to a grid of cells, to which every element contributes."""

import threading
from collections.abc import Iterator
from math import log, prod
from typing import Any, NamedTuple

import numpy as np

from graftd_daemon.compute.scans.arithmetic import real
from graftd_daemon.compute.scans.numbers import CHUNK_ELEMENTS, Scratch
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.parallel import in_parallel
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Shape, Tensor

# How each way of pooling joins two values, and what it starts from.
_JOINS: dict[str, tuple[np.ufunc, float]] = {
    "mean": (np.add, 0.0),
    "rms": (np.add, 0.0),
    "absmax": (np.maximum, 0.0),
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
}
_SPAN_ELEMENTS = 32 * CHUNK_ELEMENTS


class Cells(NamedTuple):
    """A heatmap's cells. A value is NaN where its cell has no finite element.

    `first` is the flat index of a cell's first NaN, or else the tensor's count plus that of its
    first Inf.
    """

    values: Any
    nan: Any
    inf: Any
    first: Any


def row_axes(shape: Shape) -> int:
    """How many leading axes run down the picture: the split that is closest to a square."""
    splits = range(1, len(shape))
    return min(splits, key=lambda n: abs(log(prod(shape[:n]) / prod(shape[n:]))), default=0)


def edges(size: int, most: int) -> list[int]:
    cells = min(size, most)
    return [cell * size // cells for cell in range(cells + 1)]


def _rectangles(first: int, end: int, width: int) -> Iterator[tuple[int, int, int, int]]:
    """Chunks of whole rows, or of part of one, as top, left, height and width."""
    while first < end:
        top, left = divmod(first, width)
        room = min(end - first, CHUNK_ELEMENTS)
        shape = (1, min(room, width - left)) if left or room < width else (room // width, width)
        yield top, left, *shape
        first += shape[0] * shape[1]


def _cuts(bounds: Any, start: int, length: int) -> tuple[slice, Any]:
    """The cells that a range touches, and where each begins within the range."""
    first = int(np.searchsorted(bounds, start, "right")) - 1
    last = int(np.searchsorted(bounds, start + length))
    return slice(first, last), np.maximum(bounds[first:last] - start, 0)


def pool(
    tensor: Tensor, rows: list[int], columns: list[int], how: str, peak: float, context: ReadContext
) -> Cells:
    """Reduce a tensor to cells.

    `rows` and `columns` are the cells' edges, and `peak` is the largest finite magnitude.
    """
    (join, start), shape = _JOINS[how], (len(rows) - 1, len(columns) - 1)
    nowhere = 2 * tensor.count
    cells = Cells(*(np.full(shape, value) for value in (start, 0, 0, nowhere)))
    down, across = np.array(rows), np.array(columns)
    scale = peak if peak and not 1e-100 < peak < 1e100 else 1.0  # keeps squares in range
    data, job = readable(tensor, context), progress.current()
    lock = threading.Lock()

    def add(top: int, left: int, height: int, width: int) -> None:
        offset = top * columns[-1] + left
        operand = context.for_thread(Scratch).read(
            data, tensor.dtype, offset, height * width, context
        )
        block = real(np, operand).reshape(height, width)
        (ys, y_cuts), (xs, x_cuts) = _cuts(down, top, height), _cuts(across, left, width)

        def gather(values: Any, into: Any, function: np.ufunc) -> None:
            part = function.reduceat(function.reduceat(values, x_cuts, 1, into.dtype), y_cuts, 0)
            with lock:
                function(into[ys, xs], part, out=into[ys, xs])

        if not (finite := np.isfinite(block)).all():
            is_inf = np.isinf(block)
            gather(np.isnan(block), cells.nan, np.add)
            gather(is_inf, cells.inf, np.add)
            places = np.arange(offset, offset + block.size).reshape(block.shape)
            places[is_inf] += tensor.count
            places[finite] = nowhere
            gather(places, cells.first, np.minimum)
            block[~finite] = start
        if scale != 1:
            block /= scale
        if how in ("rms", "absmax"):
            (np.square if how == "rms" else np.abs)(block, out=block)
        gather(block, cells.values, join)
        job.advance(block.size * dtypes.ITEM_SIZES[tensor.dtype])

    def span(first: int) -> None:
        end = min(first + _SPAN_ELEMENTS, tensor.count)
        with np.errstate(all="ignore"):
            for rectangle in _rectangles(first, end, columns[-1]):
                add(*rectangle)

    job.begin("drawing", tensor.nbytes)
    in_parallel(span, range(0, tensor.count, _SPAN_ELEMENTS))
    finite = np.outer(np.diff(down), np.diff(across)) - cells.nan - cells.inf
    values = cells.values / np.maximum(finite, 1) if join is np.add else cells.values
    values = np.sqrt(values) if how == "rms" else values
    return cells._replace(values=np.where(finite > 0, values * scale, np.nan))
