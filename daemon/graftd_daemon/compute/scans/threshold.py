"""The exact threshold that keeps the largest magnitudes of a tensor, found in bounded memory.

Without their signs, floats are ordered as their bits are. So a histogram of the top 16 bits tells
those of the threshold, and a wider dtype takes one more pass for each further 16.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data

_DIGIT_BITS = 16
_DIGITS = 1 << _DIGIT_BITS
_CHUNK_ELEMENTS = 1 << 18
# Each has a histogram of its own, so that only one is read again to find a position.
_MOST_SPANS = 8


class Threshold(NamedTuple):
    """Keep magnitudes above `early` before `position`, and above `late` from there on.

    The two are neighbours: of the elements that equal `late`, only the first ones are kept.
    """

    early: float
    position: int
    late: float


def _magnitudes(data: Data, size: int, span: range, context: ReadContext) -> Iterator[Any]:
    """Yield the bits of a span's elements without their signs, in chunks that share one buffer."""
    buffer = np.empty(min(len(span), _CHUNK_ELEMENTS), f"u{size}")
    for first in span[::_CHUNK_ELEMENTS]:
        progress.current().advance()
        bits = buffer[: span.stop - first]
        data.read_into(first * size, bits.data.cast("B"), context)
        bits &= (1 << 8 * size - 1) - 1
        yield bits


def _find(counts: Any, rank: int) -> tuple[int, int]:
    """The bin that holds the element of a rank from 1, and its rank within that bin."""
    totals = counts.cumsum()
    found = int(totals.searchsorted(rank))
    return found, rank - int(totals[found] - counts[found])


def threshold_of(data: Data, dtype: str, rank: int, context: ReadContext) -> Threshold:
    """The threshold that keeps exactly `rank` elements. A NaN counts as the largest."""
    size = dtypes.ITEM_SIZES[dtype]
    count, prefix = data.nbytes // size, 0
    step = max(-(-count // _MOST_SPANS), _CHUNK_ELEMENTS)
    spans = [range(first, min(first + step, count)) for first in range(0, count, step)]
    shifts = range(8 * size - _DIGIT_BITS, -1, -_DIGIT_BITS)
    for shift in shifts:
        counts = np.zeros((len(spans), _DIGITS), np.int64)
        for row, span in zip(counts, spans, strict=True):
            for bits in _magnitudes(data, size, span, context):
                progress.current().advance(2 * bits.nbytes // len(shifts))
                digits = bits >> shift if shift else bits
                if shift != shifts[0]:
                    digits = digits[digits >> _DIGIT_BITS == prefix] & (_DIGITS - 1)
                found = np.bincount(digits.astype(np.intp))
                row[: len(found)] += found
        from_top, rank = _find(counts.sum(0)[::-1], rank)
        digit = _DIGITS - 1 - from_top
        prefix = prefix << _DIGIT_BITS | digit
    limits = np.array([max(prefix - 1, 0), prefix], f"u{size}").view(dtypes.to_numpy(dtype))
    early, late = map(float, limits)
    if not prefix or rank == counts[:, digit].sum():  # no choice among equals is left, or matters
        return Threshold(early, count, late)
    number, rank = _find(counts[:, digit], rank)
    position = spans[number].start
    for bits in _magnitudes(data, size, spans[number], context):
        equals = np.flatnonzero(bits == prefix)
        if rank <= len(equals):
            break
        position, rank = position + len(bits), rank - len(equals)
    return Threshold(early, position + int(equals[rank - 1]) + 1, late)
