"""Quicker ways through an ordinary chunk. Each returns None where it would not be accurate."""

from collections.abc import Callable
from math import sqrt
from typing import Any

import numpy as np

from graftd_daemon.compute.scans.arithmetic import Figures, Operand, Row

# Short dot products keep BLAS from starting threads, and many of them make NumPy release the GIL.
_RUN = 128
_ONES = np.ones((_RUN, 1))
# Sums of squares in this range have neither overflowed nor lost their small terms.
_TINY, _HUGE = 1e-200, 1e200
# A variance this much smaller than the mean square has lost too many digits to cancellation.
_CANCELLATION = 1e-6
_NARROW_RUN = 256
_NARROW_ONES = np.ones(_NARROW_RUN, np.float32)
_NARROW_TINY, _NARROW_HUGE = 1e-25, 1e25


def _dot(left: Any, right: Any = None) -> float:
    """Return the dot product, or without `right` the sum."""
    whole = len(left) - len(left) % _RUN
    columns = _ONES if right is None else right[:whole].reshape(-1, _RUN, 1)
    total = float((left[:whole].reshape(-1, 1, _RUN) @ columns).sum())
    if whole < len(left):
        total += float(left[whole:].sum() if right is None else left[whole:] @ right[whole:])
    return total


def moments(operand: Operand) -> list[Row] | None:
    if operand.kind == "complex":
        return None
    exact, wide = operand.exact[0], operand.wide[0]
    count, squares = len(wide), _dot(wide, wide)
    if not squares < _HUGE:
        return None
    low, high = exact.min().item(), exact.max().item()
    if low == high:
        return [(count, low, high, float(low), 0.0, 0 if low else count, 0, 0)]
    mean = _dot(wide) / count
    variance = squares / count - mean * mean
    if squares < _TINY or variance < _CANCELLATION * squares / count:
        return None
    zeros = int(np.count_nonzero(exact == 0)) if low <= 0 <= high else 0
    return [(count, low, high, mean, sqrt(variance), zeros, 0, 0)]


def narrow_moments(values: Any) -> list[Row] | None:
    """Compute moments in float32, which is almost exact for values of up to 11 significant bits."""
    if len(values) % _NARROW_RUN:
        return None
    runs, count = values.reshape(-1, _NARROW_RUN), len(values)
    squares = float((runs[:, None] @ runs[:, :, None]).sum(dtype=np.float64)) / count
    if not _NARROW_TINY < squares < _NARROW_HUGE:
        return None
    mean = float((runs @ _NARROW_ONES).sum(dtype=np.float64)) / count
    if mean * mean > squares / 2:
        return None
    low, high, zeros = values.min().item(), values.max().item(), np.count_nonzero(values == 0)
    return [(count, low, high, mean, sqrt(squares - mean * mean), int(zeros), 0, 0)]


def difference(before: Operand, after: Operand, atol: float, rtol: float) -> list[Row] | None:
    if not before.kind == after.kind == "float":
        return None
    old, new = before.wide[0], after.wide[0]
    old_squares = _dot(old, old)
    new_squares = old_squares if after is before else _dot(new, new)
    if not (_TINY < old_squares < _HUGE and _TINY < new_squares < _HUGE):
        return None
    old_norm, new_norm = sqrt(old_squares), sqrt(new_squares)
    if after is before:
        return [(0, 0, 0, 0.0, 0.0, old_norm, new_norm, 1.0)]
    cosine = _dot(old, new) / (old_norm * new_norm)
    gap = np.abs(np.subtract(new, old, out=new), out=new)
    allowed = (
        np.add(np.multiply(np.abs(old, out=old), rtol, out=old), atol, out=old) if rtol else atol
    )
    changed = int(np.count_nonzero(gap > allowed))
    return [(changed, 0, 0, float(gap.max()), sqrt(_dot(gap, gap)), old_norm, new_norm, cosine)]


SHORTCUTS: dict[Figures, Callable[..., list[Row] | None]] = {
    "moments": moments,
    "difference": difference,
}
