"""The V1 format: each file is one table, of a list of its tensors and a message for each slice."""

import os
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data, SecondPass, inline, verify
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.strings import read_varint
from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.formats.protobuf import elements, wire
from graftd_daemon.formats.tensorflow import messages, slices, tables, types
from graftd_daemon.formats.tensorflow.bundle import Variables, text_of
from graftd_daemon.formats.tensorflow.graphdef.constants import STRINGS, listing_of
from graftd_daemon.formats.tensorflow.slices import SliceBytes
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import FormatError

_CONTENT = 4  # the field of a TensorProto for raw bytes of any dtype


def _field(message: Data, wanted: int) -> Data:
    """A field that has a length, found without reading the others. Empty if it is absent."""
    position = 0
    while position < message.nbytes:
        head = message.read(position, 20)
        tag, used = read_varint(head, 0)
        number, used = read_varint(head, used)
        size = number if tag & 7 == 2 else 0
        if tag & 7 not in (0, 2) or position + used + size > message.nbytes:
            break
        if tag == wanted << 3 | 2:
            return message.part(position + used, size)
        position += used + size
    return inline(b"")


def _decoded(message: Data, dtype: str, shape: Shape) -> Data:
    fields, count = wire.parse(message), prod(shape)
    if size := types.item_size(dtype):
        data = wire.as_data(wire.last(fields, wire.block(_CONTENT)))
        if not data.nbytes:
            data = elements.listed(fields, listing_of(dtype), size, count, ("v1", dtype, shape))
        if data.nbytes == size * count:
            return inline(data.read())
    elif len(items := wire.every(fields, wire.block(STRINGS))) == count and dtype == "string":
        return contents(strings.pack(list(map(wire.as_bytes, items)), shape).parts[0])
    raise FormatError(f"a {dtype} tensor of shape {list(shape)} has the wrong number of values")


class V1Values(Data, frozen=True, tag="V1Values"):
    message: Data
    packed: Data | None
    dtype: str
    shape: Shape
    block: Data | None

    def inputs(self) -> Sequence[Data]:
        return [data for data in (self.message, self.packed, self.block) if data]

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        values = self.packed or _last_decoded(self.message, self.dtype, self.shape)
        values.read_into(offset, out, context)

    def checksum(self) -> Checksum | None:
        return SecondPass([self.block]) if self.block else None


_last_decoded = lru_cache(maxsize=2)(_decoded)


def _values(name: str, value: Data, block: Data | None, dtype: str, shape: Shape) -> Data:
    message, size = _field(_field(value, 2), 3), types.item_size(dtype)
    if size is None:
        if block:
            verify(block, name, ReadContext())
        return _decoded(message, dtype, shape)
    listing, nbytes = listing_of(dtype), size * prod(shape)
    is_raw = listing.width or dtype == "bool"  # a list of these is the elements' own bytes
    packed = _field(message, listing.field if is_raw else _CONTENT)
    return V1Values(
        nbytes, message, packed if packed.nbytes == nbytes else None, dtype, shape, block
    )


def read(paths: list[str]) -> tuple[Variables, list[SourceFile]]:
    for path in paths:
        if not os.path.exists(path):
            raise FormatError(
                f"{os.path.basename(path)} is missing; put it beside the other shards"
            )
    files = [SourceFile(path) for path in paths]
    found: dict[tuple[str, str, Shape], list[SliceBytes]] = {}
    for file in files:
        table = {key: rest for key, *rest in tables.read(file.extent(), file.name, lazily=True)}
        listing: Any = table.get(b"") or [inline(b""), None]
        saved = messages.parse(messages.SavedSlices, listing[0].read(), file.name)
        if not saved.HasField("meta"):
            raise FormatError(f"{file.name} is a sorted table, but not a TensorFlow checkpoint")
        if listing[1]:
            verify(listing[1], f"the first block of {file.name}", ReadContext())
        for tensor in saved.meta.tensor:
            name, dtype = text_of(tensor.name), types.dtype_of(tensor.type)
            shape = types.shape_of(tensor.shape)
            pieces = found.setdefault((name, dtype, shape), [])
            for extents in map(slices.extents_of, tensor.slice):
                stored: Any = table.get(slices.key_of(tensor.name, extents))
                if stored is None:
                    raise FormatError(f"{file.name} lacks the values of {name}")
                sizes = tuple(map(len, slices.bounds_of(extents, shape, name)))
                data = _values(name, stored[0], stored[1], dtype, sizes)
                pieces.append(SliceBytes(data.nbytes, data, extents))
    return {key[0]: slices.assemble(*key, pieces) for key, pieces in found.items()}, files
