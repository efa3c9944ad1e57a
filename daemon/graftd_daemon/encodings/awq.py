"""AWQ's GEMM layout: 4-bit integers, stored transposed, with eight outputs to a word."""

from typing import Any

from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.encodings.matrix import Matrix, Rows, rescaled

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # a word has its even outputs first


def _outputs(rows: Rows, part: Tensor) -> Any:
    import numpy as np

    words = rows.stored(part, part.shape[0], height=8, across=1)
    codes = words[:, None, :] >> np.array(_SHIFTS, np.int32)[:, None]
    codes &= 15
    return rows.own(codes.reshape(-1, part.shape[0]), 8)


class Awq(Matrix, frozen=True, tag="Awq"):
    """The parts are qweight, scales and qzeros."""

    group_size: int

    def rows(self, rows: Rows) -> Any:
        qweight, scales, qzeros = rows.parts[:3]
        grid = rows.stored(scales, scales.shape[0], across=1)
        return rescaled(_outputs(rows, qweight), grid, _outputs(rows, qzeros), self.group_size)
