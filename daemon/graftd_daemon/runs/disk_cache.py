"""Results that outlast the daemon: one small file each, under a limit on their total size.

A key names the versions of the files that the result came from, so nothing is ever invalidated.
The cache is only a help: if it cannot be read or written, the result is computed again.
"""

import contextlib
import hashlib
import os
import zlib
from typing import TypeVar

import msgspec

import graftd_protocol
from graftd_protocol import locations
from graftd_protocol.units import parse_size

_DEFAULT_SIZE = "100MB"
_BLOCK_BYTES = 4096

Kept = TypeVar("Kept")


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _folder() -> str:
    return os.path.join(locations.state_folder(), "cache")


def _path(key: tuple[object, ...]) -> str:
    return os.path.join(_folder(), digest(graftd_protocol.__version__, *key))


def has(key: tuple[object, ...]) -> bool:
    return os.path.exists(_path(key))


def get(key: tuple[object, ...], kind: type[Kept]) -> Kept | None:
    try:
        with open(_path(key), "rb") as file:
            # zlib's checksum also shows an entry that is damaged or half written.
            found = msgspec.msgpack.decode(zlib.decompress(file.read()), type=kind)
            os.utime(file.fileno())
            return found
    except (OSError, zlib.error, msgspec.DecodeError):
        return None


def put(key: tuple[object, ...], result: object) -> None:
    with contextlib.suppress(OSError, UnicodeError):
        body = zlib.compress(msgspec.msgpack.encode(result), 1)
        os.makedirs(_folder(), 0o700, exist_ok=True)
        with open(_path(key), "wb") as file:
            file.write(body)


def trim() -> None:
    """Remove the results that were used longest ago, until the rest are within the limit."""
    room = parse_size(os.environ.get("GRAFTD_CACHE_SIZE") or _DEFAULT_SIZE)
    with contextlib.suppress(OSError):
        entries = [(entry.path, entry.stat()) for entry in os.scandir(_folder())]
        for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
            room -= status.st_size + -status.st_size % _BLOCK_BYTES
            if room < 0:
                os.unlink(path)
