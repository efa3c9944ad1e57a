"""An append-only file of checksummed frames, each on the disk before its edit is acknowledged.

"graftd-journal" NUL version(1 byte)
then for each frame: length(8 bytes) CRC-32(4 bytes) msgpack body
"""

import os
import struct
from typing import Any

import msgspec
from zlib_ng import zlib_ng

from graftd_daemon.storage import system
from graftd_daemon.storage.output import Output
from graftd_protocol.errors import FormatError, VersionError

VERSION = 2
_MAGIC = b"graftd-journal\0"
_FRAME = struct.Struct("<QI")


def _frame(body: object) -> bytes:
    packed = msgspec.msgpack.encode(body)
    return _FRAME.pack(len(packed), zlib_ng.crc32(packed)) + packed


def create(path: str, *frames: object) -> None:
    output = Output(os.path.dirname(path), 0o600)
    try:
        output.write(_MAGIC + bytes([VERSION]) + b"".join(map(_frame, frames)))
        output.finish()
        output.replace(path)
    finally:
        output.close()


def append(path: str, body: object) -> None:
    view = memoryview(_frame(body))
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    length = os.fstat(descriptor).st_size
    try:
        while len(view):
            view = view[os.write(descriptor, view) :]
        system.sync_file(descriptor)
    except OSError:
        os.ftruncate(descriptor, length)  # a torn frame would hide every later one
        raise
    finally:
        os.close(descriptor)


def read(path: str) -> tuple[list[Any], int, int]:
    """The whole frames, where they end, and how many bytes follow that are not a frame."""
    with open(path, "rb") as file:
        content = memoryview(file.read())
    position = len(_MAGIC) + 1
    if len(content) < position or content[: len(_MAGIC)] != _MAGIC:
        raise FormatError("it does not start like a journal")
    if content[len(_MAGIC)] > VERSION:
        raise VersionError(f"{path} holds edits made with a newer graftd; upgrade to open them")
    frames = []
    while position + _FRAME.size <= len(content):
        length, checksum = _FRAME.unpack_from(content, position)
        body = content[position + _FRAME.size :][:length]
        if not length or len(body) < length or zlib_ng.crc32(body) != checksum:
            break
        frames.append(msgspec.msgpack.decode(body))
        position += _FRAME.size + length
    return frames, position, len(content) - position
