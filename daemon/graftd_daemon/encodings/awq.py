"""AWQ's GEMM layout: 4-bit integers, stored transposed, with eight outputs to a word."""

from typing import Any

from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.encodings.codes import integers, unpacked
from graftd_daemon.encodings.matrix import Matrix, Rows

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # a word has its even outputs first


def _outputs(rows: Rows, part: Tensor) -> Any:
    words = rows.stored(part, part.shape[0], height=8, across=1)
    nibbles = unpacked(words, 4, 8 * part.shape[0]).reshape(len(words), -1, 8)
    codes = nibbles.swapaxes(1, 2).take(_PLACES, axis=1)
    return rows.own(codes.reshape(-1, part.shape[0]), 8)


class Awq(Matrix, frozen=True, tag="Awq"):
    """The parts are qweight, scales and qzeros."""

    group_size: int

    def rows(self, rows: Rows) -> Any:
        qweight, scales, qzeros = rows.parts[:3]
        grid = rows.stored(scales, scales.shape[0], across=1)
        codes, zeros = _outputs(rows, qweight), _outputs(rows, qzeros)
        return rows.looked_up(codes, integers(4), grid, zeros, self.group_size)
