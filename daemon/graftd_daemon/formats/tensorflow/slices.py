"""Variables that are stored in pieces, each under a key of its own."""

from math import prod
from typing import Any

from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Wrapper, verify
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape
from graftd_daemon.core.tensor.tiled import Tile, Tiled, any_overlap, tiled
from graftd_daemon.formats.tensorflow import types
from graftd_protocol.errors import FormatError

Extents = tuple[tuple[int, int], ...]  # a start and a length for each axis
WHOLE_AXIS = -1


def extents_of(proto: Any) -> Extents:
    return tuple((e.start, e.length if e.HasField("length") else WHOLE_AXIS) for e in proto.extent)


def _ordered(number: int) -> bytes:
    """Encode a signed number so that its bytes sort as it does. Leading ones count the bytes."""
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


class SliceBytes(Wrapper, frozen=True, tag="SliceBytes"):
    """The bytes of one piece, with its place as the index spells it."""

    extents: Extents

    def checksum(self) -> Checksum | None:
        return self.source.checksum()


def slices_of(tensor: AnyTensor) -> list[SliceBytes]:
    """The pieces that a variable was stored in, unless its values or its shape have changed."""
    data = contents(tensor.parts[0])
    if not isinstance(data, Tiled) or not data.is_stored or data.shape != tensor.shape:
        return []
    return [tile.source for tile in data.tiles if isinstance(tile.source, SliceBytes)]


def tile_of(piece: SliceBytes, shape: Shape, name: str) -> Tile:
    axes = bounds_of(piece.extents, shape, name)
    return Tile.of(piece, tuple(axis.start for axis in axes), tuple(map(len, axes)))


def assemble(name: str, dtype: str, shape: Shape, pieces: list[SliceBytes]) -> AnyTensor:
    tiles = [tile_of(piece, shape, name) for piece in pieces]
    count = sum(prod(tile.shape) for tile in tiles)
    if count != prod(shape) or any_overlap(tiles):
        raise FormatError(
            f"the slices of {name} do not cover it once: "
            f"they hold {count:,} of its {prod(shape):,} elements"
        )
    if len(pieces) == 1:
        return types.tensor_over(pieces[0].source, dtype, shape)
    if size := types.item_size(dtype):
        data = tiled(size, shape, tiles, is_stored=True)
        return types.tensor_over(data, dtype, shape)
    if dtype != strings.STRING:
        raise FormatError(f"{name} is a {dtype} tensor in slices, which graftd cannot join")
    import numpy as np

    items = np.empty(shape, object)
    for tile in tiles:
        verify(tile.source, name, ReadContext())
        items[tile.index] = strings.to_array(strings.over(tile.source, tile.shape))
    return strings.pack(list(items.flat), shape)
