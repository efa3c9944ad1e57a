"""The kernel of `Map`. torch does the arithmetic, so the bits are the same as a script's."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from graftd_daemon.compute.expression import Operation, Step
from graftd_daemon.compute.worker.kernels.operands import dtype_named, operands


def _minus(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    difference = a - b
    return difference.masked_fill_(a == b, 0) if difference.sum().isnan() else difference


def _towards(a: torch.Tensor, b: torch.Tensor, share: float) -> torch.Tensor:
    mean = torch.lerp(a, b, share)
    if mean.sum().isfinite():
        return mean
    # lerp subtracts, which makes a NaN of equal infinities and can overflow.
    return mean.where(mean.isfinite(), (a.double() * (1 - share) + b.double() * share).to(a.dtype))


def _trimmed(a: torch.Tensor, early: float, position: int, late: float) -> torch.Tensor:
    result = torch.empty_like(a)
    torch.hardshrink(a[:position], early, out=result[:position])
    torch.hardshrink(a[position:], late, out=result[position:])
    return result


def _agreed(terms: list[torch.Tensor], weights: list[float], as_mean: bool) -> torch.Tensor:
    # Weights and products are rounded to the terms' dtype as in mergekit, so close votes go its
    # way. Comparisons are in place, since torch is several times slower to make a tensor of bools.
    weights = torch.tensor(weights, dtype=terms[0].dtype).tolist()
    wide = torch.promote_types(terms[0].dtype, torch.float32)
    votes = [(term * weight).to(wide) for term, weight in zip(terms, weights, strict=True)]
    sign = reduce(torch.add, votes[1:], votes[0].clone()).ge_(0).sub_(0.5).sign_()
    total, divisor, agrees = (torch.zeros_like(sign) for _ in range(3))
    for vote, weight in zip(votes, weights, strict=True):
        torch.mul(vote, sign, out=agrees).gt_(0)
        total.addcmul_(vote, agrees)
        divisor.add_(agrees, alpha=weight)
    return total.div_(divisor.add_(torch.eq(divisor, 0, out=agrees))) if as_mean else total


# How many tensors each operation takes, or 0 for one to each number of its constant. It is also
# given its constant, and where it may write.
_OPERATIONS: dict[Operation, tuple[int, Callable[..., torch.Tensor]]] = {
    "to": (1, lambda a, dtype, out: a.to(dtype_named(dtype))),
    "times": (1, lambda a, factor, out: torch.mul(a, factor, out=out)),
    "over": (1, lambda a, divisor, out: torch.div(a, divisor, out=out)),
    "plus": (2, lambda a, b, factor, out: torch.add(a, b, alpha=factor, out=out)),
    "minus": (2, lambda a, b, _, out: _minus(a, b)),
    "towards": (2, lambda a, b, share, out: _towards(a, b, share)),
    "masked": (2, lambda a, mask, _, out: torch.mul(a, mask, out=out)),
    "trimmed": (1, lambda a, limits, out: _trimmed(a, *limits)),
    "agreed sum": (0, lambda *given: _agreed(list(given[:-2]), given[-2], as_mean=False)),
    "agreed mean": (0, lambda *given: _agreed(list(given[:-2]), given[-2], as_mean=True)),
    "equals": (2, lambda a, b, _, out: a == b),
    "both": (2, lambda a, b, _, out: a & b),
    "where": (3, lambda a, condition, b, _, out: torch.where(condition, a, b)),
}


def _run(
    steps: list[tuple[Operation, Any]], position: int, inputs: list[torch.Tensor]
) -> torch.Tensor:
    stack: list[torch.Tensor] = []
    borrowed = set(map(id, inputs))  # an input may be resident, so only temporaries are overwritten
    for operation, constant in steps:
        if operation == "operand":
            stack.append(inputs[constant])
            continue
        if operation == "trimmed":  # its position is in the whole tensor, and this is one chunk
            early, turn, late = constant
            constant = early, max(turn - position, 0), late
        count, function = _OPERATIONS[operation]
        count = count or len(constant)
        first, *rest = stack[-count:]
        is_spare = id(first) not in borrowed and all(t.dtype == first.dtype for t in rest)
        stack[-count:] = [function(first, *rest, constant, first if is_spare else None)]
    return stack.pop()


def evaluate(
    buffer: torch.Tensor,
    steps: list[Step],
    position: int,
    places: list[Any],
    types: list[str],
    dtype: str,
    checked: bool,
) -> int:
    """Write the result at the start of the buffer. If `checked`, return how many overflowed."""
    values, target = _run(steps, position, operands(buffer, places, types)), dtype_named(dtype)
    result = buffer[: values.numel() * target.itemsize].view(target)
    result.copy_(values)
    return _overflows(values, result) if checked else 0


def _range(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -torch.finfo(dtype).max, torch.finfo(dtype).max
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _overflows(values: torch.Tensor, result: torch.Tensor) -> int:
    dtype = result.dtype
    if torch.bool in (dtype, values.dtype) or dtype.is_complex or values.is_complex():
        return 0
    (least, most), (own_least, own_most) = _range(dtype), _range(values.dtype)
    is_rounded = values.is_floating_point() and not dtype.is_floating_point
    if least <= own_least and own_most <= most and not is_rounded:
        return 0
    is_native = values.is_floating_point() and values.itemsize > 1
    values = values if is_native else values.double()
    low, high = torch.aminmax(values)
    if least <= float(low) and float(high) <= most:
        return 0
    wide = values.double()
    if not dtype.is_floating_point:  # NaN fails both comparisons, and has no integer either
        return int((~((wide.trunc() >= least) & (wide < float(most + 1)))).sum())
    # Some float8 types saturate instead of reaching infinity. Rounding down to the limit is fine.
    made = result.double()
    lost = ~made.isfinite() | (wide.abs() > most * (1 + torch.finfo(dtype).eps))
    return int((lost & ~wide.isnan() & (made != wide)).sum())
