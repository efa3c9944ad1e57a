"""GPTQ: integers of 2, 3, 4 or 8 bits, stored transposed and packed along the inputs."""

from typing import Any

from graftd_daemon.encodings.codes import checked_groups, integers, unpacked
from graftd_daemon.encodings.matrix import Matrix, Rows


class Gptq(Matrix, frozen=True, tag="Gptq"):
    """The parts are qweight, scales, qzeros and perhaps g_idx."""

    bits: int
    group_size: int
    zeros_less_one: bool  # the first format stores them so, and `gptq_v2` as they are
    has_g_idx: bool

    def _zeros(self, rows: Rows) -> Any:
        import numpy as np

        part, bits = rows.parts[2], self.bits
        low = rows.start // 32  # 32 outputs fill `bits` words
        words = rows.flat(part).view(np.uint32).reshape(part.shape)
        words = words[:, low * bits : -(-rows.stop // 32) * bits]
        if self.zeros_less_one and bits != 3:
            # One was taken from whole words, so a zero point of 0 borrowed from its neighbour.
            words = words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        zeros = unpacked(words, bits, rows.stop - low * 32)
        if self.zeros_less_one and bits == 3:
            zeros = (zeros + 1) & 7
        return rows.own(zeros.T, 32)

    def rows(self, rows: Rows) -> Any:
        import numpy as np

        qweight, scales = rows.parts[:2]
        count, groups = scales.shape[0], self.group_size
        if self.has_g_idx:
            given = rows.flat(rows.parts[3])
            if not np.array_equal(given, np.arange(rows.width) // groups):
                groups = checked_groups(given, count)
        codes = unpacked(rows.stored(qweight, qweight.shape[0], across=1), self.bits, rows.width)
        grid = rows.stored(scales, count, across=1)
        return rows.looked_up(codes, integers(self.bits), grid, self._zeros(rows), groups)
