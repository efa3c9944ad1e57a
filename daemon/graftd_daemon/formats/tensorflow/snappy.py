"""Snappy, with which early versions of TensorFlow compressed their tables."""

from graftd_daemon.core.tensor.strings import read_varint
from graftd_protocol.errors import FormatError


def decompress(packed: bytes) -> bytes:
    size, position = read_varint(packed, 0)
    out = bytearray()
    while position < len(packed) and len(out) <= size:
        kind, high = packed[position] & 3, packed[position] >> 2
        width = (max(high - 59, 0), 1, 2, 4)[kind]
        number = int.from_bytes(packed[position + 1 : position + 1 + width], "little")
        position += 1 + width
        if kind == 0:
            length = (number if width else high) + 1
            out += packed[position : position + length]
            position += length
            continue
        length, back = (
            ((high & 7) + 4, high >> 3 << 8 | number) if kind == 1 else (high + 1, number)
        )
        if not 0 < back <= len(out):
            break
        start = len(out) - back
        out += (out[start : start + length] * (length // back + 1))[:length]
    if len(out) != size:
        raise FormatError("a compressed block is damaged")
    return bytes(out)
