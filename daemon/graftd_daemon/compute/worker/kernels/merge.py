"""Arithmetic over several tensors. Each kernel writes its result at the start of the buffer."""

from typing import Any

import torch

from graftd_daemon.compute.worker.kernels.operands import operand


def _operands(buffer: torch.Tensor, places: list[Any], types: list[str]) -> list[torch.Tensor]:
    """All on the device where the first one is."""
    found = [operand(buffer, place, dtype) for place, dtype in zip(places, types, strict=True)]
    return [tensor.to(found[0].device) for tensor in found]


def _write(buffer: torch.Tensor, result: torch.Tensor, dtype: torch.dtype) -> None:
    buffer[: result.numel() * dtype.itemsize].view(dtype).copy_(result.view(-1))


def average(
    buffer: torch.Tensor, places: list[Any], types: list[str], weights: list[float]
) -> None:
    """In float64, so that no sum overflows and equal inputs come back unchanged."""
    tensors = _operands(buffer, places, types)
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    (first, weight), *rest = (pair for pair in zip(tensors, weights, strict=True) if pair[1])
    # Inputs that are float64 already have no bits or range to spare.
    is_wide = tensors[0].dtype == wide
    early, late = (sum(weights), 1) if is_wide else (1, sum(weights))
    total = first.to(wide, copy=True).mul_(weight / early)
    for tensor, weight in rest:
        total.add_(tensor.to(wide), alpha=weight / early)
    total.div_(late)
    if is_wide and rest:
        is_equal = torch.stack([tensor.to(wide) == first.to(wide) for tensor, _ in rest]).all(0)
        total = torch.where(is_equal, first, total)
    _write(buffer, total, tensors[0].dtype)


def update(
    buffer: torch.Tensor, places: list[Any], types: list[str], rank: int, scale: float
) -> None:
    """As PEFT merges: the product in float32 or wider, and one rounding after the sum."""
    base, left, right = _operands(buffer, places, types)
    wide = torch.float64 if base.dtype == torch.float64 else torch.float32
    delta = (left.to(wide).view(-1, rank) @ right.to(wide).view(rank, -1)).mul_(scale)
    _write(buffer, delta.view(-1).add_(base.to(wide)), base.dtype)
