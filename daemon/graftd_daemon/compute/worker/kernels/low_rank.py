"""A low-rank product added to a tile of a matrix."""

from typing import Any

import torch

from graftd_daemon.compute.worker.kernels.operands import operands


def update(
    buffer: torch.Tensor, places: list[Any], types: list[str], rank: int, scale: float
) -> None:
    """As PEFT merges: the product in float32 or wider, and one rounding after the sum."""
    base, left, right = operands(buffer, places, types)
    wide = torch.float64 if base.dtype == torch.float64 else torch.float32
    delta = (left.to(wide).view(-1, rank) @ right.to(wide).view(rank, -1)).mul_(scale)
    buffer[: base.nbytes].view(base.dtype).copy_(delta.view(-1).add_(base.to(wide)))
