"""gpt-oss's MXFP4 experts: float4 in blocks of 32, each with a power of two as its scale."""

from typing import Any

from graftd_daemon.encodings.codes import float4_values, powers_of_two
from graftd_daemon.encodings.matrix import Matrix, Rows


class Mxfp4Experts(Matrix, frozen=True, tag="Mxfp4Experts"):
    """The parts are blocks, [experts, outputs, inputs / 32, 16], and their scales.

    The values are [experts, inputs, outputs], as the model holds them when it is not quantized.
    """

    def rows(self, rows: Rows) -> Any:
        blocks, scales = rows.parts[:2]
        pairs = float4_values(rows.stored(blocks, rows.width, height=2, across=2))
        values = pairs.reshape(-1, rows.width, 2).swapaxes(1, 2).reshape(-1, rows.width)
        grid = powers_of_two(rows.stored(scales, rows.width, height=32, across=1))
        return rows.own(values, 2) * rows.repeated(grid, 32)
