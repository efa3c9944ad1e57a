"""TensorFlow's checksums, and data that carries them."""

import google_crc32c

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Wrapper
from graftd_daemon.core.tensor.strings import masked

_PIECE = 256 << 10  # the library takes only bytes, and a copy of this size stays in the cache


class Crc32c(Checksum):
    """A tensor's CRC-32C. Lengths in strings and variants are summed at a fixed width."""

    name = "checksum"

    def __init__(self, expected: int = 0, dtype: str = "", count: int = 0) -> None:
        self._expected = expected
        self._crc = 0
        self._is_variant = dtype == "variant"
        self._lengths_left = count if dtype in ("string", "variant") else 0
        self._length = self._shift = self._plain_left = 0

    def _add(self, chunk: memoryview) -> None:
        for start in range(0, len(chunk), _PIECE):
            self._crc = google_crc32c.extend(self._crc, bytes(chunk[start : start + _PIECE]))

    def update(self, chunk: memoryview) -> None:
        position = 0
        while self._lengths_left and position < len(chunk):
            if self._plain_left:
                plain = chunk[position : position + self._plain_left]
                self._add(plain)
                self._plain_left -= len(plain)
                position += len(plain)
                continue
            byte, position = chunk[position], position + 1
            self._length = (self._length | (byte & 0x7F) << self._shift) & (1 << 64) - 1
            self._shift = min(self._shift + 7, 64)
            if byte < 0x80:
                width = 8 if self._is_variant or self._length >> 32 else 4
                self._crc = google_crc32c.extend(self._crc, self._length.to_bytes(width, "little"))
                self._plain_left = self._length + 4 if self._is_variant else 0
                self._length = self._shift = 0
                self._lengths_left -= 1
        self._add(chunk[position:])

    @property
    def value(self) -> int:
        return masked(self._crc)

    def matches(self, context: ReadContext) -> bool:
        return self.value == self._expected


class BundleBytes(Wrapper, frozen=True, tag="BundleBytes"):
    crc: int
    dtype: str = ""
    count: int = 0

    def checksum(self) -> Checksum:
        return Crc32c(self.crc, self.dtype, self.count)
