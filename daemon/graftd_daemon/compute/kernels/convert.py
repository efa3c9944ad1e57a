"""Conversions between types, by torch itself so that the bits are the same as a script's."""

from typing import Any

import torch

from graftd_daemon.compute.kernels.operands import dtype_named, operand


def cast(buffer: torch.Tensor, place: list[Any], source: str, target: str, at: int) -> int:
    """Write the converted elements to the buffer. Returns how many overflowed."""
    values, dtype = operand(buffer, place, source), dtype_named(target)
    result = buffer[at : at + values.numel() * dtype.itemsize].view(dtype)
    result.copy_(values if values.is_cpu else values.to(dtype))
    if not (dtype.is_floating_point and values.is_floating_point()):
        return 0
    limit = torch.finfo(dtype).max
    if limit >= torch.finfo(values.dtype).max:
        return 0
    values = values.float() if values.itemsize == 1 else values
    low, high = torch.aminmax(values)
    if -limit <= float(low) and float(high) <= limit:
        return 0
    # Some float8 types saturate instead of reaching infinity. Rounding down to the limit is fine.
    size = values.double().abs().cpu()
    lost = ~result.double().isfinite() | (size > limit * (1 + torch.finfo(dtype).eps))
    return int((lost & size.isfinite()).sum())
