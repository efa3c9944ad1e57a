"""A low-rank product added to a tile of a matrix."""

from typing import Any

import torch

from graftd_daemon.compute.worker.kernels.operands import operands


def update(
    buffer: torch.Tensor,
    places: list[Any],
    types: list[str],
    rank: int,
    scale: float,
    squares_along: int | None = None,
    gains: list[list[float]] | None = None,
) -> list[float] | None:
    """As PEFT merges: the product in float32 or wider, and one rounding after the sum.

    With `squares_along`, return the result's sums of squares along that axis, and write nothing.
    `gains` is a row or a column to multiply the result by.
    """
    base, left, right = operands(buffer, places, types)
    wide = torch.float64 if base.dtype == torch.float64 else torch.float32
    total = (left.to(wide).view(-1, rank) @ right.to(wide).view(rank, -1)).mul_(scale)
    total.view(-1).add_(base.to(wide))
    if squares_along is not None:
        return total.square_().sum(squares_along).tolist()
    if gains is not None:
        total.mul_(total.new_tensor(gains))
    buffer[: base.nbytes].view(base.dtype).copy_(total.view(-1))
    return None
