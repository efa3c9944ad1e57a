"""Read every stored byte once: verify checksums, and find NaN, Inf and tensors of only zeros."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from graftd_daemon.compute.executor import by_size
from graftd_daemon.compute.scans.arithmetic import real
from graftd_daemon.compute.scans.numbers import CHUNK_ELEMENTS, Scratch
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, checksummed, stream
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_protocol.errors import ChecksumError, FormatError

_CHUNK_BYTES = 1 << 20

# The bits of infinity. Without its sign, a NaN is a larger integer and any finite value a smaller.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}


class Condition(NamedTuple):
    """What reading some data showed. `finite` is true only if all of it is known to be finite."""

    damage: str | None
    checksums: int
    finite: bool
    zero: bool


def _reason(error: FormatError) -> str:
    text = str(error)
    return (
        text.partition(" in ")[0]
        if isinstance(error, ChecksumError) and "mismatch in" in text
        else text
    )


def _buffer() -> memoryview:
    return memoryview(bytearray(_CHUNK_BYTES))


def _condition(data: Data, dtype: str | None, context: ReadContext) -> Condition:
    buffer = context.for_thread(_buffer)
    covers = checksummed(data)
    limit, size = _INFINITY.get(dtype or ""), dtypes.ITEM_SIZES.get(dtype or "", 1)
    highest = highest_unsigned = 0
    try:
        for cover in covers:
            if cover is not data:
                progress.current().total += cover.nbytes
                for _ in stream(cover, "it", context, buffer):
                    pass
        for chunk in stream(data, "it", context, buffer):
            if limit and len(chunk) >= size:
                words = np.frombuffer(chunk, f"i{size}", len(chunk) // size)
                highest = max(highest, int(np.maximum.reduce(words)))
                highest_unsigned = max(
                    highest_unsigned, int(np.maximum.reduce(words.view(f"u{size}")))
                )
    except FormatError as error:
        return Condition(_reason(error), len(covers), False, False)
    if not limit:
        return Condition(None, len(covers), False, False)
    # The signed maximum is the largest positive value, and the unsigned one the most negative.
    peak = max(highest, highest_unsigned & ~(1 << 8 * size - 1))
    return Condition(None, len(covers), peak < limit, peak == 0)


def survey(stored: dict[Data, str | None], context: ReadContext) -> dict[Data, Condition]:
    """Find the condition of each data, as an array of the dtype that is given with it."""
    progress.current().begin("checking", sum(data.nbytes for data in stored))
    works = [(data.nbytes, partial(_condition, data, dtype)) for data, dtype in stored.items()]
    return dict(zip(stored, by_size(works, context), strict=True))


def first_indices(tensors: Sequence[tuple[Tensor, str]], context: ReadContext) -> list[list[int]]:
    """In each tensor, the index of the first "nan" or "inf", in row-major order."""
    scratch, job = Scratch(), progress.current()

    def first(tensor: Tensor, what: str) -> list[int]:
        data, test = readable(tensor, context), np.isnan if what == "nan" else np.isinf
        for start in range(0, tensor.count, CHUNK_ELEMENTS):
            job.advance()
            count = min(CHUNK_ELEMENTS, tensor.count - start)
            if (
                hits := test(real(np, scratch.read(data, tensor.dtype, start, count, context)))
            ).any():
                return list(map(int, np.unravel_index(start + int(hits.argmax()), tensor.shape)))
        return []

    with np.errstate(all="ignore"):
        return [first(*item) for item in tensors]
