"""compressed-tensors' `pack-quantized`: integers of 1 to 8 bits, packed along each row."""

from typing import Any

from graftd_daemon.encodings.codes import integers, unpacked
from graftd_daemon.encodings.matrix import Rows
from graftd_daemon.encodings.scaled import Scaled


class PackedIntegers(Scaled, frozen=True, tag="PackedIntegers"):
    """Codes are stored without sign. So are int32 zero points, packed down each column."""

    bits: int = 4

    def _levels(self) -> Any:
        return integers(self.bits) - (1 << self.bits - 1)

    def codes(self, rows: Rows) -> tuple[Any, Any]:
        words = rows.stored(rows.parts[0], rows.parts[0].shape[-1])
        return unpacked(words, self.bits, rows.width), self._levels()

    def zeros(self, rows: Rows) -> Any:
        part = rows.parts[2 + self.extras.index("zeros")]
        if part.dtype != "int32":
            return super().zeros(rows)
        # 32 rows fill `bits` words, so that is where unpacking can start.
        low, high = rows.start // 32, -(-rows.stop // 32)
        words = rows.lines(part, low * self.bits, min(high * self.bits, part.shape[-2]))
        return self._levels()[rows.own(unpacked(words.T, self.bits, rows.stop - low * 32).T, 32)]
