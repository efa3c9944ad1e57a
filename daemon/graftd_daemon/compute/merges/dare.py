"""DARE: drop differences from the base at random, and scale up the rest to the same L1 norm."""

import hashlib
from math import isfinite

import numpy as np

from graftd_daemon.compute.expression import agreed, operand
from graftd_daemon.compute.merges import task
from graftd_daemon.compute.merges.inputs import Inputs, Plan
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data

_CHUNK_ELEMENTS = 1 << 18
_LEAST_NORM = 1e-7  # mergekit's


class Draw(Data, frozen=True, tag="Draw"):
    """Random bools, each of which depends only on `stream` and on its position."""

    stream: int
    density: float

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        # NumPy promises the same raw bits in every version. Each of its words makes two draws.
        word, skip = divmod(offset, 2)
        words = np.random.PCG64(self.stream).advance(word).random_raw((skip + len(out) + 1) // 2)
        draws = words.view(np.uint32)[skip : skip + len(out)]
        np.less(draws, int(self.density * 2**32), out=np.frombuffer(out, np.bool_))


def _draw(inputs: Inputs, number: int) -> Draw:
    name = f"{inputs.seed} {number} {inputs.key}".encode(errors="surrogatepass")
    stream = int.from_bytes(hashlib.sha256(name).digest()[:16], "little")
    return Draw(inputs.models[0].count, stream, inputs.density)


def _scale(inputs: Inputs, number: int, draw: Draw, context: ReadContext) -> float:
    """What gives the differences that are left the L1 norm of all of them."""
    dtype, before, after = inputs.sum_dtype, 0.0, 0.0
    data, size = task.difference_data(inputs, number, dtype), dtypes.ITEM_SIZES[dtype]
    buffer = np.empty(min(draw.nbytes, _CHUNK_ELEMENTS), dtype)
    for first in range(0, draw.nbytes, _CHUNK_ELEMENTS):
        values = buffer[: draw.nbytes - first]
        data.read_into(first * size, values.data.cast("B"), context)
        progress.current().advance(len(values) * sum(dtypes.ITEM_SIZES[t] for t in data.types))
        with np.errstate(all="ignore"):
            before += float(np.abs(values, out=values).sum())
            values *= np.frombuffer(draw.read(first, len(values)), np.bool_)
            after += float(values.sum())
    if not isfinite(before):
        progress.warn(f"{inputs.key} has NaN, infinite or huge values, so its scale is 1 / density")
        return 1 / inputs.density
    return before / after if after >= _LEAST_NORM else 1


def plan(inputs: Inputs, context: ReadContext, elects_signs: bool = False) -> Plan:
    if not inputs.density:
        return Plan(task.on_base(inputs, [], []))
    terms, weights = task.differences(inputs, inputs.sum_dtype), list(inputs.weights)
    draws = [_draw(inputs, number) for number in range(len(terms))] if inputs.density < 1 else []
    for number, draw in enumerate(draws):
        terms[number] = terms[number].masked(operand(len(inputs.operands) + number))
        weights[number] *= _scale(inputs, number, draw, context)
    if elects_signs:
        terms, weights = [agreed(terms, weights, as_mean=False)], [1]
    return Plan(task.on_base(inputs, terms, weights), tuple(draws))
