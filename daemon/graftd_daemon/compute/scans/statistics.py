"""Exact statistics and histograms."""

import sys
from collections.abc import Sequence
from itertools import pairwise
from math import frexp, fsum, inf, isfinite, ldexp, nextafter, sqrt
from typing import NamedTuple

from graftd_daemon.compute.scans.arithmetic import Row
from graftd_daemon.compute.scans.numbers import in_storage_order
from graftd_daemon.compute.scans.result_cache import remembered
from graftd_daemon.compute.scans.scan import Reduction, scan, scan_pieces
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.tensor import Tensor


class Moments(NamedTuple):
    """A tensor's statistics. `low`, `high`, `mean` and `std` are of its finite values, if any."""

    finite: int
    low: float
    high: float
    mean: float
    std: float
    zeros: int
    nan: int
    inf: int


def merged(rows: Sequence[Row]) -> Moments:
    """The moments of all the values together."""
    counts = [sum(row[field] for row in rows) for field in (5, 6, 7)]
    measured = [row for row in rows if row[0]]
    if not measured:
        return Moments(0, inf, -inf, 0.0, 0.0, *counts)
    sizes, lows, highs, means, stds, *_ = zip(*measured, strict=True)
    finite, low, high = sum(sizes), min(lows), max(highs)
    if low == high:
        return Moments(finite, low, high, float(low), 0.0, *counts)
    scale = ldexp(0.5, frexp(max(-low, high))[1])
    mean = fsum(n * (m / scale) for n, m in zip(sizes, means, strict=True)) / finite
    squares = fsum(
        n * ((s / scale) ** 2 + (m / scale - mean) ** 2)
        for n, m, s in zip(sizes, means, stds, strict=True)
    )
    return Moments(finite, low, high, mean * scale, sqrt(squares / finite) * scale, *counts)


def computed(tensors: Sequence[Tensor], title: str, context: ReadContext) -> list[Moments]:
    """Compute moments from the bytes themselves, without the result cache."""
    items = [(in_storage_order(tensor),) for tensor in tensors]
    return [Moments(*row) for row in scan(Reduction("moments", merged, {}), items, title, context)]


def moments_of(tensors: Sequence[Tensor], context: ReadContext) -> list[Moments]:
    def compute(numbers: list[int]) -> list[Moments]:
        return computed([tensors[number] for number in numbers], "measuring", context)

    return remembered([(tensor,) for tensor in tensors], "moments", compute)


def _added(rows: list[Row]) -> Row:
    return tuple(map(sum, zip(*rows, strict=True)))


def even_edges(low: float, high: float, bins: int) -> list[float]:
    if low == high:
        return [low, high]
    step = (high - low) / bins
    if isfinite(step):
        inner = [low + number * step for number in range(bins)]
    else:
        inner = [low * (1 - number / bins) + high * (number / bins) for number in range(bins)]
    return sorted({*inner, high})


def histogram(tensors: Sequence[Tensor], edges: list[float], context: ReadContext) -> list[int]:
    """Counts of finite values: below the first edge, in each bin, and above the last edge.

    A bin holds its lower edge, and the last one its upper edge too.
    """
    bounds = [-sys.float_info.max, *edges[:-1], nextafter(edges[-1], inf), inf]
    items = [(in_storage_order(tensor),) for tensor in tensors]
    pieces = scan_pieces(Reduction("ranks", _added, {"edges": bounds}), items, "counting", context)
    below = _added([(0,) * len(bounds), *(rows[0] for _, rows in pieces)])
    return [high - low for low, high in pairwise(below)]
