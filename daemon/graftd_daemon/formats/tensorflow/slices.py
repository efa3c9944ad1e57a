"""Variables that are stored in pieces, each under a key of its own."""

from itertools import combinations
from math import prod
from typing import Any

from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import Checksum, Data, Elementwise, verify
from graftd_daemon.core.tensor.elements import gathered
from graftd_daemon.core.tensor.geometry import Box, covered
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape, contiguous_strides
from graftd_daemon.formats.tensorflow import types
from graftd_daemon.formats.tensorflow.checksums import SecondPass
from graftd_protocol.errors import FormatError

Extents = tuple[tuple[int, int], ...]  # a start and a length for each axis
WHOLE_AXIS = -1
_MOST_COMPARED = 500


def extents_of(proto: Any) -> Extents:
    return tuple((e.start, e.length if e.HasField("length") else WHOLE_AXIS) for e in proto.extent)


def _ordered(number: int) -> bytes:
    """A signed number whose bytes sort as it does: leading ones count the bytes."""
    size = (number if number >= 0 else ~number).bit_length() // 7 + 1
    header = ((1 << size) - 1) << 7 * size
    return (number & (1 << 8 * size) - 1 ^ header).to_bytes(size, "big")


def key_of(name: bytes, extents: Extents) -> bytes:
    escaped = b"\0\xff".join(piece.replace(b"\xff", b"\xff\0") for piece in name.split(b"\0"))
    rank = bytes((1, len(extents))) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\1" + rank + numbers


def bounds_of(extents: Extents, shape: Shape, name: str) -> list[range]:
    bounds = [
        range(size) if length == WHOLE_AXIS else range(start, start + length)
        for (start, length), size in zip(extents, shape, strict=False)
    ]
    if len(extents) != len(shape) or not all(
        0 <= axis.start <= axis.stop <= size for axis, size in zip(bounds, shape, strict=True)
    ):
        raise FormatError(f"a slice of {name} lies outside its shape")
    return bounds


def _overlap(first: list[range], second: list[range]) -> list[range] | None:
    both = [
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    ]
    return both if all(both) else None


def _within(inner: list[range], outer: list[range]) -> tuple[slice, ...]:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True)
    )


class VariableSlice(Stored, frozen=True):
    extents: Extents
    data: Data


class SlicedVariable(Elementwise, frozen=True):
    item_size: int
    shape: Shape
    slices: tuple[VariableSlice, ...]

    def element_size(self) -> int:
        return self.item_size

    def checksum(self) -> Checksum:
        return SecondPass(piece.data for piece in self.slices)

    def read_elements(self, first: int, out: memoryview) -> None:
        import numpy as np

        flat = np.frombuffer(out, f"V{self.item_size}")
        whole = Box(0, self.shape, contiguous_strides(self.shape))
        for box in whole.cover(first, first + len(flat)):
            wanted = covered(box, self.shape)
            target, flat = flat[: box.size].reshape(list(map(len, wanted))), flat[box.size :]
            for piece in self.slices:
                held = bounds_of(piece.extents, self.shape, "")
                if (shared := _overlap(wanted, held)) is None:
                    continue
                strides, sizes = contiguous_strides(tuple(map(len, held))), tuple(map(len, shared))
                offset = sum(
                    a.start * b for a, b in zip(_within(shared, held), strides, strict=True)
                )
                raw = gathered(piece.data, self.item_size, Box(offset, sizes, strides)).read()
                target[_within(shared, wanted)] = np.frombuffer(raw, flat.dtype).reshape(sizes)


def assemble(name: str, dtype: str, shape: Shape, pieces: list[VariableSlice]) -> AnyTensor:
    bounds = [bounds_of(piece.extents, shape, name) for piece in pieces]
    count = sum(prod(map(len, axes)) for axes in bounds)
    pairs = combinations(bounds[:_MOST_COMPARED], 2)
    if count != prod(shape) or any(_overlap(*pair) is not None for pair in pairs):
        raise FormatError(
            f"the slices of {name} do not cover it once: "
            f"they hold {count:,} of its {prod(shape):,} elements"
        )
    if len(pieces) == 1:
        return types.tensor_over(pieces[0].data, dtype, shape)
    if size := types.item_size(dtype):
        data = SlicedVariable(count * size, size, shape, tuple(pieces))
        return types.tensor_over(data, dtype, shape)
    if dtype != strings.STRING:
        raise FormatError(f"{name} is a {dtype} tensor in slices, which graftd cannot join")
    import numpy as np

    items = np.empty(shape, object)
    for piece, axes in zip(pieces, bounds, strict=True):
        verify(piece.data, name)
        part = strings.to_array(strings.over(piece.data, tuple(map(len, axes))))
        items[tuple(slice(axis.start, axis.stop) for axis in axes)] = part
    return strings.pack(list(items.flat), shape)
