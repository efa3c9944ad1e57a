"""Task arithmetic: the base, plus a weighted sum of each model's difference from it."""

from collections.abc import Sequence

from graftd_daemon.compute.expression import Expression, operand
from graftd_daemon.compute.map import Map, map_of
from graftd_daemon.compute.merges.inputs import Inputs, Plan
from graftd_daemon.compute.merges.linear import weighted_sum
from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext


def difference_dtype(inputs: Inputs) -> str:
    """The inputs' dtype, in which mergekit ranks differences, or else one that holds them all."""
    found = {tensor.dtype for tensor in inputs.operands}
    if len(found) == 1 and found.isdisjoint(dtypes.FLOAT8):
        return found.pop()
    return "float64" if "float64" in found else "float32"


def differences(inputs: Inputs, dtype: str) -> list[Expression]:
    base = operand(len(inputs.models)).to(dtype)
    return [operand(number).to(dtype).minus(base) for number in range(len(inputs.models))]


def difference_data(inputs: Inputs, number: int, dtype: str) -> Map:
    """One model's difference from the base, for a scan. It has the bits that the merge will see."""
    assert inputs.base
    expression = operand(0).to(dtype).minus(operand(1).to(dtype))
    return map_of(expression, [inputs.models[number], inputs.base], dtype)


def on_base(inputs: Inputs, terms: Sequence[Expression], weights: Sequence[float]) -> Expression:
    return weighted_sum([operand(len(inputs.models)), *terms], [1, *weights], inputs.sum_dtype)


def plan(inputs: Inputs, context: ReadContext) -> Plan:
    return Plan(on_base(inputs, differences(inputs, inputs.sum_dtype), inputs.weights))
