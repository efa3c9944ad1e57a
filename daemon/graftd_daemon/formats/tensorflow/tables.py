"""LevelDB's sorted tables: a V2 index is one, and so is a whole V1 file.

    block ... | empty meta block | block that lists the blocks | footer

A block holds entries whose keys share prefixes, then offsets at which sharing restarts. After it
come a byte for its compression and a checksum.
"""

import os
import struct
from collections.abc import Iterable, Iterator

import google_crc32c

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import Data, inline
from graftd_daemon.core.tensor.strings import masked, read_varint, varint
from graftd_daemon.formats.tensorflow import snappy
from graftd_daemon.formats.tensorflow.checksums import BundleBytes
from graftd_daemon.formats.tensorflow.prefix import MAGIC
from graftd_protocol.errors import ChecksumError, FormatError, TruncatedError

_FOOTER = 48
_BLOCK_BYTES = 256 << 10
_RESTART_EVERY = 16
_READ_WHOLE_BELOW = 1 << 20


def _block(table: Data, handle: bytes, name: str, lazily: bool) -> tuple[Data, Data | None]:
    """A block's entries; and if they were left unread, the range that its checksum covers."""
    start, position = read_varint(handle, 0)
    size, _ = read_varint(handle, position)
    if start + size + 5 > table.nbytes:
        raise FormatError(f"{name} is damaged: one of its blocks lies outside it")
    compression, crc = struct.unpack("<BI", table.read(start + size, 5))
    if lazily and size > _READ_WHOLE_BELOW and not compression:
        return table.part(start, size), BundleBytes(size + 1, table.part(start, size + 1), crc)
    raw = table.read(start, size + 1)
    covered = None
    if masked(google_crc32c.value(raw)) != crc:
        if not lazily or compression:
            raise ChecksumError(f"checksum mismatch in {name}, in the block at byte {start:,}")
        covered = BundleBytes(size + 1, table.part(start, size + 1), crc)
    if compression > 1:
        raise FormatError(f"{name} is compressed in an unknown way")
    if compression:
        return inline(snappy.decompress(raw[:-1])), None
    return (table.part(start, size) if lazily else inline(raw[:-1])), covered


def _entries(block: Data, name: str) -> Iterator[tuple[bytes, Data]]:
    restarts = int.from_bytes(block.read(max(block.nbytes - 4, 0)), "little")
    end, position, key = block.nbytes - 4 - 4 * restarts, 0, b""
    while position < end:
        head = block.read(position, 30)
        shared, used = read_varint(head, 0)
        own, used = read_varint(head, used)
        size, used = read_varint(head, used)
        start = position + used + own
        if shared > len(key) or start + size > end:
            break
        key = key[:shared] + block.read(position + used, own)
        yield key, block.part(start, size)
        position = start + size
    if position != end:
        raise FormatError(f"{name} is damaged: a block's entries do not fit in it")


def read(table: Data, name: str, lazily: bool = False) -> Iterator[tuple[bytes, Data, Data | None]]:
    """Keys and values. `lazily` leaves values on disk, each with what is still to be verified."""
    footer = table.read(max(table.nbytes - _FOOTER, 0))
    if len(footer) < _FOOTER or not footer.endswith(MAGIC):
        raise TruncatedError(f"{name} is truncated: its {table.nbytes:,} bytes have no footer")
    position = read_varint(footer, read_varint(footer, 0)[1])[1]
    for _, handle in _entries(_block(table, footer[position:], name, False)[0], name):
        progress.current().advance()
        block, unverified = _block(table, handle.read(), name, lazily)
        for key, value in _entries(block, name):
            yield key, value, unverified


class _Block:
    def __init__(self) -> None:
        self.body = bytearray()
        self.last = b""
        self._restarts: list[int] = []
        self._count = 0

    def add(self, key: bytes, value: bytes) -> None:
        shared = len(os.path.commonprefix((key, self.last)))  # noqa: RUF071 (keys, not paths)
        if self._count % _RESTART_EVERY == 0:
            self._restarts.append(len(self.body))
            shared = 0
        self.body += varint(shared) + varint(len(key) - shared) + varint(len(value))
        self.body += key[shared:] + value
        self.last, self._count = key, self._count + 1

    def append_to(self, out: bytearray) -> bytes:
        """Append the finished block to `out`, and return its handle."""
        restarts = self._restarts or [0]
        raw = bytes(self.body) + struct.pack(f"<{len(restarts)}IIx", *restarts, len(restarts))
        handle = varint(len(out)) + varint(len(raw) - 1)
        out += raw + masked(google_crc32c.value(raw)).to_bytes(4, "little")
        return handle


def build(entries: Iterable[tuple[bytes, bytes]]) -> bytearray:
    out, index, block = bytearray(), _Block(), _Block()
    for key, value in sorted(entries):
        if len(block.body) >= _BLOCK_BYTES:
            index.add(block.last, block.append_to(out))
            block = _Block()
        block.add(key, value)
    index.add(block.last, block.append_to(out))
    handles = _Block().append_to(out) + index.append_to(out)
    return out + handles.ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC
