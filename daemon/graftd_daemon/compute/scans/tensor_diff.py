"""Whether two tensors of one shape differ, and by how much."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from math import hypot
from typing import NamedTuple

from graftd_daemon.compute.executor import by_size
from graftd_daemon.compute.memory.blocks import place_on_device
from graftd_daemon.compute.scans.arithmetic import Row
from graftd_daemon.compute.scans.result_cache import remembered
from graftd_daemon.compute.scans.scan import Reduction, scan
from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext, Work
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor

_CHUNK_BYTES = 512 << 10
_SPAN_BYTES = 64 << 20

Pair = tuple[AnyTensor, AnyTensor]


class Distance(NamedTuple):
    """How two tensors differ. The last five figures leave out NaN and Inf on either side."""

    changed: int
    new_nan: int
    new_inf: int
    largest: float
    norm: float
    old_norm: float
    new_norm: float
    cosine: float


def _merged(rows: list[Row]) -> Distance:
    if not rows:
        return Distance(0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0)
    changed, nan, inf, largest, norms, olds, news, cosines = zip(*rows, strict=True)
    old, new = hypot(*olds), hypot(*news)
    parts = zip(cosines, olds, news, strict=True)
    cosine = sum(c * (a / old) * (b / new) for c, a, b in parts) if old and new else 0.0
    return Distance(sum(changed), sum(nan), sum(inf), max(largest), hypot(*norms), old, new, cosine)


def distances(
    pairs: Sequence[tuple[Tensor, Tensor]], atol: float, rtol: float, context: ReadContext
) -> list[Distance]:
    reduction = Reduction("difference", _merged, {"atol": atol, "rtol": rtol})

    def compute(numbers: list[int]) -> list[Distance]:
        rows = scan(reduction, [pairs[number] for number in numbers], "measuring changes", context)
        return [Distance(*row) for row in rows]

    # The new side comes first, so that the results go when its session does.
    return remembered([(new, old) for old, new in pairs], ("difference", atol, rtol), compute)


def layout(tensor: AnyTensor) -> tuple[object, ...]:
    """Return what must match before equal bytes mean equal values."""
    if isinstance(tensor, Encoded):
        parts = tuple(map(layout, tensor.parts))
        return tensor.dtype, tensor.shape, tensor.encoding, tensor.settings, parts
    return tensor.dtype, tensor.shape


def _is_same_view(old: Tensor, new: Tensor) -> bool:
    return old.storage.data is new.storage.data and (
        (old.strides, old.offset, old.traits.conjugate, old.traits.negative)
        == (new.strides, new.offset, new.traits.conjugate, new.traits.negative)
    )


def is_untouched(old: AnyTensor, new: AnyTensor) -> bool:
    """Whether they are views of the very same bytes, which takes no reading to tell."""
    return layout(old) == layout(new) and all(map(_is_same_view, old.parts, new.parts))


def _two_buffers() -> tuple[bytearray, memoryview]:
    return bytearray(_CHUNK_BYTES), memoryview(bytearray(_CHUNK_BYTES))


def _differs(old: Tensor, new: Tensor, span: range, context: ReadContext) -> bool:
    task, (left, right) = progress.current(), context.for_thread(_two_buffers)
    before, after = readable(old, context), readable(new, context)
    for offset in span[::_CHUNK_BYTES]:
        count = min(span.stop - offset, _CHUNK_BYTES)
        before.read_into(offset, memoryview(left)[:count], context)
        after.read_into(offset, right[:count], context)
        if not left.startswith(right[:count]):
            task.advance(2 * (span.stop - offset))
            return True
        task.advance(2 * count)
    return False


def unequal(pairs: Sequence[Pair], context: ReadContext) -> set[int]:
    """The numbers of the pairs that need arithmetic: all but those with identical bytes."""
    found: set[int] = set()
    owners: list[int] = []
    works: list[tuple[int, Work[bool]]] = []
    for number, (old, new) in enumerate(pairs):
        if is_untouched(old, new):
            continue
        is_dense = isinstance(old, Tensor) and isinstance(new, Tensor)
        if layout(old) != layout(new) or (
            is_dense
            and all(place_on_device(t.parts[0].storage.data, 0, 0, context) for t in (old, new))
        ):
            found.add(number)
            continue
        for left, right in zip(old.parts, new.parts, strict=True):
            for start in range(0, left.nbytes, _SPAN_BYTES):
                span = range(start, min(start + _SPAN_BYTES, left.nbytes))
                owners.append(number)
                works.append((len(span), partial(_differs, left, right, span)))
    progress.current().begin("comparing", 2 * sum(nbytes for nbytes, _ in works))
    return found.union(compress(owners, by_size(works, context)))
