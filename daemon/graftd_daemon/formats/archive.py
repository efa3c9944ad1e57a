"""Zip files: a directory reader that opens no member, and a writer that lays out as torch does.

`zipfile` takes seconds over 100,000 members, and does not write the layout from which torch
computes offsets.
"""

import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from zlib_ng import zlib_ng

from graftd_daemon.core import progress
from graftd_daemon.core.limits import MAX_HEADER_BYTES
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import CHUNK_BYTES, Checksum, Data, stream
from graftd_daemon.storage.output import Output, Section
from graftd_daemon.storage.sources import Crc32
from graftd_protocol.errors import FormatError, TruncatedError

LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_LIMIT = 0xFFFFFFFF
_UTF8, _HAS_DESCRIPTOR, _ENCRYPTED = 0x800, 0x8, 0x1
_DEFLATE_RATIO = 1032  # the most that deflate can shrink anything


class Member(Data, frozen=True, tag="Member"):
    """Its local header is read with its bytes, so that opening need not visit every member."""

    archive: Data
    header: int
    crc: int  # zero if the writer had checksums switched off

    def inputs(self) -> Sequence[Data]:
        return (self.archive,)

    def start(self) -> int:
        header = self.archive.read(self.header, LOCAL.size)
        if len(header) < LOCAL.size or not header.startswith(b"PK\3\4"):
            raise FormatError(f"the zip record at byte {self.header:,} is damaged")
        name_length, extra_length = struct.unpack_from("<HH", header, 26)
        return int(self.header + LOCAL.size + name_length + extra_length)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        self.archive.read_into(self.start() + offset, out, context)

    def checksum(self) -> Checksum | None:
        return Crc32(self.crc) if self.crc else None


class _Cursor:
    def __init__(self) -> None:
        self.inflater = zlib_ng.decompressobj(-15)
        self.consumed = self.produced = 0

    def take(self, packed: Data, most: int) -> bytes:
        feed = self.inflater.unconsumed_tail
        if not feed:
            feed = packed.read(self.consumed, 256 << 10)
            self.consumed += len(feed)
        try:
            chunk = self.inflater.decompress(feed, most)
        except zlib_ng.error as error:  # type: ignore[misc]  # its stubs declare an instance
            raise FormatError(f"a compressed zip record is damaged: {error}") from None
        if not chunk and (not feed or self.inflater.eof):
            raise FormatError("a compressed zip record is shorter than its stated size")
        self.produced += len(chunk)
        return chunk


class Deflated(Data, frozen=True, tag="Deflated"):
    """Deflate has no random access, so a few positions are remembered for reading on from."""

    packed: Data
    crc: int

    def inputs(self) -> Sequence[Data]:
        return (self.packed,)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        cursors: dict[Data, _Cursor] = vars(_threads).setdefault("cursors", {})
        cursor = cursors.pop(self, None)
        if cursor is None or cursor.produced > offset:
            cursor = _Cursor()
        while cursor.produced < offset:
            progress.current().advance()
            cursor.take(self.packed, min(offset - cursor.produced, CHUNK_BYTES))
        while len(out):
            chunk = cursor.take(self.packed, len(out))
            out[: len(chunk)] = chunk
            out = out[len(chunk) :]
        if cursor.produced < self.nbytes:
            cursors[self] = cursor
            if len(cursors) > 4:
                del cursors[next(iter(cursors))]

    def checksum(self) -> Checksum | None:
        return Crc32(self.crc) if self.crc else None


_threads = threading.local()


def _directory(archive: Data) -> tuple[bytes, int]:
    tail_start = max(archive.nbytes - 66_000, 0)
    tail = archive.read(tail_start)
    end = tail.rfind(b"PK\5\6")
    if end < 0 or end + _END.size > len(tail):
        raise TruncatedError(
            f"the file is truncated: its {archive.nbytes:,} bytes end before the zip directory"
        )
    size, start = _END.unpack_from(tail, end)[5:7]
    if end >= _LOCATOR.size and tail.startswith(b"PK\6\7", end - _LOCATOR.size):
        position = _LOCATOR.unpack_from(tail, end - _LOCATOR.size)[2]
        size, start = _END64.unpack(archive.read(position, _END64.size))[8:10]
    if start + size > tail_start + end or size > MAX_HEADER_BYTES:
        raise FormatError("the zip directory is damaged: it lies outside the file")
    return archive.read(start, size), start


def _widened(extra: bytes, *fields: int) -> list[int]:
    """Size, packed size and offset, with those that overflowed taken from the zip64 field."""
    while not extra.startswith(b"\1\0"):
        extra = extra[4 + struct.unpack_from("<HH", extra)[1] :]
    wide = list(struct.unpack_from(f"<{fields.count(_LIMIT)}Q", extra, 4))
    return [wide.pop(0) if field == _LIMIT else field for field in fields]


def read_members(archive: Data, repeated: list[str] | None = None) -> dict[str, Data]:
    """Of members with one name the last is taken, and the name is added to `repeated`."""
    members: dict[str, Data] = {}
    try:
        directory, limit = _directory(archive)
        position = 0
        while position < len(directory):
            fields = _CENTRAL.unpack_from(directory, position)
            signature, _, _, flags, method, _, _, crc, packed, size, named, extra = fields[:12]
            header = fields[16]
            position += _CENTRAL.size + named
            name = directory[position - named : position].decode("utf-8", "surrogateescape")
            if _LIMIT in (size, packed, header):
                field = directory[position : position + extra]
                size, packed, header = _widened(field, size, packed, header)
            position += extra + fields[12]
            if signature != b"PK\1\2" or header + packed > limit:
                raise FormatError("the zip directory is damaged")
            if name in members and repeated is not None:
                repeated.append(name)
            if method == 0 and size == packed and not flags & _ENCRYPTED:
                members[name] = Member(size, archive, header, crc)
            elif method == 8 and size <= packed * _DEFLATE_RATIO and not flags & _ENCRYPTED:
                members[name] = Deflated(size, Member(packed, archive, header, 0), crc)
            else:
                raise FormatError(f"{name} is damaged, encrypted or compressed in an unknown way")
    except struct.error:
        raise FormatError("the zip directory is damaged") from None
    return members


def _zip64_field(size: int, offset: int) -> bytes:
    wide = [number for number in (size, size, offset) if number >= _LIMIT]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""


class _Planned(NamedTuple):
    """A member that is about to be written."""

    name: bytes
    size: int
    offset: int
    wide: bytes  # its zip64 field
    common: tuple[int, ...]  # the fields that both of its headers start with
    header: bytes

    def descriptor(self, crc: int) -> bytes:
        layout = "<4sIQQ" if self.wide else "<4sIII"
        return struct.pack(layout, b"PK\7\x08", crc, self.size, self.size) if self.size else b""

    @property
    def length(self) -> int:
        return len(self.header) + self.size + len(self.descriptor(0))


def _write(
    output: Section, member: _Planned, chunks: Iterable[bytes | memoryview], known_crc: int = 0
) -> int:
    """Write a member, and give its CRC."""
    output.write(member.header)
    crc = known_crc
    for chunk in chunks:
        crc = known_crc or zlib_ng.crc32(chunk, crc)
        output.write(chunk)
    output.write(member.descriptor(crc))
    return crc


def _copy(output: Section, member: _Planned, data: Data, label: str) -> int:
    """Write a member from data. A stored CRC is verified as the bytes go by, and so is known."""
    context = output.context
    crc = data.crc if context.verify_checksums and isinstance(data, Member | Deflated) else 0
    return _write(output, member, stream(data, label, context, output.buffer), crc)


class Writer:
    """Stored members back to back, each padded to `alignment` and followed by a descriptor.

    The archive starts where the output is, which may be inside a larger file.
    """

    def __init__(self, output: Output, alignment: int = 64) -> None:
        self._output = output
        self._start = output.position
        self._alignment = alignment
        self._directory = bytearray()
        self._count = 0

    def add(self, name: str, data: Data, label: str) -> None:
        member = self._planned(name, data.nbytes, self._output.position)
        self._list(member, _copy(self._output, member, data, label))

    def add_chunks(self, name: str, size: int, chunks: Iterable[bytes | memoryview]) -> None:
        member = self._planned(name, size, self._output.position)
        self._list(member, _write(self._output, member, chunks))

    def add_computed(self, sizes: dict[str, int], fetch: Callable[[int], tuple[Data, str]]) -> None:
        """Add members on several threads. `fetch` gives the nth one's data and label."""
        members, position, crcs = [], self._output.position, [0] * len(sizes)
        for name, size in sizes.items():
            members.append(self._planned(name, size, position))
            position += members[-1].length

        def write(section: Section, number: int) -> None:
            crcs[number] = _copy(section, members[number], *fetch(number))

        self._output.write_each([member.length for member in members], write)
        for member, crc in zip(members, crcs, strict=True):
            self._list(member, crc)

    def _planned(self, name: str, size: int, position: int) -> _Planned:
        encoded, offset = name.encode("utf-8", "surrogateescape"), position - self._start
        wide = _zip64_field(size, offset)
        padding = -(offset + LOCAL.size + len(encoded) + len(wide) + 4) % self._alignment
        extra = wide + b"FB" + padding.to_bytes(2, "little") + b"Z" * padding
        flags, version = _UTF8 | (_HAS_DESCRIPTOR if size else 0), 45 if wide else 20
        common = version, flags, 0, 0, 0x21  # stored, and dated 1980-01-01
        header = LOCAL.pack(b"PK\3\4", *common, 0, 0, 0, len(encoded), len(extra)) + encoded + extra
        return _Planned(encoded, size, offset, wide, common, header)

    def _list(self, member: _Planned, crc: int) -> None:
        name, size, offset, wide, common, _ = member
        short, lengths = min(size, _LIMIT), (len(name), len(wide), 0)
        self._directory += _CENTRAL.pack(
            b"PK\1\2", common[0], *common, crc, short, short, *lengths, 0, 0, 0, min(offset, _LIMIT)
        )
        self._directory += name + wide
        self._count += 1

    def finish(self) -> None:
        output, count, size = self._output, self._count, len(self._directory)
        start = output.position - self._start
        output.write(self._directory)
        if count:  # an empty zip is known by its starting with the last record
            output.write(_END64.pack(b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, start))
            output.write(_LOCATOR.pack(b"PK\6\7", 0, start + size, 1))
        few = min(count, 0xFFFF)
        output.write(_END.pack(b"PK\5\6", 0, 0, few, few, min(size, _LIMIT), min(start, _LIMIT), 0))
