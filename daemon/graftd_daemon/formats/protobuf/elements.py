"""A constant's elements, which both formats store either as raw bytes or as a list of numbers."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from graftd_daemon.core.limits import MAX_RANK
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Repeated, Wrapper, inline, join, verify
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.graph.model import Fields
from graftd_protocol.errors import FormatError

_RUN_BYTES = 64 << 10
_CONTINUING = bytes(range(128, 256))
_MOST_REPEATED_STRINGS = 1 << 24


class Listing(NamedTuple):
    """The field that lists a dtype's values, and the size of its numbers: 0 for varints."""

    field: int
    width: int = 0


class ListedElements(Wrapper, frozen=True, tag="ListedElements"):
    """Elements with the fields that spelled them, so that one repeated value is saved as one."""

    form: tuple[str, str, Shape]  # the format, dtype and shape that `fields` are right for
    fields: Fields


class VarintRun(Data, frozen=True, tag="VarintRun"):
    packed: Data
    item_size: int

    def inputs(self) -> Sequence[Data]:
        return (self.packed,)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        raw = np.frombuffer(self.packed.read(), np.uint8)
        ends = np.flatnonzero(raw < 128)
        starts = np.concatenate(([0], ends[:-1] + 1))
        places = np.arange(len(raw)) - np.repeat(starts, ends - starts + 1)
        if places.max() > 9:
            raise wire.damaged()
        bits = (raw & 127).astype(np.uint64) << (7 * places).astype(np.uint64)
        values = np.bitwise_or.reduceat(bits, starts).astype(f"<u{self.item_size}")
        out[:] = values.tobytes()[offset : offset + len(out)]


def _runs(packed: Data, item_size: int) -> Iterator[Data]:
    start = 0
    while start < packed.nbytes:
        raw = packed.read(start, _RUN_BYTES).rstrip(_CONTINUING)
        if not raw:
            raise wire.damaged()
        count = len(raw.translate(None, _CONTINUING))
        yield VarintRun(count * item_size, packed.part(start, len(raw)), item_size)
        start += len(raw)


def _numbers(fields: Fields, listing: Listing, item_size: int) -> Data:
    pieces: list[Data] = []
    run, mask = bytearray(), (1 << 8 * item_size) - 1
    for tag, value in fields:
        if tag & 7 != 2 and tag & 7 != {0: 0, 4: 5, 8: 1}.get(listing.width):
            raise wire.damaged()
        if isinstance(value, Data):
            pieces += inline(bytes(run)), *([value] if listing.width else _runs(value, item_size))
            run.clear()
        elif listing.width:
            run += value
        else:
            for each in wire.unpack_varints(value) if tag & 7 else (value,):
                run += (each & mask).to_bytes(item_size, "little")
    return join([*pieces, inline(bytes(run))]) if pieces else inline(bytes(run))


def checked_shape(sizes: list[int], label: str) -> Shape:
    if len(sizes) > MAX_RANK or min(sizes, default=0) < 0 or prod(filter(None, sizes)) >= 2**58:
        raise FormatError(f"{label} has the impossible shape {sizes[:MAX_RANK]}")
    return tuple(sizes)


def wrong_size(label: str, dtype: str, shape: Shape, nbytes: int) -> FormatError:
    return FormatError(
        f"the file is damaged: {label} is {dtype} {list(shape)} and has {nbytes:,} bytes"
    )


def listed(
    tensor: Fields, listing: Listing, item_size: int, count: int, form: tuple[str, str, Shape]
) -> Data:
    """Read listed values. A GraphDef repeats the last one to fill the shape, or else zeros."""
    fields = tuple([field for field in tensor if field[0] >> 3 == listing.field])
    data, nbytes = _numbers(fields, listing, item_size), count * item_size
    if form[0] == "graphdef" and data.nbytes > nbytes:
        data = data.part(0, nbytes)
    elif form[0] == "graphdef" and data.nbytes < nbytes and not data.nbytes % item_size:
        final = data.read(max(data.nbytes - item_size, 0)) or bytes(item_size)
        data = join([data, Repeated(nbytes - data.nbytes, final)])
    return ListedElements(data.nbytes, data, form, fields)


def listed_strings(tensor: Fields, field: int, form: tuple[str, str, Shape], label: str) -> Data:
    fields = tuple([each for each in tensor if each[0] == wire.block(field)])
    items, count = [wire.as_bytes(value) for _, value in fields], prod(form[2])
    if form[0] == "graphdef" and count <= _MOST_REPEATED_STRINGS:
        final = items[-1] if items else b""
        if (count - len(items)) * len(final) <= _MOST_REPEATED_STRINGS:
            items = items[:count] + [final] * (count - len(items))
    if len(items) != count:
        raise FormatError(f"{label} has the shape {list(form[2])} and {len(items):,} strings")
    data = strings.pack(items, form[2]).parts[0].storage.data
    return ListedElements(data.nbytes, data, form, fields)


def value_fields(
    tensor: AnyTensor, format: str, raw: int, texts: int, label: str, context: ReadContext
) -> Fields:
    """The fields that hold a tensor's values: as they came, or else in field `raw` or `texts`."""
    part = tensor.parts[0]
    data = contents(part)
    if isinstance(data, ListedElements) and data.form == (format, tensor.dtype, tensor.shape):
        return data.fields
    if tensor is not part and tensor.dtype == strings.STRING:
        return tuple((wire.block(texts), item) for item in strings.unpack(tensor))  # type: ignore[arg-type]
    if data is not part.storage.data:
        verify(part.storage.data, label, context)
    return ((wire.block(raw), data),)
