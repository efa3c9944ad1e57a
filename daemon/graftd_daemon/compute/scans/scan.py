"""Run a reduction over many tensors, on every core, in bounded memory.

Large tensors are cut into spans, and each span into chunks. Small tensors of one dtype and size
are stacked as the rows of one chunk.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graftd_daemon.compute.memory.blocks import place_on_device
from graftd_daemon.compute.scans.arithmetic import REDUCTIONS, Figures, Operand, Row
from graftd_daemon.compute.scans.numbers import (
    CHUNK_ELEMENTS,
    NARROW,
    NARROW_CHUNK_ELEMENTS,
    Scratch,
)
from graftd_daemon.compute.scans.shortcuts import SHORTCUTS, narrow_moments
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext, Work
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Tensor

_SPAN_ELEMENTS = 64 * CHUNK_ELEMENTS
_DEVICE_ELEMENTS = 1 << 20  # its float64 temporaries share the device with the model
_STACK_BELOW = CHUNK_ELEMENTS // 16
_MOST_ROWS = 1024
_ON_DEVICE = dtypes.FLOATS | {"bool", "uint8", "int8", "int16", "int32", "int64", "complex64"}

Operands = tuple[Tensor, ...]  # one tensor, or two of the same size


class Reduction(NamedTuple):
    """One of `arithmetic.REDUCTIONS`, its parameters, and how to join the rows of one tensor."""

    figures: Figures
    merge: Callable[[list[Row]], Row]
    params: dict[str, Any]

    def of(self, operands: list[Operand], rows: int) -> list[Row]:
        shortcut = SHORTCUTS.get(self.figures) if rows == 1 else None
        quick = shortcut(*operands, **self.params) if shortcut else None
        return quick or REDUCTIONS[self.figures](np, *operands, **self.params)


class Piece(NamedTuple):
    """The same range of elements from each of some of a scan's items."""

    numbers: list[int]
    first: int
    size: int


def _pieces(items: Sequence[Operands]) -> tuple[list[Piece], list[Piece]]:
    """Return the spans of large tensors, and the stacks of small ones."""
    spans: list[Piece] = []
    alike: dict[tuple[int, str, str], list[int]] = {}
    for number, operands in enumerate(items):
        count = operands[0].count
        if count >= _STACK_BELOW:
            starts = range(0, count, _SPAN_ELEMENTS)
            spans += [Piece([number], at, min(_SPAN_ELEMENTS, count - at)) for at in starts]
        elif count:
            alike.setdefault((count, operands[0].dtype, operands[-1].dtype), []).append(number)
    stacks: list[Piece] = []
    for (count, _, _), numbers in alike.items():
        rows = min(CHUNK_ELEMENTS // count, _MOST_ROWS)
        stacks += [Piece(numbers[at : at + rows], 0, count) for at in range(0, len(numbers), rows)]
    return spans, stacks


def _two_scratches() -> tuple[Scratch, Scratch]:
    return Scratch(), Scratch()


class _Reader:
    """Reduces chunks of some items. Each side of a comparison has a row of data for each item."""

    def __init__(self, reduction: Reduction, items: list[Operands], context: ReadContext) -> None:
        sides = list(zip(*items, strict=True))
        self.reduction, self.context = reduction, context
        self.types = [side[0].dtype for side in sides]
        self.sizes = [dtypes.ITEM_SIZES[dtype] for dtype in self.types]
        self.sources = [[readable(tensor, context) for tensor in side] for side in sides]

    def method(self) -> tuple[int, Callable[[int, int], list[Row]]]:
        """Choose the length of a chunk, and the way to reduce it."""
        every = [data for side in self.sources for data in side]
        if _ON_DEVICE.issuperset(self.types) and all(
            place_on_device(data, 0, 0, self.context) for data in every
        ):
            return _DEVICE_ELEMENTS, self._on_device
        if self.reduction.figures == "moments" and self.types[0] in NARROW and len(every) == 1:
            return NARROW_CHUNK_ELEMENTS, self._narrow
        return CHUNK_ELEMENTS, self._on_host

    def _narrow(self, first: int, count: int) -> list[Row]:
        """Reduce a long chunk by the shortcut, or else as ordinary chunks, without rereading."""
        [[data]], [dtype], [size] = self.sources, self.types, self.sizes
        scratch = self.context.for_thread(Scratch)
        data.read_into(first * size, scratch.raw[: count * size], self.context)
        if found := narrow_moments(scratch.unordered(dtype, count)):
            return found
        rows = []
        for start in range(0, count, CHUNK_ELEMENTS):
            part = min(CHUNK_ELEMENTS, count - start)
            scratch.raw[: part * size] = scratch.raw[start * size : (start + part) * size]
            rows += self.reduction.of([scratch.operand(dtype, part)], 1)
        return [self.reduction.merge(rows)] if rows[1:] else rows

    def _on_host(self, first: int, count: int) -> list[Row]:
        types, rows, context = self.types, len(self.sources[0]), self.context
        buffers = context.for_thread(_two_scratches) if types[1:] else [context.for_thread(Scratch)]
        for side, size, scratch in zip(self.sources, self.sizes, buffers, strict=True):
            nbytes = count * size
            for row, data in enumerate(side):
                data.read_into(first * size, scratch.raw[row * nbytes :][:nbytes], context)
        operands = [buffers[0].operand(types[0], rows * count, rows)]
        if types[1:]:
            is_same = types[0] == types[1] and buffers[0].equals(buffers[1], rows * nbytes)
            operands.append(
                operands[0] if is_same else buffers[1].operand(types[1], rows * count, rows)
            )
        return self.reduction.of(operands, rows)

    def _on_device(self, first: int, count: int) -> list[Row]:
        places = [
            [place_on_device(data, first * size, count * size, self.context) for data in side]
            for side, size in zip(self.sources, self.sizes, strict=True)
        ]
        name, _, params = self.reduction
        with WORKER.channel() as channel:
            rows: list[Row] = channel.call(
                "scans.reduce", name=name, places=places, types=self.types, params=params
            )
        return rows


def _reduce(
    reduction: Reduction, items: list[Operands], elements: range, context: ReadContext
) -> list[Row]:
    reader, task, results = _Reader(reduction, items, context), progress.current(), []
    step, compute = reader.method()
    with np.errstate(all="ignore"):
        for first in elements[::step]:
            count = min(step, elements.stop - first)
            results.append(compute(first, count))
            task.advance(count * len(items) * sum(reader.sizes))
    return [reduction.merge([rows[0] for rows in results])] if results[1:] else results[0]


def scan_pieces(
    reduction: Reduction, items: Sequence[Operands], title: str, context: ReadContext
) -> list[tuple[Piece, list[Row]]]:
    """Return each piece with its rows."""

    def work(piece: Piece) -> Work[list[Row]]:
        elements = range(piece.first, piece.first + piece.size)
        return partial(_reduce, reduction, [items[number] for number in piece.numbers], elements)

    progress.current().begin(title, sum(tensor.nbytes for item in items for tensor in item))
    spans, stacks = _pieces(items)
    # Reading tiny tensors is all interpreter time, and threads would only fight over the GIL.
    results = context.run(list(map(work, spans))) + context.run(list(map(work, stacks)), 1)
    return list(zip(spans + stacks, results, strict=True))


def scan(
    reduction: Reduction, items: Sequence[Operands], title: str, context: ReadContext
) -> list[Row]:
    """Return one row for each item."""
    found: list[list[Row]] = [[] for _ in items]
    for piece, rows in scan_pieces(reduction, items, title, context):
        for number, row in zip(piece.numbers, rows, strict=True):
            found[number].append(row)
    return [rows[0] if len(rows) == 1 else reduction.merge(rows) for rows in found]
