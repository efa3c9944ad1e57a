"""compressed-tensors' `pack-quantized`: integers of 1 to 8 bits, packed along each row."""

from typing import Any

from graftd_daemon.encodings.codes import unpacked
from graftd_daemon.encodings.matrix import Rows
from graftd_daemon.encodings.scaled import Scaled


class PackedIntegers(Scaled, frozen=True, tag="PackedIntegers"):
    """Codes are stored without sign. So are int32 zero points, packed down each column."""

    bits: int = 4

    def _signed(self, words: Any, count: int) -> Any:
        return (unpacked(words, self.bits, count) - (1 << self.bits - 1)).view("int8")

    def codes(self, rows: Rows) -> Any:
        return self._signed(rows.stored(rows.parts[0], rows.parts[0].shape[-1]), rows.width)

    def zeros(self, rows: Rows) -> Any:
        part = rows.parts[2 + self.extras.index("zeros")]
        if part.dtype != "int32":
            return super().zeros(rows)
        # 32 rows fill `bits` words, so that is where unpacking can start.
        low, high = rows.start // 32, -(-rows.stop // 32)
        words = rows.lines(part, low * self.bits, min(high * self.bits, part.shape[-2]))
        return rows.own(self._signed(words.T, rows.stop - low * 32).T, 32)
