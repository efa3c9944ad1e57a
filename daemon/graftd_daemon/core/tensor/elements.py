"""A tensor's elements as bytes: row-major and little-endian, whatever its layout."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise, inline, stream, verify, walk
from graftd_daemon.core.tensor.geometry import Box, box_of, fills_storage
from graftd_daemon.core.tensor.tensor import Tensor, dense

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Reading this much that is not needed costs less than another call to read.
_SLACK_BYTES = 32 << 10
# Each read of a transpose costs a pass over its source, and in a chain of them that multiplies.
_TRANSPOSED_SLACK_BYTES = 16 << 20
_NO_GATHER, _ROWS, _TRANSPOSE = range(3)

Wanted = tuple[Box, "NDArray[Any]"]  # elements of a source, and the array to put them in


class Strided(Elementwise, frozen=True, tag="Strided"):
    """Data that picks its elements out of its inputs by strides."""

    def is_transposed(self) -> bool:
        raise NotImplementedError


def gathers_in(top: Data, context: ReadContext) -> int:
    """The costliest kind of strided read at or beneath some data."""
    known = context.gathers
    for data in walk(top, is_opaque=known.__contains__):
        if data not in known:
            own = _NO_GATHER
            if isinstance(data, Strided):
                own = _TRANSPOSE if data.is_transposed() else _ROWS
            known[data] = max([own, *(known[source] for source in data.inputs())])
    return known[top]


def gather(source: Data, wanted: list[Wanted], context: ReadContext) -> None:
    """Fill arrays from boxes of one source, with one read if they fill enough of their span.

    Such a read takes in elements that lie between the boxes, which the next caller often wants.
    If the source gathers too, its span is kept: else a chain would double its reads at each link.
    """
    import numpy as np

    progress.current().advance()
    (box, target), size = wanted[0], wanted[0][1].itemsize
    if not wanted[1:] and box.is_contiguous and target.flags.c_contiguous:
        source.read_into(box.offset * size, target.reshape(-1).view(np.uint8).data, context)
        return
    start, end = min(b.offset for b, _ in wanted) * size, max(b.end for b, _ in wanted) * size
    beneath = gathers_in(source, context)
    slack = _TRANSPOSED_SLACK_BYTES if beneath == _TRANSPOSE else _SLACK_BYTES
    span = context.recall(source, start, end - start) if beneath else None
    if span is None and end - start > 3 * size * sum(b.size for b, _ in wanted) + slack:
        for part in _halves(wanted):
            gather(source, part, context)
        return
    if span is None and beneath:
        row = size * max(box.distinct()[0].strides, default=1)  # whole rows serve their neighbours
        start, end = start - start % row, min(end + -end % row, source.nbytes)
        span = context.keep(source, start, end - start)
    elif span is None:
        span = np.empty(end - start, np.uint8).data
        source.read_into(start, span, context)
    for box, target in wanted:
        strides = [s * size if n > 1 else 0 for s, n in zip(box.strides, box.shape, strict=True)]
        target[...] = np.ndarray(box.shape, target.dtype, span, box.offset * size - start, strides)


def _halves(wanted: list[Wanted]) -> list[list[Wanted]]:
    if wanted[1:]:
        ordered = sorted(wanted, key=lambda item: item[0].offset)
        return [ordered[: len(wanted) // 2], ordered[len(wanted) // 2 :]]
    [(box, target)] = wanted
    axis = box.widest_axis()
    length = box.shape[axis]
    return [
        [(box.narrow(axis, start, stop), target[(*[slice(None)] * axis, slice(start, stop))])]
        for start, stop in ((0, length // 2), (length // 2, length))
    ]


class Gathered(Strided, frozen=True, tag="Gathered"):
    """The elements of a strided view, in row-major order."""

    source: Data
    item_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def inputs(self) -> Sequence[Data]:
        return (self.source,)

    def is_transposed(self) -> bool:
        return self.strides[-1] > 1

    def element_size(self) -> int:
        return self.item_size

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        target = words(out, self.item_size)
        for box in Box(self.offset, self.shape, self.strides).cover(first, first + len(target)):
            gather(self.source, [(box, target[: box.size].reshape(box.shape))], context)
            target = target[box.size :]


class Signed(Elementwise, frozen=True, tag="Signed"):
    """Applies torch's lazy conjugate and negative flags."""

    source: Data
    dtype: str
    conjugate: bool
    negative: bool

    def inputs(self) -> Sequence[Data]:
        return (self.source,)

    def element_size(self) -> int:
        return dtypes.ITEM_SIZES[self.dtype]

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        self.source.read_into(first * self.element_size(), out, context)
        part = dtypes.COMPLEX_PARTS.get(self.dtype)
        numbers = np.frombuffer(out, dtypes.to_numpy(part or self.dtype))
        if self.negative:
            np.negative(numbers, out=numbers)
        if self.conjugate and part:
            numbers[1::2] = -numbers[1::2]


def words(buffer: memoryview, size: int) -> "NDArray[Any]":
    """A buffer as an array of elements of some size, whose type does not matter."""
    import numpy as np

    return np.frombuffer(buffer, f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def gathered(data: Data, item_size: int, box: Box) -> Data:
    if box.size == 0:
        return inline(b"")
    if box.is_contiguous:
        return data.part(box.offset * item_size, box.size * item_size)
    return Gathered(box.size * item_size, data, item_size, *box)


def contents(tensor: Tensor) -> Data:
    """The elements, as lazy data that may be kept in the tree. Reads nothing."""
    data = tensor.storage.data
    if not fills_storage(tensor):
        data = gathered(data, dtypes.ITEM_SIZES[tensor.dtype], box_of(tensor))
    if tensor.traits.conjugate or tensor.traits.negative:
        traits = tensor.traits
        return Signed(data.nbytes, data, tensor.dtype, traits.conjugate, traits.negative)
    return data


def readable(tensor: Tensor, context: ReadContext) -> Data:
    """The elements, to be read now: from resident memory, if the storage is loaded."""
    resident = context.resolve(tensor.storage.data)
    if resident is not tensor.storage.data:
        tensor = replace(tensor, storage=replace(tensor.storage, data=resident))
    return contents(tensor)


def stream_tensor(
    tensor: Tensor, label: str, context: ReadContext, buffer: memoryview | None = None
) -> Iterator[memoryview]:
    """The elements in chunks, with the storage's checksum verified even for a partial view."""
    data = readable(tensor, context)
    if data is not tensor.storage.data:
        verify(tensor.storage.data, label, context)
    return stream(data, label, context, buffer)


def with_contents(like: Tensor, data: Data, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """A tensor of new elements that keeps another's device tag, class and flags."""
    traits = like.traits
    differentiable = dtype in dtypes.FLOATS or dtype in dtypes.COMPLEX_PARTS
    if traits.conjugate or traits.negative or (traits.requires_grad and not differentiable):
        gradient = traits.requires_grad and differentiable
        traits = replace(traits, conjugate=False, negative=False, requires_grad=gradient)
    return dense(data, dtype, shape, like.device, traits)


def to_array(tensor: Tensor, context: ReadContext) -> "NDArray[Any]":
    """The whole tensor in memory. For small tensors and small views of large ones."""
    import numpy as np

    raw = readable(tensor, context).read(context=context)
    return np.frombuffer(raw, dtypes.to_numpy(tensor.dtype)).reshape(tensor.shape)
