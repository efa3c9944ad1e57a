"""A tensor's elements as bytes: row-major and little-endian, whatever its layout."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple, replace

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.data import Data, Elementwise, inline, stream, verify
from graftd_daemon.core.tensor.geometry import Box, box_of, fills_storage
from graftd_daemon.core.tensor.tensor import Tensor, dense

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Reading this much that is not needed costs less than another call to read.
_SLACK_BYTES = 32 << 10
# Each read of a transpose costs a pass over its source, and in a chain of them that multiplies.
_SCATTERED_SLACK_BYTES = 16 << 20


class Gathered(Elementwise, frozen=True):
    source: Data
    item_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def element_size(self) -> int:
        return self.item_size

    def read_elements(self, first: int, out: memoryview) -> None:
        import numpy as np

        target = np.frombuffer(out, _word(self.item_size))
        slack = _SCATTERED_SLACK_BYTES if _is_scattered(self.source) else _SLACK_BYTES
        for box in Box(self.offset, self.shape, self.strides).cover(first, first + len(target)):
            self._fill(target[: box.size].reshape(box.shape), box, slack)
            target = target[box.size :]

    def _fill(self, target: "NDArray[Any]", box: Box, slack: int) -> None:
        import numpy as np

        size = self.item_size
        span = (box.end - box.offset) * size
        if span <= 3 * box.size * size + slack:
            raw = np.empty(span, np.uint8)
            self.source.read_into(box.offset * size, raw.data)
            strides = [
                s * size if n > 1 else 0 for s, n in zip(box.strides, box.shape, strict=True)
            ]
            target[...] = np.ndarray(box.shape, target.dtype, raw.data, 0, strides)
            return
        axis = box.widest_axis()
        length = box.shape[axis]
        for start, stop in ((0, length // 2), (length // 2, length)):
            half = target[(*[slice(None)] * axis, slice(start, stop))]
            self._fill(half, box.narrow(axis, start, stop), slack)


def _is_scattered(value: object) -> bool:
    """Whether a transpose lies anywhere beneath."""
    if isinstance(value, Gathered) and value.strides[-1] > 1:
        return True
    if isinstance(value, Data):
        return any(map(_is_scattered, astuple(value)))
    return isinstance(value, tuple) and any(_is_scattered(v) for v in value if isinstance(v, Data))


class Signed(Elementwise, frozen=True):
    """Applies torch's lazy conjugate and negative flags."""

    source: Data
    dtype: str
    conjugate: bool
    negative: bool

    def element_size(self) -> int:
        return dtypes.ITEM_SIZES[self.dtype]

    def read_elements(self, first: int, out: memoryview) -> None:
        import numpy as np

        self.source.read_into(first * self.element_size(), out)
        part = dtypes.COMPLEX_PARTS.get(self.dtype)
        numbers = np.frombuffer(out, dtypes.to_numpy(part or self.dtype))
        if self.negative:
            np.negative(numbers, out=numbers)
        if self.conjugate and part:
            numbers[1::2] = -numbers[1::2]


def _word(size: int) -> str:
    return f"u{size}" if size <= 8 else f"V{size}"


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


def readable(tensor: Tensor) -> Data:
    """The elements, to be read now: from resident memory, if the storage is loaded."""
    resident = progress.current().resident.get(tensor.storage.data)
    if resident is not None:
        tensor = replace(tensor, storage=replace(tensor.storage, data=resident))
    return contents(tensor)


def stream_tensor(
    tensor: Tensor, label: str, buffer: memoryview | None = None
) -> Iterator[memoryview]:
    """The elements in chunks, with the storage's checksum verified even for a partial view."""
    data = readable(tensor)
    if data is not tensor.storage.data:
        verify(tensor.storage.data, label)
    return stream(data, label, buffer)


def with_contents(like: Tensor, data: Data, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """A tensor of new elements that keeps another's device tag, class and flags."""
    traits = like.traits
    differentiable = dtype in dtypes.FLOATS or dtype in dtypes.COMPLEX_PARTS
    if traits.conjugate or traits.negative or (traits.requires_grad and not differentiable):
        gradient = traits.requires_grad and differentiable
        traits = replace(traits, conjugate=False, negative=False, requires_grad=gradient)
    return dense(data, dtype, shape, like.device, traits)


def to_array(tensor: Tensor) -> "NDArray[Any]":
    """The whole tensor in memory. For small tensors and small views of large ones."""
    import numpy as np

    return np.frombuffer(readable(tensor).read(), dtypes.to_numpy(tensor.dtype)).reshape(
        tensor.shape
    )
