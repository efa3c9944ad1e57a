"""bitsandbytes: int8 with a scale for each row, and NF4 or FP4 in blocks that ignore the rows."""

from typing import Any

from graftd_daemon.encodings.codes import as_floats, looked_up_pairs
from graftd_daemon.encodings.matrix import Matrix, Rows, rescaled


class BnbInt8(Matrix, frozen=True, tag="BnbInt8"):
    """The parts are the codes and SCB, which is each row's largest magnitude."""

    def rows(self, rows: Rows) -> Any:
        codes, largest = rows.stored(rows.parts[0], rows.width), rows.stored(rows.parts[1], 1)
        values = rescaled(codes, largest, None, rows.width)
        values *= 1 / 127
        return values


class Bnb4Bit(Matrix, frozen=True, tag="Bnb4Bit"):
    """The parts are the codes, absmax and quant_map.

    With double quantization absmax is codes too, and nested_absmax and nested_quant_map follow.
    """

    block: int
    nested_block: int = 0
    nested_offset: float = 0.0

    def _scales(self, rows: Rows, low: int, high: int) -> Any:
        import numpy as np

        scales = rows.flat(rows.parts[1], low, high - low)
        if not self.nested_block:
            return as_floats(scales)
        outer = np.arange(low, high) // self.nested_block
        largest = rows.flat(rows.parts[3], int(outer[0]), int(outer[-1] - outer[0]) + 1)
        return rows.flat(rows.parts[4])[scales] * largest[outer - outer[0]] + self.nested_offset

    def rows(self, rows: Rows) -> Any:
        first, stop = rows.first, rows.first + (rows.stop - rows.start) * rows.width
        low, high = first // self.block, -(-stop // self.block)
        start = low * self.block
        packed = rows.raw(rows.parts[0], start // 2, -(-(stop - start) // 2))
        values = looked_up_pairs(packed, rows.flat(rows.parts[2]), high_first=True)
        values = rescaled(values[None], self._scales(rows, low, high)[None], None, self.block)
        return values[0, first - start : stop - start]
