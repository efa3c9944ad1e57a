"""What a merge method is given for one tensor, and what it returns.

A method is a function `plan(inputs, context)`. It may read the tensors, and runs on the executor.
"""

from typing import NamedTuple

from graftd_daemon.compute.expression import Expression
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import Tensor


class Inputs(NamedTuple):
    """One tensor in every model, with the settings of its layer."""

    key: str
    models: tuple[Tensor, ...]  # the session's own comes first
    base: Tensor | None
    weights: tuple[float, ...]
    density: float
    t: float
    seed: int

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (*self.models, self.base) if self.base else self.models

    @property
    def nbytes_measured(self) -> int:
        """The bytes of one pass over each model, beside the base if there is one."""
        return sum(model.nbytes + (self.base.nbytes if self.base else 0) for model in self.models)

    @property
    def sum_dtype(self) -> str:
        """A dtype in which sums lose nothing that the result could hold."""
        is_narrow = all(ITEM_SIZES[tensor.dtype] <= 2 for tensor in self.operands)
        return "float32" if is_narrow else "float64"


class Plan(NamedTuple):
    """A tensor's arithmetic, over the inputs' operands and then over `masks` of bools."""

    expression: Expression
    masks: tuple[Data, ...] = ()
