"""`Map`: data that the worker computes from other data, element by element, as it is read."""

from collections.abc import Sequence

from graftd_daemon.compute.expression import Expression
from graftd_daemon.compute.memory.blocks import stage
from graftd_daemon.compute.worker import messages
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core import progress
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise
from graftd_daemon.core.tensor.derived import derived
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Tensor

_ELEMENTS_AT_ONCE = 1 << 19
_ALIGNMENT = 64


def notice_overflow(label: str, dtype: str) -> None:
    progress.warn(f"{label} has values that overflow {dtype}")


class Map(Elementwise, frozen=True, tag="Map"):
    """An expression over operands, rounded once to `dtype`. A `label` reports overflow."""

    expression: Expression
    operands: tuple[Data, ...]
    types: tuple[str, ...]
    dtype: str
    label: str = ""

    def inputs(self) -> Sequence[Data]:
        return self.operands

    def element_size(self) -> int:
        return ITEM_SIZES[self.dtype]

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        own, sizes = self.element_size(), [ITEM_SIZES[dtype] for dtype in self.types]
        room = messages.BUFFER_BYTES // (own + sum(sizes)) // _ALIGNMENT * _ALIGNMENT
        # Arithmetic on several operands makes float64 temporaries, which should stay in the cache.
        step = min(_ELEMENTS_AT_ONCE // min(len(sizes), 2), room)
        with WORKER.channel() as channel:
            while len(out):
                count, places, at = min(len(out) // own, step), [], step * own
                for source, size in zip(self.operands, sizes, strict=True):
                    places.append(stage(channel, source, first * size, count * size, at, context))
                    at += step * size
                overflows = channel.call(
                    "elementwise.evaluate",
                    steps=self.expression.steps,
                    position=first,
                    places=places,
                    types=self.types,
                    dtype=self.dtype,
                    checked=bool(self.label),
                )
                if overflows:
                    notice_overflow(self.label, self.dtype)
                out[: count * own] = channel.buffer[: count * own]
                out, first = out[count * own :], first + count


def map_of(expression: Expression, tensors: Sequence[Tensor], dtype: str, label: str = "") -> Map:
    nbytes, types = tensors[0].count * ITEM_SIZES[dtype], tuple([t.dtype for t in tensors])
    return Map(nbytes, expression, tuple(map(contents, tensors)), types, dtype, label)


def mapped(expression: Expression, tensors: Sequence[Tensor], dtype: str, label: str) -> Tensor:
    """A tensor in the place of the first of `tensors`, which are the expression's operands."""
    first, *others = tensors
    return derived(first, map_of(expression, tensors, dtype, label), dtype, first.shape, others)
