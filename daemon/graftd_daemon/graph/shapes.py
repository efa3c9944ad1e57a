"""The arithmetic of shapes, which each format's rules are made of. None is an unknown shape."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat, zip_longest
from math import prod
from typing import Any

from graftd_daemon.core.limits import MAX_RANK
from graftd_daemon.graph.signals import UNKNOWN, Dim, Dims, Signal, exact

Attributes = Mapping[str, Any]
Rule = Callable[[Sequence[Signal], Attributes], Signal | Sequence[Signal]]


class UnknownError(Exception):
    """A rule needs something that is not known."""


def known(dims: Dims | None) -> Dims:
    if dims is None:
        raise UnknownError
    return dims


def integers(signal: Signal) -> tuple[int, ...]:
    if signal.integers is None:
        raise UnknownError
    return signal.integers


def _is_sound(dims: Dims | None) -> bool:
    """Whether a rule's result is a valid shape. A file's attributes may hold anything."""
    return (
        isinstance(dims, tuple)
        and len(dims) <= MAX_RANK
        and all(abs(n) <= 2**63 if type(n) is int else n is None or type(n) is str for n in dims)
    )


def apply(
    rule: Rule | None, inputs: Sequence[Signal], attributes: Attributes, dtypes: Sequence[object]
) -> list[Signal]:
    """Run a rule, for a signal of each dtype. An invalid or unknown node gets no shape."""
    try:
        result = rule(inputs, attributes) if rule else ()
    except (UnknownError, LookupError, ValueError, TypeError, ArithmeticError, AttributeError):
        result = ()
    found = [result] if isinstance(result, Signal) else list(result)
    return [
        Signal(
            dtype if isinstance(dtype, str) else None,
            shape
            if _is_sound(shape) and not any(type(n) is int and n < 0 for n in shape or ())
            else None,
            values if _is_sound(values) else None,
        )
        for dtype, (_, shape, values) in zip(dtypes, chain(found, repeat(UNKNOWN)), strict=False)
    ]


def table(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Map each operation to its rule, given keys that list the operations sharing one."""
    return {op: rule for ops, rule in rules.items() for op in ops.split()}


def shaped(shape: Sequence[Dim] | None, values: Dims | None = None) -> Signal:
    return UNKNOWN if shape is None else Signal(None, tuple(shape), values)


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    return None if isinstance(a, int) == isinstance(b, int) else a if isinstance(a, int) else b


def broadcast(*shapes: Dims | None) -> Dims:
    result: Dims = ()
    for shape in shapes:
        pairs = zip_longest(result[::-1], known(shape)[::-1], fillvalue=1)
        result = tuple(_broadcast_dim(a, b) for a, b in pairs)[::-1]
    return result


def same(inputs: Sequence[Signal], attributes: Attributes) -> Signal:
    return shaped(inputs[0].shape)


def passed(inputs: Sequence[Signal], attributes: Attributes) -> Signal:
    return shaped(inputs[0].shape, inputs[0].values)


def elementwise(inputs: Sequence[Signal], attributes: Attributes) -> Signal:
    return shaped(broadcast(*(each.shape for each in inputs)))


def common(shapes: Sequence[Dims | None]) -> Dims:
    """The sizes on which all these shapes agree, with None for the others."""
    return tuple(d[0] if len(set(d)) == 1 else None for d in zip(*map(known, shapes), strict=True))


def shape_of(shape: Dims | None) -> Signal:
    return shaped((None,)) if shape is None else shaped((len(shape),), shape)


def as_shape(signal: Signal) -> Dims:
    """The shape that a vector of sizes describes."""
    if signal.values is not None:
        return signal.values
    (rank,) = known(signal.shape)
    if not isinstance(rank, int) or rank > MAX_RANK:
        raise UnknownError
    return (None,) * rank


def quotient(shape: Dims | None, divisor: Dims) -> Dim:
    """The one size that gives `divisor` as many elements as `shape`."""
    if shape is None or None in divisor:
        return None
    names = [size for size in shape if not isinstance(size, int)]
    for size in divisor:
        if not isinstance(size, int):
            if size not in names:
                return None
            names.remove(size)
    top, bottom = (prod(s for s in dims if isinstance(s, int)) for dims in (shape, divisor))
    if not bottom or top % bottom:
        return None
    return top // bottom if not names else names[0] if (len(names), top) == (1, bottom) else None


def reshaped(data: Signal, target: Dims) -> Signal:
    rest = tuple(size for size in target if size != -1)
    return shaped([quotient(data.shape, rest) if s == -1 else s for s in target], data.values)


def flipped(shape: Dims, is_transposed: object) -> Dims:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape


def fits_int32(values: Dims | None) -> bool:
    return all(abs(value) < 2**31 for value in values or () if isinstance(value, int))


def padded(shape: Dims | None, before: Sequence[int], after: Sequence[int]) -> Signal:
    sides = zip(known(shape), before, after, strict=True)
    return shaped([scaled(size, 1, first + last) for size, first, last in sides])


def tiled(shape: Dims | None, counts: Dims) -> Signal:
    return shaped([scaled(*pair) for pair in zip(known(shape), counts, strict=True)])


def matmul(a: Dims | None, b: Dims | None) -> Dims:
    left, right = known(a), known(b)
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def reduced(shape: Dims | None, axes: Sequence[int], keep: bool) -> Signal:
    dims = known(shape)
    chosen = {axis % len(dims) for axis in axes}
    return shaped([1 if n in chosen else s for n, s in enumerate(dims) if keep or n not in chosen])


def squeezed(data: Signal, axes: Sequence[int] | None) -> Signal:
    if not axes:
        return shaped([size for size in known(exact(data.shape)) if size != 1], data.values)
    return shaped(reduced(data.shape, axes, False).shape, data.values)


def expanded(data: Signal, axes: Sequence[int]) -> Signal:
    dims = list(known(data.shape))
    for axis in sorted([axis % (len(dims) + len(axes)) for axis in axes]):
        dims.insert(axis, 1)
    return shaped(dims, data.values)


def resized(shape: Dims | None, axis: int, size: Dim) -> Signal:
    dims = list(known(shape))
    dims[axis] = size
    return shaped(dims)


def concatenated(parts: Sequence[Signal], axis: int) -> Signal:
    shapes = [known(part.shape) for part in parts]
    sizes = exact(tuple(shape[axis] for shape in shapes))
    merged = tuple(
        next((s for s in dims if isinstance(s, int)), dims[0]) for dims in zip(*shapes, strict=True)
    )
    result = resized(merged, axis, None if sizes is None else sum(sizes))
    if len(merged) != 1 or sizes is None or sum(sizes) > MAX_RANK:
        return result
    pieces = (part.values or (None,) * size for part, size in zip(parts, sizes, strict=True))
    return shaped(result.shape, tuple(value for piece in pieces for value in piece))


def gathered(data: Signal, indices: Signal, axis: int) -> Signal:
    dims, values = known(data.shape), None
    axis %= len(dims)
    if data.values is not None and len(dims) == 1 and indices.integers is not None:
        values = tuple(data.values[index] for index in indices.integers)
    return shaped(dims[:axis] + known(indices.shape) + dims[axis + 1 :], values)


def sliced(size: Dim, part: slice) -> Dim:
    if isinstance(size, int):
        return len(range(size)[part])
    is_whole = not part.start and part.step == 1 and (part.stop is None or part.stop >= 2**31 - 1)
    return size if is_whole else None


def scaled(size: Dim, factor: Dim, extra: int = 0) -> Dim:
    if isinstance(size, int) and isinstance(factor, int):
        return size * factor + extra
    return size if (factor, extra) == (1, 0) else None


def windows(size: Dim, window: Dim, stride: int, dilation: int, padding: int | None) -> Dim:
    """Count a sliding window's positions. No `padding` means enough to keep the size."""
    if not isinstance(size, int):
        return size if padding is None and stride == 1 else None
    if padding is None:
        return -(-size // stride)
    if not isinstance(window, int):
        return None
    return max((size + padding - (window - 1) * dilation - 1) // stride + 1, 0)
