"""Version 1 of the journal's file, read and written without the daemon's code."""

import os
import struct
import zlib

import msgpack

_START = b"graftd-journal\0\1"
_FRAME = struct.Struct("<QI")


def read(content):
    assert content.startswith(_START)
    position, frames = len(_START), []
    while position < len(content):
        length, _ = _FRAME.unpack_from(content, position)
        position += _FRAME.size + length
        frames.append(msgpack.unpackb(content[position - length : position]))
    return frames


def relocated(content, old, new):
    """The journal as it would be had the checkpoints been in the folder `new`."""

    def moved(value):
        if isinstance(value, str):
            return value.replace(old, new)
        if isinstance(value, bytes):
            return value.replace(os.fsencode(old), os.fsencode(new))
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        return list(map(moved, value)) if isinstance(value, list) else value

    bodies = [msgpack.packb(moved(frame)) for frame in read(content)]
    return _START + b"".join(_FRAME.pack(len(body), zlib.crc32(body)) + body for body in bodies)


def classes(content):
    """The names of the `Stored` classes that it holds."""
    encoded = (frame["records"][0] for frame in read(content)[1:] if "records" in frame)
    return {name for records in encoded for name, _ in records if name}
