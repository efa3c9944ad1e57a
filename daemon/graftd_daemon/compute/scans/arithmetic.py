"""What is computed from a chunk, written once for NumPy and for torch.

`xp` is either module. Each row of an operand is a whole small tensor, or a piece of a large one.
"""

from collections.abc import Callable
from math import inf
from typing import Any, Literal, NamedTuple

Row = tuple[Any, ...]
Figures = Literal["moments", "ranks", "difference"]


class Operand(NamedTuple):
    exact: Any  # in a native type that holds every value
    wide: Any  # as float64 or complex128, in memory that may be overwritten
    kind: str  # "integer", "float" or "complex"


def _rows(*columns: Any) -> list[Row]:
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _scale(xp: Any, peak: Any) -> Any:
    """A power of two near each peak. Dividing by it is exact, and keeps squares in range."""
    peak = xp.where(peak > 0, peak, 1.0)
    return peak / (2 * xp.frexp(peak)[0])


def real(xp: Any, operand: Operand) -> Any:
    """Return an operand as real numbers: complex ones give their magnitude."""
    if operand.kind != "complex":
        return operand.wide
    return xp.where(xp.isnan(operand.wide), float("nan"), abs(operand.wide))


def moments(xp: Any, operand: Operand) -> list[Row]:
    """Compute the fields of `statistics.Moments` for each row."""
    values = real(xp, operand)
    finite = xp.isfinite(values)
    count = finite.sum(1)
    low, high = (
        xp.amin(xp.where(finite, values, inf), 1),
        xp.amax(xp.where(finite, values, -inf), 1),
    )
    scale = _scale(xp, xp.maximum(-low, high))
    scaled, divisor = xp.where(finite, values, 0.0) / scale[:, None], xp.where(count == 0, 1, count)
    mean = xp.where(low == high, low / scale, scaled.sum(1) / divisor)
    centred = xp.where(finite, scaled - mean[:, None], 0.0)
    std = xp.sqrt((centred * centred).sum(1) / divisor)
    if operand.kind == "integer":
        low, high = xp.amin(operand.exact, 1), xp.amax(operand.exact, 1)
    zeros, nan, infinite = (values == 0).sum(1), xp.isnan(values).sum(1), xp.isinf(values).sum(1)
    return _rows(count, low, high, mean * scale, std * scale, zeros, nan, infinite)


def ranks(xp: Any, operand: Operand, edges: list[float]) -> list[Row]:
    """How many values lie below each edge, as one row for the whole operand."""
    values = real(xp, operand).reshape(-1)
    values[xp.isnan(values)] = inf
    ordered = xp.sort(values)
    if isinstance(ordered, tuple):  # torch also returns the positions
        ordered = ordered[0]
        edges = ordered.new_tensor(edges)
    return [tuple(xp.searchsorted(ordered, edges).tolist())]


def _norm(xp: Any, values: Any) -> tuple[Any, Any]:
    """Each row's length, and the row divided by it."""
    scale = _scale(xp, xp.amax(abs(values), 1))
    scaled = values / scale[:, None]
    length = xp.sqrt((abs(scaled) ** 2).sum(1))
    return length * scale, scaled / xp.where(length > 0, length, 1.0)[:, None]


def difference(xp: Any, before: Operand, after: Operand, atol: float, rtol: float) -> list[Row]:
    """Compute the fields of `tensor_diff.Distance` for each row."""
    old, new = before.wide, after.wide
    old_nan, new_nan = xp.isnan(old), xp.isnan(new)
    finite = xp.isfinite(old) & xp.isfinite(new)
    unlike = ~finite & (old != new) & ~(old_nan & new_nan)
    new_inf = unlike & xp.isinf(new) & ~new_nan
    old, new = xp.where(finite, old, 0.0), xp.where(finite, new, 0.0)
    gap = abs(new - old)
    if before.kind == "integer" and before.exact.dtype == after.exact.dtype:
        # Past 2**53, float64 cannot tell neighbours apart. A negative span has wrapped around.
        span = xp.maximum(before.exact, after.exact) - xp.minimum(before.exact, after.exact)
        gap = xp.where(span >= 0, xp.asarray(span, dtype=xp.float64), gap)
    changed = unlike | (gap > atol + rtol * abs(old))
    (old_norm, old_unit), (new_norm, new_unit) = _norm(xp, old), _norm(xp, new)
    largest = xp.amax(gap, 1)
    gap_norm = xp.where(largest < inf, _norm(xp, gap)[0], inf)
    cosine = (old_unit.conj() * new_unit).sum(1).real
    counts = changed.sum(1), (new_nan & ~old_nan).sum(1), new_inf.sum(1)
    return _rows(*counts, largest, gap_norm, old_norm, new_norm, cosine)


REDUCTIONS: dict[Figures, Callable[..., list[Row]]] = {
    "moments": moments,
    "ranks": ranks,
    "difference": difference,
}
