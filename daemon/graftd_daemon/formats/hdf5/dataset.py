"""How one dataset is stored: as it was, as far as its edits allow."""

from collections.abc import Iterator
from itertools import islice, product
from math import prod
from typing import Literal, NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import CHUNK_BYTES, stream, swapped, verify
from graftd_daemon.core.tensor.elements import contents, gathered, readable, stream_tensor
from graftd_daemon.core.tensor.geometry import Box, covered
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Shape, contiguous_strides
from graftd_daemon.formats.hdf5 import records
from graftd_daemon.formats.hdf5.descriptions import UNLIMITED, Hdf5Storage, Hdf5Type
from graftd_daemon.formats.hdf5.process import Library
from graftd_daemon.formats.hdf5.records import Hdf5Layout, Hdf5Values
from graftd_protocol.errors import Error

# deflate, shuffle, fletcher32, szip, bzip2, lzf, blosc, lz4, bitshuffle, zstd and blosc2
_LOSSLESS = frozenset((1, 2, 3, 4, 307, 32000, 32001, 32004, 32008, 32015, 32026))
_NEW_CHUNK_BYTES = 1 << 20
_STRINGS_AT_ONCE = 4096

Way = Literal["stream", "copy", "encode", "none"]


class Dataset(NamedTuple):
    """The plan for one dataset. `way` is how its values reach the file.

    stream  the daemon writes its bytes into the room that the library leaves
    copy    the library copies its compressed chunks
    encode  the library is handed its values
    none    it has none in this file
    """

    tensor: AnyTensor
    label: str
    type: Hdf5Type | None
    storage: Hdf5Storage
    way: Way

    @property
    def item_size(self) -> int:
        return self.type.size if self.type else dtypes.ITEM_SIZES[self.tensor.dtype]


def _grown(unit: Shape, shape: Shape, most: int) -> Shape:
    """A box of whole units with about `most` elements, as long as can be in the last axes."""
    box = list(unit)
    for axis in reversed(range(len(shape))):
        box[axis] *= max(min(most // prod(box), -(-shape[axis] // unit[axis])), 1)
    return tuple(box)


def _adapted(layout: Hdf5Layout, tensor: AnyTensor, label: str) -> Hdf5Storage:
    old, shape = layout.storage, tensor.shape
    filters = tuple(found for found in old.filters if found[0] in _LOSSLESS)
    if filters != old.filters:
        progress.notice(f"{label} is stored without its filter that could round the new values")
    if (layout.shape, layout.type.dtype) == (shape, tensor.dtype):
        return replace(old, filters=filters, external=(), virtual=None)
    if not old.chunks or not shape:
        return Hdf5Storage()
    filters = tuple(found for found in filters if found[0] != 4)  # szip refuses small chunks
    if len(shape) != len(layout.shape):
        most = _NEW_CHUNK_BYTES // dtypes.ITEM_SIZES.get(tensor.dtype, 16)
        return Hdf5Storage(_grown((1,) * len(shape), shape, most), None, filters)
    chunks = tuple(max(min(pair), 1) for pair in zip(old.chunks, shape, strict=True))
    pairs = zip(old.limits or shape, shape, strict=True)
    limits = tuple(UNLIMITED if limit == UNLIMITED else max(limit, size) for limit, size in pairs)
    return Hdf5Storage(
        chunks, limits, filters, old.fill if layout.type.dtype == tensor.dtype else None
    )


def choose(tensor: AnyTensor, label: str) -> Dataset:
    layout = records.layout_of(tensor)
    stored = layout.type if layout and layout.type.dtype == tensor.dtype else None
    if layout and not tensor.parts:
        return Dataset(tensor, label, layout.type, layout.storage, "none")
    data = contents(tensor.parts[0])
    if (
        layout
        and stored
        and isinstance(data, Hdf5Values)
        and (layout.shape, layout.origin.key) == (tensor.shape, data.origin)
    ):
        way: Way = "copy" if layout.storage.chunks else "encode"
        return Dataset(tensor, label, stored, layout.storage, way if data.is_written else "none")
    if stored and stored.kind == "numbers" and not stored.is_plain:
        stored = None  # a type of unusual precision might not hold the new values
    storage = _adapted(layout, tensor, label) if layout else Hdf5Storage()
    is_bytes = not isinstance(tensor, Encoded) or tensor.encoding == strings.RECORDS
    is_streamed = is_bytes and not storage.chunks and not storage.is_compact
    way = "stream" if is_streamed else "encode"
    return Dataset(tensor, label, stored, storage, way if tensor.count else "none")


def streamed(dataset: Dataset, buffer: memoryview, context: ReadContext) -> Iterator[memoryview]:
    part = dataset.tensor.parts[0]
    if not dataset.type or not dataset.type.big_endian:
        return stream_tensor(part, dataset.label, context, buffer)
    verify(part.storage.data, dataset.label, context)
    big_endian = swapped(readable(part, context), dtypes.word_size(part.dtype))
    return stream(big_endian, dataset.label, context, buffer)


def _encode_strings(library: Library, path: bytes, tensor: Encoded, label: str) -> None:
    shape, items = tensor.shape, strings.unpack(tensor)
    whole = Box(0, shape, contiguous_strides(shape))
    for first in range(0, tensor.count, _STRINGS_AT_ONCE):
        for box in whole.cover(first, min(first + _STRINGS_AT_ONCE, tensor.count)):
            axes, batch = covered(box, shape), list(islice(items, box.size))
            if records.layout_of(tensor) is None and any(b"\0" in item for item in batch):
                raise Error(f"HDF5 cannot hold the zero bytes in the strings of {label}; `rm` it")
            library.call("write", path, [a.start for a in axes], list(map(len, axes)), batch)
    progress.current().advance(tensor.nbytes)


def _encode_tiles(library: Library, path: bytes, dataset: Dataset, context: ReadContext) -> None:
    """Send a dataset's values to the library in whole chunks, so each is compressed once."""
    shape, size = dataset.tensor.shape, dataset.item_size
    data = readable(dataset.tensor.parts[0], context)
    tile = _grown(dataset.storage.chunks or (1,) * len(shape), shape, CHUNK_BYTES // size)
    strides = contiguous_strides(shape)
    for starts in product(*map(range, (0,) * len(shape), shape, tile)):
        sizes = tuple(min(t, n - s) for t, n, s in zip(tile, shape, starts, strict=True))
        offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        values = gathered(data, size, Box(offset, sizes, strides)).read(context=context)
        library.call("write", path, starts, sizes, values)
        progress.current().advance(len(values))


def hand_over(library: Library, path: bytes, dataset: Dataset, context: ReadContext) -> None:
    """Have the library write a dataset whose way is `copy` or `encode`."""
    tensor, data = dataset.tensor, dataset.tensor.parts[0].storage.data
    verify(data, dataset.label, context)
    if dataset.way == "copy" and isinstance(data, Hdf5Values):
        library.about(data.source, "copy", data.path, path)
        progress.current().advance(tensor.nbytes)
    elif isinstance(tensor, Encoded) and tensor.encoding == strings.STRING:
        _encode_strings(library, path, tensor, dataset.label)
    elif isinstance(tensor, Encoded) and tensor.encoding == records.ITEMS:
        library.call("write_items", path, data.read())
    else:
        _encode_tiles(library, path, dataset, context)
