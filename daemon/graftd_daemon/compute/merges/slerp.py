"""Spherical interpolation: along the arc between two tensors, each taken as one vector."""

from math import acos, isfinite, sin, sqrt

import numpy as np

from graftd_daemon.compute.expression import operand
from graftd_daemon.compute.merges.inputs import Inputs, Plan
from graftd_daemon.compute.merges.linear import weighted_sum
from graftd_daemon.compute.scans.numbers import CHUNK_ELEMENTS, NARROW, Scratch
from graftd_daemon.core import progress
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Tensor

# Both are mergekit's. Beyond this cosine the arc is taken for a line.
_STRAIGHT = 0.9995
_LEAST_NORM = 1e-8


def _scratches() -> tuple[Scratch, Scratch]:
    return Scratch(), Scratch()


def _cosine(a: Tensor, b: Tensor, context: ReadContext) -> float:
    is_narrow = a.dtype == b.dtype and a.dtype in NARROW
    sides = readable(a, context), readable(b, context)
    products = np.zeros(3)
    for first in range(0, a.count, CHUNK_ELEMENTS):
        count, vectors = min(CHUNK_ELEMENTS, a.count - first), []
        for tensor, data, scratch in zip(
            (a, b), sides, context.for_thread(_scratches), strict=True
        ):
            size = ITEM_SIZES[tensor.dtype]
            data.read_into(first * size, scratch.raw[: count * size], context)
            progress.current().advance(count * size)
            if is_narrow:
                vectors.append(scratch.unordered(tensor.dtype, count))
            else:
                vectors.append(scratch.operand(tensor.dtype, count).wide[0])
        x, y = vectors
        with np.errstate(all="ignore"):
            products += (x @ y, x @ x, y @ y)
    dot, *squares = products.tolist()
    if not isfinite(sum(squares)):
        return float("nan")
    norm_a, norm_b = (norm if norm > _LEAST_NORM else 1 for norm in map(sqrt, squares))
    return float(dot / norm_a / norm_b)


def plan(inputs: Inputs, context: ReadContext) -> Plan:
    t, (a, b) = inputs.t, inputs.models
    cosine, shares = _cosine(a, b, context), [1 - t, t]
    if not isfinite(cosine):
        progress.warn(f"{inputs.key} has NaN, infinite or huge values, so it is merged linearly")
    elif abs(cosine) <= _STRAIGHT:
        angle = acos(cosine)
        shares = [sin(share * angle) / sin(angle) for share in shares]
    return Plan(weighted_sum([operand(0), operand(1)], shares, inputs.sum_dtype))
