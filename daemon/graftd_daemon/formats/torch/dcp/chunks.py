"""The chunks of a sharded tensor. Each is a small torch file, which is parsed at first need."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data, SecondPass, verify
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Shape, Tensor
from graftd_daemon.core.tensor.tiled import Tile, Tiled, any_overlap
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats import archive
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_daemon.storage.sources import Extent
from graftd_protocol.errors import FormatError


def _home(record: Data) -> str:
    return f" in {record.file.name}" if isinstance(record, Extent) else ""


def read_record(record: Data, label: str, context: ReadContext) -> Node:
    try:
        _, records = torch_zip.records_of(archive.read_members(record))
        verify(records["data.pkl"], label, context)
        return torch_zip.read_pickle(records)[0]
    except FormatError as error:
        raise type(error)(
            f"the stored form of {label}{_home(record)} is damaged: {error}"
        ) from None


class Chunk(Data, frozen=True, tag="Chunk"):
    """The elements of one chunk of the tensor `name`."""

    record: Data
    name: str
    dtype: str
    shape: Shape
    cache: list[Tensor]

    def inputs(self) -> Sequence[Data]:
        return (self.record,)

    def tensor(self, context: ReadContext) -> Tensor:
        if not self.cache:
            found = read_record(self.record, self.name, context).value
            chunk = f"a chunk of {self.name}{_home(self.record)}"
            if not isinstance(found, Tensor) or found.dtype != self.dtype:
                raise FormatError(f"{chunk} is not a dense {self.dtype} tensor")
            if found.shape != self.shape:
                raise FormatError(f"{chunk} is not of the shape that .metadata says")
            self.cache[:] = [found]
        return self.cache[0]

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        contents(self.tensor(context)).read_into(offset, out, context)

    def checksum(self) -> Checksum:
        return _ChunkSum(self)


class _ChunkSum(Checksum):
    name = "CRC"

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk

    @cached_property
    def _inner(self) -> Checksum:
        tensor = self._chunk.tensor(ReadContext())
        # A chunk that is stored in another order, such as channels last, is read again.
        return contents(tensor).checksum() or SecondPass([tensor.storage.data])

    def update(self, chunk: memoryview) -> None:
        self._inner.update(chunk)

    def matches(self, context: ReadContext) -> bool:
        return self._inner.matches(context)


def tile_of(record: Data, name: str, dtype: str, corner: Shape, shape: Shape) -> Tile:
    chunk = Chunk(prod(shape) * dtypes.ITEM_SIZES[dtype], record, name, dtype, shape, [])
    return Tile.of(chunk, corner, shape)


def chunks_of(tensor: Tensor) -> list[tuple[Shape, Chunk]]:
    """Where each chunk is, if a tensor is still all that a distributed checkpoint stored."""
    data = contents(tensor)
    if not isinstance(data, Tiled) or not data.is_stored or data.shape != tensor.shape:
        return []
    return [
        (tile.corner, tile.source)
        for tile in data.tiles
        if isinstance(tile.source, Chunk) and tile.source.dtype == tensor.dtype
    ]


def check_tiling(name: str, shape: Shape, tiles: list[Tile]) -> None:
    """Refuse unless every element is in exactly one chunk: the rest would be made-up values."""
    fits = all(
        len(tile.corner) == len(tile.shape) == len(shape)
        and all(at + n <= size for at, n, size in zip(tile.corner, tile.shape, shape, strict=True))
        for tile in tiles
    )
    if not fits or any_overlap(tiles):
        raise FormatError(f"the chunks of {name} overlap, or lie outside it")
    held = sum(prod(tile.shape) for tile in tiles)
    if held != prod(shape):
        raise FormatError(
            f"the chunks of {name} hold {held:,} of its {prod(shape):,} elements; "
            "some ranks did not take part in the save"
        )
