"""The weighted mean."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import and_

from graftd_daemon.compute.expression import Expression, operand
from graftd_daemon.compute.merges.inputs import Inputs, Plan
from graftd_daemon.compute.merges.merge import Method
from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_protocol.paths import Path


def weighted_sum(terms: Sequence[Expression], weights: Sequence[float], dtype: str) -> Expression:
    """A sum that is made in `dtype`. A term of weight zero is left out, even a NaN."""
    pairs = [(term.to(dtype), weight) for term, weight in zip(terms, weights, strict=True)]
    (first, share), *rest = [pair for pair in pairs if pair[1]]
    total = first if share == 1 else first * share
    for term, weight in rest:
        total = total.plus(term, weight)
    return total


@lru_cache(maxsize=16)
def _wide_mean(weights: tuple[float, ...], dtype: str) -> Expression:
    """The mean in float64, so that no sum overflows and equal inputs are unchanged."""
    wide = "complex128" if dtype in dtypes.COMPLEX_PARTS else "float64"
    terms = [operand(number) for number in range(len(weights))]
    if dtype != wide:
        return weighted_sum(terms, weights, wide) / sum(weights)
    # Inputs that are float64 already have no bits or range to spare, so they are scaled first.
    total = weighted_sum(terms, [weight / sum(weights) for weight in weights], wide)
    first, *rest = [term.to(wide) for term, weight in zip(terms, weights, strict=True) if weight]
    return first.where(reduce(and_, (t.equals(first) for t in rest)), total) if rest else total


class Linear(Method, frozen=True, tag="Linear"):
    """The mean that `avg` takes, with the same weights for every tensor."""

    weights: tuple[float, ...]

    def verb(self) -> str:
        return "average"

    def expression(self, dtype: str, path: Path) -> Expression:
        return _wide_mean(self.weights, dtype)


def plan(inputs: Inputs, context: ReadContext) -> Plan:
    if inputs.sum_dtype != "float32":
        return Plan(_wide_mean(inputs.weights, inputs.models[0].dtype))
    shares = [weight / sum(inputs.weights) for weight in inputs.weights]
    is_half = {tensor.dtype for tensor in inputs.models} in ({"bfloat16"}, {"float16"})
    if is_half and len(shares) == 2 and 0 < shares[1] < 1:  # the usual case, in half of the time
        return Plan(operand(0).towards(operand(1), shares[1]))
    return Plan(weighted_sum([operand(n) for n in range(len(shares))], shares, "float32"))
