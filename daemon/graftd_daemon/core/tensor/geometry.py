"""Which elements of a storage a view touches. All positions count elements."""

import re
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor.tensor import Shape, Tensor, contiguous_strides
from graftd_protocol.errors import UsageError

Picks = tuple[int | slice, ...]  # a list in an index
Index = tuple[int | slice | Picks | None, ...]  # None is the ellipsis

MAX_POSITIONS = 1 << 22  # that an index may list
_ITEM = re.compile(r"(\s*\[[^][]*\]\s*|[^,]*),")


class Box(NamedTuple):
    offset: int
    shape: Shape
    strides: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def end(self) -> int:
        """One past the last position touched."""
        if 0 in self.shape:
            return self.offset
        spans = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in spans)

    def narrow(self, axis: int, start: int, stop: int) -> "Box":
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return Box(self.offset + start * self.strides[axis], shape, self.strides)

    def widest_axis(self) -> int:
        """The axis along which halving the box shrinks its span most cleanly."""
        axes = (axis for axis, size in enumerate(self.shape) if size > 1)
        return max(axes, key=lambda axis: self.strides[axis])

    def distinct(self) -> tuple["Box", list[int]]:
        """Return the box without its repeating axes, in storage order, and which axes it kept."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        axes.sort(key=lambda axis: -self.strides[axis])
        shape = tuple(self.shape[axis] for axis in axes)
        return Box(self.offset, shape, tuple(self.strides[axis] for axis in axes)), axes

    @property
    def is_contiguous(self) -> bool:
        expected = contiguous_strides(self.shape)
        return self.strides == expected or all(
            size == 1 or stride == wanted
            for size, stride, wanted in zip(self.shape, self.strides, expected, strict=True)
        )

    @property
    def is_solid(self) -> bool:
        """Whether it touches every position in its span, in any order."""
        return self.is_contiguous or self.distinct()[0].is_contiguous

    def cover(self, first: int, last: int) -> Iterator["Box"]:
        """Boxes that hold elements `first` up to `last` of this one, in row-major order."""
        if first == 0 and last == self.size:
            yield self
            return
        row = prod(self.shape[1:])
        while first < last:
            index, skip = divmod(first, row)
            if skip or last - first < row:
                inner = Box(self.offset + index * self.strides[0], self.shape[1:], self.strides[1:])
                count = min(row - skip, last - first)
                yield from inner.cover(skip, skip + count)
            else:
                count = (last - first) // row * row
                yield self.narrow(0, index, index + count // row)
            first += count


def covered(box: Box, shape: Shape) -> list[range]:
    """The indices along each axis of a box from `Box.cover` over a row-major tensor."""
    sizes = (1,) * (len(shape) - len(box.shape)) + box.shape
    starts = (
        box.offset // step % n for step, n in zip(contiguous_strides(shape), shape, strict=True)
    )
    return [range(start, start + size) for start, size in zip(starts, sizes, strict=True)]


def box_of(tensor: Tensor) -> Box:
    return Box(tensor.offset, tensor.shape, tensor.strides)


def fills_storage(tensor: Tensor) -> bool:
    """Whether the storage is exactly this tensor's elements, in row-major order."""
    return (
        tensor.offset == 0
        and tensor.nbytes == tensor.storage.data.nbytes
        and (tensor.strides == contiguous_strides(tensor.shape) or box_of(tensor).is_contiguous)
    )


def fits_storage(tensor: Tensor) -> bool:
    if 0 in tensor.shape or fills_storage(tensor):
        return True
    return box_of(tensor).end * ITEM_SIZES[tensor.dtype] <= tensor.storage.data.nbytes


def _number_or_slice(text: str) -> int | slice:
    if ":" in text:
        return slice(*(int(n) if n.strip() else None for n in text.split(":")))
    return int(text)


def parse_index(text: str) -> Index:
    """Parse the inside of an index such as `[2:4, 0]` or `[:, [0, 2]]`."""
    index: list[int | slice | Picks | None] = []
    try:
        for item in map(str.strip, _ITEM.findall(text + ",")):
            if item == "...":
                index.append(None)
            elif item.startswith("[") and item.endswith("]"):
                index.append(tuple(map(_number_or_slice, item[1:-1].rstrip(", ").split(","))))
            else:
                index.append(_number_or_slice(item))
    except (ValueError, TypeError):
        raise UsageError(
            f"[{text}] is not an index such as [2:4, 0] or [[3, 7]]; "
            "write \\[ for a bracket in a name"
        ) from None
    if sum(isinstance(item, tuple) for item in index) > 1:
        raise UsageError("an index takes a list on one axis only; take the axes one at a time")
    return tuple(index)


def for_each_axis(index: Index, shape: Shape) -> list[int | slice | Picks]:
    """An index with its ellipsis, or the axes that it leaves out, written as whole slices."""
    items = [item for item in index if item is not None]
    if len(items) > len(shape) or index.count(None) > 1:
        raise UsageError(f"too many indices for shape {list(shape)}")
    gap = index.index(None) if None in index else len(index)
    return [*items[:gap], *[slice(None)] * (len(shape) - len(items)), *items[gap:]]


def runs(item: int | slice | Picks, axis: int, size: int) -> list[range]:
    """The positions that an item of an index names on its axis."""
    if isinstance(item, tuple):
        return [run for each in item for run in runs(each, axis, size)]
    if isinstance(item, slice):
        if item.step is not None and item.step < 1:
            raise UsageError("the step of a slice must be positive")
        return [range(size)[item]]
    if not -size <= item < size:
        raise UsageError(f"index {item} is out of range for axis {axis}, of size {size}")
    return [range(item % size, item % size + 1)]


def positions(index: Index, shape: Shape) -> list[list[int]] | None:
    """The old position of each new one, for each axis. None if an axis is dropped, or is huge."""
    items = for_each_axis(index, shape)
    found = [runs(item, axis, shape[axis]) for axis, item in enumerate(items)]
    is_huge = sum(len(run) for own in found for run in own) > MAX_POSITIONS
    if is_huge or any(isinstance(item, int) for item in items):
        return None
    return [[position for run in own for position in run] for own in found]


def indexed(tensor: Tensor, index: Index) -> Tensor:
    """The view that indexing gives in torch. No view can take a list, so its axis stays whole."""
    offset, shape, strides = tensor.offset, [], []
    for axis, item in enumerate(for_each_axis(index, tensor.shape)):
        stride = tensor.strides[axis]
        [chosen] = runs(slice(None) if isinstance(item, tuple) else item, axis, tensor.shape[axis])
        offset += chosen.start * stride
        if not isinstance(item, int):
            shape.append(len(chosen))
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
    return replace(tensor, offset=offset, shape=tuple(shape), strides=tuple(strides))
