"""Protocol buffers as lists of fields, read one level at a time.

The protobuf library holds a whole message in memory, and cannot parse one over 2 GiB. Here a long
field stays in its file, and a field that nobody looks into is written back as it came.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.core.limits import MAX_NODES
from graftd_daemon.core.tensor.data import Data, Inline, inline
from graftd_daemon.core.tensor.strings import read_varint, varint
from graftd_daemon.formats.api import PlannedFile
from graftd_daemon.graph.model import Fields
from graftd_daemon.storage.output import Output, Portable
from graftd_daemon.storage.sources import truncated
from graftd_protocol.errors import FormatError

# A field is its tag and its value: an int, bytes, `Data` if it is long, or the fields within it.
Field = tuple[int, Any]
Message = bytes | Data | Fields
Pieces = list[bytes | Data]

MOST_BYTES = 2**31 - 1  # that a protobuf parser takes
LONG = 2048
_WINDOW = 16 << 10
_FIXED_SIZES = {1: 8, 5: 4}


def number(field: int) -> int:
    """The tag of a varint."""
    return field << 3


def block(field: int) -> int:
    """The tag of a string, a message or a packed list."""
    return field << 3 | 2


def fixed(field: int, size: int) -> int:
    return field << 3 | (1 if size == 8 else 5)


def damaged() -> FormatError:
    return FormatError("the file is damaged: one of its records cannot be decoded")


def read_header(raw: bytes, at: int) -> tuple[int, int, int]:
    """A field's tag, its number or its length in bytes, and the position after those."""
    tag, at = read_varint(raw, at)
    if tag < 8 or tag >> 32 or tag & 7 not in (0, 1, 2, 5):
        raise damaged()
    size, at = (_FIXED_SIZES[tag & 7], at) if tag & 1 else read_varint(raw, at)
    return tag, size & (2**64 - 1), at


def _parse_bytes(raw: bytes) -> Fields:
    fields: list[Field] = []
    at, end = 0, len(raw)
    while at < end:
        tag = raw[at]
        if 8 <= tag < 128 and not tag & 5 and at + 1 < end and (size := raw[at + 1]) < 128:
            at += 2
        else:
            tag, size, at = read_header(raw, at)
        if tag & 7:
            fields.append((tag, raw[at : (at := at + size)]))
        else:
            fields.append((tag, size))
    if at > end:
        raise damaged()
    return tuple(fields)


def _parse_data(data: Data, is_file: bool) -> Fields:
    fields: list[Field] = []
    start = at = 0
    while start + at < data.nbytes:
        progress.current().advance()
        if len(fields) > MAX_NODES:
            raise FormatError(f"it has more than {MAX_NODES:,} records")
        start, at = start + at, 0
        window, left = data.read(start, _WINDOW), data.nbytes - start
        end = left if left <= _WINDOW else _WINDOW - LONG - 20
        while at < end:
            tag = window[at]
            if tag == 10 and at + 1 < end and (size := window[at + 1]) < 128:
                at += 2
            elif is_file and left - at < 8 and min(window[at + 1 :], default=128) >= 128:
                raise truncated(data.nbytes + 1, data.nbytes)
            else:
                tag, size, at = read_header(window, at)
            if not tag & 7:
                fields.append((tag, size))
                continue
            if at + size > left:
                raise truncated(start + at + size, data.nbytes) if is_file else damaged()
            value = window[at : at + size] if size <= LONG else data.part(start + at, size)
            fields.append((tag, value))
            at += size
    return tuple(fields)


def parse(message: Message, is_file: bool = False) -> Fields:
    if isinstance(message, bytes):
        return _parse_bytes(message)
    return message if isinstance(message, tuple) else _parse_data(message, is_file)


def leading_strings(message: Message, count: int) -> tuple[list[list[str]], Message]:
    """The strings in fields 1 to `count`, and the rest, which repeats from node to node."""
    found: list[list[str]] = [[] for _ in range(count)]
    last_tag = count << 3 | 2
    if isinstance(message, bytes):
        at, end = 0, len(message)
        try:
            while at < end and 8 < (tag := message[at]) <= last_tag and tag & 7 == 2:
                size, at = message[at + 1], at + 2
                if size > 127:
                    size, at = read_varint(message, at - 1)
                found[(tag >> 3) - 1].append(message[at : (at := at + size)].decode())
        except (IndexError, UnicodeError):
            raise damaged() from None
        if at > end:
            raise damaged()
        return found, message[at:]
    rest = []
    for tag, value in parse(message):
        if tag <= last_tag and tag & 7 == 2:
            found[(tag >> 3) - 1].append(text(value))
        else:
            rest.append((tag, value))
    return found, tuple(rest)


def as_bytes(value: bytes | Data) -> bytes:
    return value if isinstance(value, bytes) else value.read()


def as_data(value: bytes | Data) -> Data:
    return inline(value) if isinstance(value, bytes) else value


def text(value: bytes | Data) -> str:
    try:
        return as_bytes(value).decode()
    except UnicodeError:
        raise damaged() from None


def last(fields: Fields, wanted: int, default: Any = b"") -> Any:
    for tag, value in reversed(fields):
        if tag == wanted:
            return value
    return default


def every(fields: Fields, wanted: int) -> list[Any]:
    return [value for tag, value in fields if tag == wanted]


def without(fields: Fields, unwanted: Iterable[int]) -> Fields:
    """Drop the fields with these numbers, whether or not they are packed."""
    return tuple([field for field in fields if field[0] >> 3 not in unwanted])


tag_of = itemgetter(0)


def in_order(*fields: Field) -> Fields:
    return tuple(sorted(fields, key=tag_of))


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def unpack_varints(raw: bytes) -> list[int]:
    found, at = [], 0
    while at < len(raw):
        value, at = read_varint(raw, at)
        found.append(value & (2**64 - 1))
    return found


def integers(fields: Fields, field: int) -> list[int]:
    """A repeated field, packed or not."""
    found: list[int] = []
    for tag, value in fields:
        if tag == field << 3:
            found.append(signed(value))
        elif tag == field << 3 | 2:
            found += map(signed, unpack_varints(as_bytes(value)))
    return found


def floats(fields: Fields, field: int) -> list[float]:
    """A repeated float32 field, each in the fewest digits that give it back."""
    raw = b"".join(as_bytes(v) for tag, v in fields if tag in (block(field), fixed(field, 4)))
    if not raw:
        return []
    import numpy as np

    return [float(str(each)) for each in np.frombuffer(raw, "<f4", len(raw) // 4)]


def size_of(pieces: Pieces) -> int:
    return sum([len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces])


def encode(fields: Iterable[Field]) -> Pieces:
    """Encode fields, which may hold strings and negative numbers. Long data stays unread."""
    pieces: Pieces = []
    run = bytearray()
    for tag, value in fields:
        run += varint(tag)
        if not tag & 7:
            run += varint(value & (2**64 - 1))
            continue
        inner: Pieces = encode(value) if isinstance(value, tuple) else [value]
        if isinstance(value, str | Inline):
            inner = [value.encode() if isinstance(value, str) else value.content]
        if tag & 7 == 2:
            run += varint(size_of(inner))
        for piece in inner:
            if isinstance(piece, bytes):
                run += piece
            else:
                pieces += bytes(run), piece
                run.clear()
    return [*pieces, bytes(run)]


def joined(pieces: Pieces) -> bytes:
    return b"".join(map(as_bytes, pieces))


def flat(*fields: Field) -> Fields:
    """Small fields as they would be read from a file, so that they compare equal to those."""
    return parse(joined(encode(fields)))


def planned(pieces: Pieces) -> PlannedFile:
    def write(output: Output) -> None:
        for piece in pieces:
            if isinstance(piece, bytes):
                output.write(piece)
            else:
                output.copy(piece, "a constant")

    return PlannedFile(
        size_of([piece for piece in pieces if isinstance(piece, Data)]), Portable(write)
    )
