"""`Expression`: elementwise arithmetic as plain data, which a journal keeps and the worker runs."""

from collections.abc import Sequence
from typing import Literal

from graftd_daemon.core.stored import Stored

Operation = Literal[
    "operand",
    "to",
    "times",
    "over",
    "plus",
    "minus",
    "towards",
    "masked",
    "trimmed",
    "agreed sum",
    "agreed mean",
    "equals",
    "both",
    "where",
]
Step = tuple[Operation, str | int | float | tuple[float, ...] | None]  # with its constant


class Expression(Stored, frozen=True, tag="Expression"):
    """Steps for a stack machine. They are flat, so a sum of a thousand terms does not nest."""

    steps: tuple[Step, ...]

    def _then(self, step: Step, *others: "Expression") -> "Expression":
        return Expression((*self.steps, *(s for other in others for s in other.steps), step))

    def to(self, dtype: str) -> "Expression":
        return self._then(("to", dtype))

    def __mul__(self, factor: float) -> "Expression":
        return self._then(("times", factor))

    def __truediv__(self, divisor: float) -> "Expression":
        return self._then(("over", divisor))

    def plus(self, other: "Expression", factor: float = 1) -> "Expression":
        """This, plus `factor` times the other."""
        return self._then(("plus", factor), other)

    def minus(self, other: "Expression") -> "Expression":
        """The difference, which is zero for equal infinities too."""
        return self._then(("minus", None), other)

    def towards(self, other: "Expression", share: float) -> "Expression":
        """The mean in which the other has this share. For 16-bit floats, it is made in float32."""
        return self._then(("towards", share), other)

    def masked(self, mask: "Expression") -> "Expression":
        return self._then(("masked", None), mask)

    def trimmed(self, early: float, position: int, late: float) -> "Expression":
        """Zero the magnitudes up to `early` before a position, and those up to `late` from it."""
        return self._then(("trimmed", (early, position, late)))

    def equals(self, other: "Expression") -> "Expression":
        return self._then(("equals", None), other)

    def __and__(self, other: "Expression") -> "Expression":
        return self._then(("both", None), other)

    def where(self, condition: "Expression", otherwise: "Expression") -> "Expression":
        return self._then(("where", None), condition, otherwise)


def operand(number: int) -> Expression:
    return Expression((("operand", number),))


def agreed(terms: Sequence[Expression], weights: Sequence[float], as_mean: bool) -> Expression:
    """The weighted sum or mean of those terms whose sign is that of the whole weighted sum."""
    first, *rest = terms
    return first._then(("agreed mean" if as_mean else "agreed sum", tuple(weights)), *rest)
