"""The difference of two models' weights, one matrix at a time, as the factors of a LoRA."""

from collections.abc import Iterator
from math import isfinite, prod
from typing import Any, NamedTuple

from graftd_daemon.compute.merges.factorization import factorize
from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import CHUNK_BYTES
from graftd_daemon.core.tensor.elements import stream_tensor
from graftd_daemon.core.tensor.geometry import indexed
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.models.hf.loaded_weights import Piece, Weight
from graftd_protocol.errors import UsageError

Pair = tuple[Tensor, Tensor]  # a stored tensor of the tuned model, and the base's
_STEP = CHUNK_BYTES // 8
_WIDE = ("float64", "int32", "int64", "complex64", "complex128")  # more than float32 holds


class Extracted(NamedTuple):
    """PEFT's two factors, with the sums of squares of their product and of the difference."""

    a: Any
    b: Any
    captured: float
    total: float


def _differences(pair: Pair, key: str, context: ReadContext) -> Iterator[Any]:
    import numpy as np

    buffers = (
        memoryview(bytearray(min(_STEP, t.count) * dtypes.ITEM_SIZES[t.dtype] or 1)) for t in pair
    )
    streams = [stream_tensor(t, key, context, b) for t, b in zip(pair, buffers, strict=True)]
    wide = np.result_type(np.float32, *(t.dtype for t in pair if t.dtype in _WIDE))
    for chunks in zip(*streams, strict=True):
        tuned, base = (
            np.frombuffer(chunk, dtypes.to_numpy(tensor.dtype)).astype(wide)
            for chunk, tensor in zip(chunks, pair, strict=True)
        )
        with np.errstate(all="ignore"):  # equal infinities, as in a mask, are no difference
            yield np.where(tuned == base, 0, tuned - base)


def _squares(values: Any, key: str) -> float:
    import numpy as np

    total = float(np.square(np.abs(values), dtype=float).sum())
    if not isfinite(total):
        raise UsageError(f"{key} has NaN or infinite values, in this checkpoint or in the base")
    return total


def squared_distance(pair: Pair, key: str, context: ReadContext) -> float:
    return sum(_squares(chunk, key) for chunk in _differences(pair, key, context))


def _read(pair: Pair, key: str, context: ReadContext) -> tuple[Any, float]:
    import numpy as np

    values, done, total = np.empty(pair[0].count, np.float32), 0, 0.0
    for chunk in _differences(pair, key, context):
        values[done : done + len(chunk)] = chunk
        done, total = done + len(chunk), total + _squares(chunk, key)
    return values.reshape(pair[0].shape), total


def _view(tensor: Tensor, piece: Piece, number: int | None) -> Tensor:
    """What a stored tensor holds of a loaded weight, or of one matrix if that is a stack."""
    index: list[int | slice | None] = [slice(None)] * len(tensor.shape)
    for axis, span in enumerate(piece.spans):
        if span.axis is not None:
            index[span.axis] = slice(span.stored_start, span.stored_start + span.length)
            if axis == 0 and number is not None:
                index[span.axis] = span.stored_start + number - span.start
    return indexed(tensor, tuple(index))


def _matrix(
    weight: Weight, number: int | None, pairs: dict[str, Pair], context: ReadContext
) -> tuple[Any, float]:
    """The difference in a loaded weight or in one matrix of its stack, and its sum of squares."""
    import numpy as np

    if not (first := weight.pieces[0]).spans:
        tuned, base = pairs[first.key]
        which = () if number is None else (number,)
        return _read((indexed(tuned, which), indexed(base, which)), first.key, context)
    skip = 0 if number is None else 1
    matrix, total = np.zeros(weight.shape[skip:], np.float32), 0.0
    for piece in weight.pieces:
        if number is None or piece.spans[0].start <= number < piece.spans[0].loaded.stop:
            tuned, base = (_view(tensor, piece, number) for tensor in pairs[piece.key])
            values, squares = _read((tuned, base), piece.key, context)
            spans = piece.spans[skip:]
            order = np.argsort(np.argsort([s.axis for s in spans if s.axis is not None]))
            values = values.transpose(order).reshape([span.length for span in spans])
            matrix[tuple(span.loaded for span in spans)] = values
            total += squares
    return matrix, total


def extract(
    weight: Weight, pairs: dict[str, Pair], rank: int, context: ReadContext
) -> Extracted | None:
    """Factor the difference in one loaded weight, in PEFT's layout. None if there is none."""
    import numpy as np

    is_stack = weight.kind == "parameter" and len(weight.shape) == 3
    is_transposed = weight.is_transposed or weight.kind == "embedding"
    shape = weight.shape[1:] if is_stack else weight.shape
    outputs, *inputs = shape[::-1] if is_transposed else shape
    count = weight.shape[0] if is_stack else 1
    a = np.zeros((count, rank, prod(inputs)), np.float32)
    b = np.zeros((outputs, rank, count), np.float32)
    captured = total = 0.0
    for number in range(count):
        matrix, squares = _matrix(weight, number if is_stack else None, pairs, context)
        if squares:
            factors = factorize(matrix.T if is_transposed else matrix.reshape(outputs, -1), rank)
            b[:, :, number], a[number] = factors.left, factors.right
            captured, total = captured + min(factors.captured, squares), total + squares
    kernel = [1] * (len(inputs) - 1)
    a, b = a.reshape(-1, *inputs), b.reshape(outputs, -1, *kernel)
    return Extracted(a, b, captured, total) if total else None
