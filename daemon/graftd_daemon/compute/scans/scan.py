"""Run a reduction over many tensors, on every core, in bounded memory.

Large tensors are cut into spans, and each span into chunks. Small tensors of one dtype and size
are stacked as the rows of one chunk.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graftd_daemon.compute.executor import in_parallel
from graftd_daemon.compute.memory.blocks import place_on_device
from graftd_daemon.compute.scans.arithmetic import REDUCTIONS, Operand, Row
from graftd_daemon.compute.scans.numbers import (
    CHUNK_ELEMENTS,
    NARROW,
    NARROW_CHUNK_ELEMENTS,
    Scratch,
)
from graftd_daemon.compute.scans.shortcuts import SHORTCUTS, narrow_moments
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Tensor

_SPAN_ELEMENTS = 64 * CHUNK_ELEMENTS
_DEVICE_ELEMENTS = 1 << 20  # its float64 temporaries share the device with the model
_STACK_BELOW = CHUNK_ELEMENTS // 16
_MOST_ROWS = 1024
_ON_DEVICE = dtypes.FLOATS | {"bool", "uint8", "int8", "int16", "int32", "int64", "complex64"}

Operands = tuple[Tensor, ...]  # one tensor, or two of the same size
Merge = Callable[[list[Row]], Row]


class Piece(NamedTuple):
    """The same range of elements from each of some jobs."""

    jobs: list[int]
    first: int
    size: int


def _pieces(jobs: Sequence[Operands]) -> tuple[list[Piece], list[Piece]]:
    """The spans of large tensors, and the stacks of small ones."""
    spans: list[Piece] = []
    alike: dict[tuple[int, str, str], list[int]] = {}
    for number, operands in enumerate(jobs):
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


class _Scan:
    def __init__(
        self,
        name: str,
        jobs: Sequence[Operands],
        merge: Merge,
        params: dict[str, Any],
        context: ReadContext,
    ) -> None:
        self._context = context
        self._name, self._jobs, self._merge, self._params = name, jobs, merge, params
        self._local = threading.local()

    def run(self, piece: Piece) -> list[Row]:
        sides = list(zip(*(self._jobs[number] for number in piece.jobs), strict=True))
        types = [side[0].dtype for side in sides]
        sources = [[readable(tensor, self._context) for tensor in side] for side in sides]
        on_device = _ON_DEVICE.issuperset(types) and all(
            place_on_device(data, 0, 0, self._context) for side in sources for data in side
        )
        if on_device:
            step, compute = _DEVICE_ELEMENTS, self._on_device
        elif self._name == "moments" and types[0] in NARROW and len(piece.jobs) == 1:
            step, compute = NARROW_CHUNK_ELEMENTS, self._narrow
        else:
            step, compute = CHUNK_ELEMENTS, self._on_host
        width = len(piece.jobs) * sum(dtypes.ITEM_SIZES[dtype] for dtype in types)
        job, end, results = progress.current(), piece.first + piece.size, []
        with np.errstate(all="ignore"):
            for first in range(piece.first, end, step):
                count = min(step, end - first)
                results.append(compute(sources, types, first, count))
                job.advance(count * width)
        return [self._merge([rows[0] for rows in results])] if results[1:] else results[0]

    def _buffers(self, count: int) -> list[Scratch]:
        if not hasattr(self._local, "buffers"):
            self._local.buffers = [Scratch() for _ in range(count)]
        buffers: list[Scratch] = self._local.buffers
        return buffers

    def _narrow(
        self, sources: list[list[Data]], types: list[str], first: int, count: int
    ) -> list[Row]:
        """A long chunk that the shortcut declines is done as ordinary ones, without rereading."""
        [[data]], [dtype], [scratch] = sources, types, self._buffers(1)
        size, raw = dtypes.ITEM_SIZES[dtype], scratch.raw
        data.read_into(first * size, raw[: count * size], self._context)
        if found := narrow_moments(scratch.unordered(dtype, count)):
            return found
        rows = []
        for start in range(0, count, CHUNK_ELEMENTS):
            part = min(CHUNK_ELEMENTS, count - start)
            raw[: part * size] = raw[start * size : (start + part) * size]
            rows += self._reduced([scratch.operand(dtype, part)], 1)
        return [self._merge(rows)] if rows[1:] else rows

    def _on_host(
        self, sources: list[list[Data]], types: list[str], first: int, count: int
    ) -> list[Row]:
        buffers, rows = self._buffers(len(sources)), len(sources[0])
        for side, dtype, scratch in zip(sources, types, buffers, strict=True):
            size = dtypes.ITEM_SIZES[dtype]
            nbytes, raw = count * size, scratch.raw
            for row, data in enumerate(side):
                data.read_into(first * size, raw[row * nbytes : (row + 1) * nbytes], self._context)
        operands = [buffers[0].operand(types[0], rows * count, rows)]
        if sources[1:]:
            is_same = types[0] == types[1] and buffers[0].equals(buffers[1], rows * nbytes)
            operands.append(
                operands[0] if is_same else buffers[1].operand(types[1], rows * count, rows)
            )
        return self._reduced(operands, rows)

    def _reduced(self, operands: list[Operand], rows: int) -> list[Row]:
        shortcut = SHORTCUTS.get(self._name) if rows == 1 else None
        quick = shortcut(*operands, **self._params) if shortcut else None
        return quick or REDUCTIONS[self._name](np, *operands, **self._params)

    def _on_device(
        self, sources: list[list[Data]], types: list[str], first: int, count: int
    ) -> list[Row]:
        sizes = [dtypes.ITEM_SIZES[dtype] for dtype in types]
        places = [
            [place_on_device(data, first * size, count * size, self._context) for data in side]
            for side, size in zip(sources, sizes, strict=True)
        ]
        with WORKER.channel() as channel:
            rows: list[Row] = channel.call(
                "scans.reduce", name=self._name, places=places, types=types, params=self._params
            )
        return rows


def scan_pieces(
    name: str,
    jobs: Sequence[Operands],
    merge: Merge,
    title: str,
    context: ReadContext,
    **params: Any,
) -> list[tuple[Piece, list[Row]]]:
    """What one of `arithmetic.REDUCTIONS` gives for each piece. `merge` joins rows of one job."""
    progress.current().begin(title, sum(tensor.nbytes for operands in jobs for tensor in operands))
    run, (spans, stacks) = _Scan(name, jobs, merge, params, context).run, _pieces(jobs)
    # Reading tiny tensors is all interpreter time, and threads would only fight over the GIL.
    results = in_parallel(run, spans) + [run(stack) for stack in stacks]
    return list(zip(spans + stacks, results, strict=True))


def scan(
    name: str,
    jobs: Sequence[Operands],
    merge: Merge,
    title: str,
    context: ReadContext,
    **params: Any,
) -> list[Row]:
    """One row for each job."""
    found: list[list[Row]] = [[] for _ in jobs]
    for piece, rows in scan_pieces(name, jobs, merge, title, context, **params):
        for number, row in zip(piece.jobs, rows, strict=True):
            found[number].append(row)
    return [rows[0] if len(rows) == 1 else merge(rows) for rows in found]
