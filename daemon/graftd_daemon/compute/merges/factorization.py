"""The best approximation of a matrix at a given rank, by a randomized SVD."""

from typing import Any, NamedTuple

from graftd_daemon.core import progress

_SPARE_DIRECTIONS = 16
_PASSES = 6  # a fine-tune's singular values fall slowly, so the usual 2 would lose some


class Factors(NamedTuple):
    left: Any
    right: Any
    captured: float  # the sum of the squares of `left @ right`


def factorize(matrix: Any, rank: int) -> Factors:
    """Split a float32 array evenly in two. Past the matrix's own rank, the factors are zero."""
    import numpy as np

    width = min(2 * rank + _SPARE_DIRECTIONS, *matrix.shape)
    directions = np.random.default_rng(0).standard_normal((matrix.shape[1], width), np.float32)
    basis = np.linalg.qr(matrix @ directions)[0]
    for _ in range(_PASSES if width < min(matrix.shape) else 0):
        progress.current().advance()
        across = matrix.T @ basis
        across /= np.abs(across).max()  # the square of a small difference could underflow
        basis = np.linalg.qr(matrix @ across)[0]
    u, values, v = np.linalg.svd(basis.T @ matrix, full_matrices=False)
    roots = np.sqrt(values[:rank])
    left, right = basis @ u[:, :rank] * roots, roots[:, None] * v[:rank]
    spare = (0, rank - len(roots))
    captured = float(np.square(values[:rank], dtype=float).sum())
    return Factors(np.pad(left, ((0, 0), spare)), np.pad(right, (spare, (0, 0))), captured)
