"""A sharded tensor as one run of bytes, put together from its chunks as it is read."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any

from graftd_daemon.core import dtypes
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.data import Checksum, Data, Elementwise, verify
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.geometry import Box
from graftd_daemon.core.tensor.tensor import Shape, Tensor, contiguous_strides
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats import archive
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_daemon.formats.torch.dcp.index import Item
from graftd_protocol.errors import ChecksumError, FormatError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def read_record(record: Data, label: str) -> Node:
    try:
        _, records = torch_zip.records_of(archive.read_members(record))
        verify(records["data.pkl"], label)
        return torch_zip.read_pickle(records)[0]
    except FormatError as error:
        raise type(error)(f"the stored form of {label} is damaged: {error}") from None


class DcpChunk(Stored, frozen=True):
    offsets: Shape
    sizes: Shape
    record: Data
    cache: list[Tensor]


class Sharded(Elementwise, frozen=True):
    name: str
    dtype: str
    shape: Shape
    chunks: tuple[DcpChunk, ...]

    def element_size(self) -> int:
        return dtypes.ITEM_SIZES[self.dtype]

    def tensor_of(self, chunk: DcpChunk) -> Tensor:
        if not chunk.cache:
            found = read_record(chunk.record, self.name).value
            if not isinstance(found, Tensor) or found.dtype != self.dtype:
                raise FormatError(f"a chunk of {self.name} is not a dense {self.dtype} tensor")
            if found.shape != chunk.sizes:
                raise FormatError(f"a chunk of {self.name} is not of the shape that .metadata says")
            chunk.cache[:] = [found]
        return chunk.cache[0]

    def overlaps(
        self, first: int, run: memoryview
    ) -> Iterator[tuple[DcpChunk, int, "NDArray[Any]"]]:
        """For a run of elements: each chunk in it, where in the chunk, and its part of the run.

        A run is a few boxes that have one index on their first axes, and are whole on their last.
        So what a box has of a chunk is a run in that chunk too.
        """
        import numpy as np

        size = self.element_size()
        flat, strides = np.frombuffer(run, np.uint8), contiguous_strides(self.shape)
        for box in Box(0, self.shape, strides).cover(first, first + len(run) // size):
            extent = (1,) * (len(self.shape) - len(box.shape)) + box.shape
            corner = [box.offset // step % n for step, n in zip(strides, self.shape, strict=True)]
            block, flat = flat[: box.size * size].reshape(*extent, size), flat[box.size * size :]
            for chunk in self.chunks:
                index, position = [], 0
                for start, length, at, count in zip(
                    corner, extent, chunk.offsets, chunk.sizes, strict=True
                ):
                    low, high = max(start, at), min(start + length, at + count)
                    if low >= high:
                        break
                    index.append(slice(low - start, high - start))
                    position = position * count + low - at
                else:
                    yield chunk, position * size, block[tuple(index)]

    def read_elements(self, first: int, out: memoryview) -> None:
        import numpy as np

        for chunk, start, part in self.overlaps(first, out):
            target = part if part.flags.c_contiguous else np.empty(part.shape, np.uint8)
            contents(self.tensor_of(chunk)).read_into(start, target.reshape(-1).data)
            if target is not part:
                part[...] = target

    def checksum(self) -> Checksum | None:
        return _ChunkSums(self) if self.chunks else None


class _ChunkSums(Checksum):
    """A chunk's elements go by in its own order, so checking its CRC mostly costs no read."""

    name = "CRC"

    def __init__(self, data: Sharded) -> None:
        self._data = data
        self._sums: dict[DcpChunk, Checksum | None] = {}
        self._position = 0
        self._rest = b""

    def update(self, chunk: memoryview) -> None:
        import numpy as np

        run = memoryview(self._rest + chunk) if self._rest else chunk.cast("B")
        count, spare = divmod(len(run), self._data.element_size())
        run, self._rest = run[: len(run) - spare], bytes(run[len(run) - spare :])
        for stored, _, part in self._data.overlaps(self._position, run):
            if stored not in self._sums:
                self._sums[stored] = contents(self._data.tensor_of(stored)).checksum()
            if checksum := self._sums[stored]:
                checksum.update(np.ascontiguousarray(part).reshape(-1).data)
        self._position += count

    def matches(self) -> bool:
        try:
            for stored, checksum in self._sums.items():
                if checksum is None:  # stored in another order, such as channels last
                    verify(self._data.tensor_of(stored).storage.data, self._data.name)
                elif not checksum.matches():
                    return False
        except ChecksumError:
            return False
        return True


def check_tiling(item: Item) -> None:
    """Every element must be in exactly one chunk, or the tensor would show made-up values."""
    boxes = [
        [(at, at + size) for at, size in zip(piece.offsets, piece.sizes, strict=False)]
        for piece in item.pieces
    ]
    fits = all(
        len(piece.offsets) == len(piece.sizes) == len(item.shape)
        and all(end <= size for (_, end), size in zip(box, item.shape, strict=True))
        for piece, box in zip(item.pieces, boxes, strict=True)
    )
    if not fits or _overlap(boxes):
        raise FormatError(f"the chunks of {item.name} overlap, or lie outside it")
    held = sum(prod(piece.sizes) for piece in item.pieces)
    if held != prod(item.shape):
        raise FormatError(
            f"the chunks of {item.name} hold {held:,} of its {prod(item.shape):,} elements; "
            "some ranks did not take part in the save"
        )


def _overlap(boxes: list[list[tuple[int, int]]]) -> bool:
    cuts = (sorted(set(spans)) for spans in zip(*boxes, strict=True))
    if all(one[1] <= other[0] for spans in cuts for one, other in pairwise(spans)):
        return False  # the usual grid, of which they are distinct cells
    ordered = sorted(boxes)
    for number, box in enumerate(ordered, 1):
        for other in ordered[number:]:
            if other[0][0] >= box[0][1]:
                break
            if all(a[0] < b[1] and b[0] < a[1] for a, b in zip(box, other, strict=True)):
                return True
    return False
