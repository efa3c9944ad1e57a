"""`Tiled`: a tensor made of boxes, which may come from many files."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any

from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data
from graftd_daemon.core.tensor.elements import Gathered, Strided, Wanted, gather, gathered, words
from graftd_daemon.core.tensor.geometry import Box, covered
from graftd_daemon.core.tensor.tensor import Shape, contiguous_strides

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Tile(Stored, frozen=True, tag="Tile"):
    """A box at `corner` of the tensor, filled by a strided view of `source`."""

    corner: Shape
    shape: Shape
    source: Data
    offset: int
    strides: Shape

    @staticmethod
    def of(source: Data, corner: Shape, shape: Shape) -> "Tile":
        """A tile that holds all of its source, in row-major order."""
        return Tile(corner, shape, source, 0, contiguous_strides(shape))

    @property
    def box(self) -> Box:
        return Box(self.offset, self.shape, self.strides)

    @property
    def index(self) -> Any:
        """The NumPy index of this tile in its tensor. It gives an array even at rank 0."""
        return (*map(slice, self.corner, _ends(self)), ...)

    def within(self, region: Sequence[range]) -> "Tile | None":
        """The part of this tile in a region of the tensor, placed relative to that region."""
        corner, shape, offset = [], [], self.offset
        for axis, at, size, step in zip(region, self.corner, self.shape, self.strides, strict=True):
            low, high = max(axis.start, at), min(axis.stop, at + size)
            if low >= high:
                return None
            corner.append(low - axis.start)
            shape.append(high - low)
            offset += (low - at) * step
        return Tile(tuple(corner), tuple(shape), self.source, offset, self.strides)


class Tiled(Strided, frozen=True, tag="Tiled"):
    """A tensor's elements, each of which is in exactly one tile.

    A reader sets `is_stored`: each tile is then all of a source, whose checksum is verified as
    the tensor is read, and a save in the same format keeps the tiles.
    """

    item_size: int
    shape: Shape
    tiles: tuple[Tile, ...]
    is_stored: bool = False

    def inputs(self) -> Sequence[Data]:
        return [tile.source for tile in self.tiles]

    def is_transposed(self) -> bool:
        return any(tile.strides[-1:] > (1,) for tile in self.tiles)

    def element_size(self) -> int:
        return self.item_size

    def parts(self, first: int, run: memoryview) -> Iterator[list[tuple[Tile, "NDArray[Any]"]]]:
        """For each box of a run of elements: the tiles in it, each with its share of the run."""
        flat = words(run, self.item_size)
        for box in Box(0, self.shape, contiguous_strides(self.shape)).cover(
            first, first + len(flat)
        ):
            region = covered(box, self.shape)
            block, flat = flat[: box.size].reshape(list(map(len, region))), flat[box.size :]
            yield [(tile, block[tile.index]) for tile in cropped(self.tiles, region)]

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        for parts in self.parts(first, out):
            by_source: dict[Data, list[Wanted]] = {}
            for tile, target in parts:
                by_source.setdefault(tile.source, []).append((tile.box, target))
            for source, wanted in by_source.items():
                gather(context.resolve(source), wanted, context)

    def checksum(self) -> Checksum | None:
        return _TileSums(self) if self.is_stored and self.tiles else None


class _TileSums(Checksum):
    """The tiles' checksums. A tile's elements go by in its own order, so none is read twice."""

    def __init__(self, data: Tiled) -> None:
        self._data = data
        self._sums: dict[Data, Checksum | None] = {}
        self._position = 0
        self._rest = b""
        first = data.tiles[0].source.checksum()
        self.name = first.name if first else "checksum"

    def update(self, chunk: memoryview) -> None:
        import numpy as np

        run = memoryview(self._rest + chunk) if self._rest else chunk.cast("B")
        count, spare = divmod(len(run), self._data.item_size)
        run, self._rest = run[: len(run) - spare], bytes(run[len(run) - spare :])
        for parts in self._data.parts(self._position, run):
            for tile, part in parts:
                if tile.source not in self._sums:
                    self._sums[tile.source] = tile.source.checksum()
                if checksum := self._sums[tile.source]:
                    checksum.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        self._position += count

    def matches(self, context: ReadContext) -> bool:
        return all(checksum.matches(context) for checksum in self._sums.values() if checksum)


def _ends(tile: Tile) -> Shape:
    return tuple(at + size for at, size in zip(tile.corner, tile.shape, strict=True))


def cropped(tiles: Iterable[Tile], region: Sequence[range]) -> list[Tile]:
    return [part for tile in tiles if (part := tile.within(region))]


def tiles_of(data: Data, item_size: int, shape: Shape) -> Sequence[Tile]:
    """Row-major data as tiles. An earlier edit's tiles are reused, so edits do not pile up."""
    if isinstance(data, Tiled | Gathered) and (data.item_size, data.shape) == (item_size, shape):
        if isinstance(data, Gathered):
            return [Tile((0,) * len(shape), shape, data.source, data.offset, data.strides)]
        if not data.is_stored:
            return data.tiles
    return [Tile.of(data, (0,) * len(shape), shape)]


def tiled(item_size: int, shape: Shape, tiles: Sequence[Tile], is_stored: bool = False) -> Data:
    if len(tiles) == 1 and not is_stored:
        return gathered(tiles[0].source, item_size, tiles[0].box)
    return Tiled(prod(shape) * item_size, item_size, shape, tuple(tiles), is_stored)


def any_overlap(tiles: Sequence[Tile]) -> bool:
    """Whether some element is in two of the tiles."""
    boxes = sorted(tuple(zip(t.corner, _ends(t), strict=True)) for t in tiles if all(t.shape))
    if any(one == other for one, other in pairwise(boxes)):
        return True
    cuts = (sorted(set(spans)) for spans in zip(*boxes, strict=True))
    if all(one[1] <= other[0] for spans in cuts for one, other in pairwise(spans)):
        return False  # the usual grid, of which they are distinct cells
    for number, box in enumerate(boxes, 1):
        for other in boxes[number:]:
            if other[0][0] >= box[0][1]:
                break
            if all(a[0] < b[1] and b[0] < a[1] for a, b in zip(box, other, strict=True)):
                return True
    return False
