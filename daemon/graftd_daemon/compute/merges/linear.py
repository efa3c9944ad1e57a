"""The weighted mean."""

from functools import reduce
from operator import and_

from graftd_daemon.compute.expression import Expression, operand
from graftd_daemon.compute.merges.merge import Method
from graftd_daemon.core import dtypes


class Linear(Method, frozen=True, tag="Linear"):
    """The weighted mean, in float64 so that no sum overflows and equal inputs are unchanged."""

    weights: tuple[float, ...]

    def verb(self) -> str:
        return "average"

    def expression(self, dtype: str) -> Expression:
        wide = "complex128" if dtype in dtypes.COMPLEX_PARTS else "float64"
        terms = [(operand(n).to(wide), weight) for n, weight in enumerate(self.weights) if weight]
        (first, share), *rest = terms
        # Inputs that are float64 already have no bits or range to spare, so they are scaled first.
        early, late = (sum(self.weights), 1) if dtype == wide else (1, sum(self.weights))
        total = first * (share / early)
        for term, weight in rest:
            total = total.plus(term, weight / early)
        if dtype == wide and rest:
            return first.where(reduce(and_, (term.equals(first) for term, _ in rest)), total / late)
        return total / late
