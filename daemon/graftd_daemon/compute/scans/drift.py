"""The norm of each version of a tensor, and its distance from the version before.

A piece of work takes one range of elements through all the versions. Each chunk is read and
converted once, and is still in the core's cache when the next version is held against it.
"""

import sys
from collections.abc import Sequence
from functools import partial
from math import hypot, sqrt
from typing import Any, NamedTuple

import numpy as np

from graftd_daemon.compute.executor import by_size
from graftd_daemon.compute.scans.numbers import (
    CHUNK_ELEMENTS,
    NARROW,
    NARROW_CHUNK_ELEMENTS,
    Scratch,
    in_storage_order,
)
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_protocol.errors import CancelledError, Error

_SPAN_ELEMENTS = 32 * CHUNK_ELEMENTS
# Sums of this many float32 squares lose almost nothing, and start no BLAS threads.
_RUN = 1024
# A sum of squares in this range has neither overflowed nor lost its small terms.
_TINY, _HUGE = 1e-20, 1e30

Versions = Sequence[Tensor | None]  # of one shape; None where a checkpoint lacks the tensor


class Drift(NamedTuple):
    """`norm` and `distance` leave out NaN and Inf. A first version has no distance."""

    norm: float
    distance: float | None
    nan: int
    inf: int


class UnreadableVersionError(Exception):
    """Its arguments are the position of the version that could not be read, and why."""


def length(*parts: float) -> float:
    """The norm of a whole, from those of its parts. It stays finite."""
    return min(hypot(*parts), sys.float_info.max)


def _squares(values: Any) -> float:
    if len(values) % _RUN:
        return float(np.einsum("i,i", values, values, dtype=np.float64))
    runs = values.reshape(-1, 1, _RUN)
    return float((runs @ runs.reshape(-1, _RUN, 1)).sum(dtype=np.float64))


def _careful_norm(values: Any) -> float:
    finite = np.abs(values[np.isfinite(values)]).astype(np.float64)
    peak = float(finite.max(initial=0))
    return length(peak * sqrt(_squares(finite / peak))) if peak else 0.0


def _two_scratches() -> tuple[Scratch, Scratch]:
    return Scratch(), Scratch()


class _Chunk(NamedTuple):
    values: Any
    is_ordinary: bool  # finite, and of a size that float32 can square


def _compare(values: Any, before: _Chunk | None) -> tuple[Drift, _Chunk]:
    """Measure a chunk. The one before it may be overwritten."""
    squares = _squares(values) if values.dtype.kind == "f" else 0.0
    if is_ordinary := _TINY < squares < _HUGE:
        norm, nan, inf = sqrt(squares), 0, 0
    else:
        norm, nan = _careful_norm(values), int(np.isnan(values).sum())
        inf = int((~np.isfinite(values)).sum()) - nan
    if before is None:
        distance = None
    elif is_ordinary and before.is_ordinary:
        distance = sqrt(_squares(np.subtract(values, before.values, out=before.values)))
    else:
        distance = length(2 * _careful_norm(values / np.float64(2) - before.values / np.float64(2)))
    return Drift(norm, distance, nan, inf), _Chunk(values, is_ordinary)


def _joined(parts: Sequence[Drift]) -> Drift:
    if len(parts) == 1:
        return parts[0]
    norms, distances, nans, infs = zip(*parts, strict=True)
    distance = None if None in distances else length(*distances)
    return Drift(length(*norms), distance, sum(nans), sum(infs))


def _follow(versions: Versions, span: range, context: ReadContext) -> dict[int, Drift]:
    """Measure one range of elements in each version."""
    present = {n: (t.dtype, readable(t, context)) for n, t in enumerate(versions) if t}
    types = {dtype for dtype, _ in present.values()}
    is_single = len(types) == 1 and types <= {"float32", *NARROW}
    step = NARROW_CHUNK_ELEMENTS if is_single else CHUNK_ELEMENTS
    buffers, task = context.for_thread(_two_scratches), progress.current()
    found: dict[int, list[Drift]] = {number: [] for number in present}
    with np.errstate(all="ignore"):
        for first in span[::step]:
            count, chunk = min(step, span.stop - first), None
            for number, (dtype, data) in present.items():
                scratch, size = buffers[number % 2], dtypes.ITEM_SIZES[dtype]
                try:
                    data.read_into(first * size, scratch.raw[: count * size], context)
                except CancelledError:
                    raise
                except Error as error:
                    raise UnreadableVersionError(number, str(error)) from None
                if is_single:
                    values = scratch.unordered(dtype, count)
                else:
                    values = scratch.operand(dtype, count).wide[0]
                drift, chunk = _compare(values, chunk if number - 1 in present else None)
                found[number].append(drift)
                task.advance(count * size)
    return {number: _joined(parts) for number, parts in found.items()}


def drifts(tensors: Sequence[Versions], title: str, context: ReadContext) -> list[dict[int, Drift]]:
    """For each tensor, which must have elements, the figures of its versions by position."""
    owners, works = [], []
    for number, versions in enumerate(tensors):
        present = [tensor for tensor in versions if tensor]
        if len({tensor.strides for tensor in present}) == 1:
            versions = [tensor and in_storage_order(tensor) for tensor in versions]
        count, nbytes = present[0].count, sum(tensor.nbytes for tensor in present)
        for start in range(0, count, _SPAN_ELEMENTS):
            span = range(start, min(start + _SPAN_ELEMENTS, count))
            owners.append(number)
            works.append((nbytes * len(span) // count, partial(_follow, versions, span)))
    progress.current().begin(title, sum(nbytes for nbytes, _ in works))
    spans: list[list[dict[int, Drift]]] = [[] for _ in tensors]
    for number, outcome in zip(owners, by_size(works, context), strict=True):
        spans[number].append(outcome)
    return [{n: _joined([part[n] for part in parts]) for n in parts[0]} for parts in spans]
