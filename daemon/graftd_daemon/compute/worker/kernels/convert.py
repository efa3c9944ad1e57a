"""Conversions between types, by torch itself so that the bits are the same as a script's."""

from typing import Any

import torch

from graftd_daemon.compute.worker.kernels.operands import dtype_named, operand


def _range(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -torch.finfo(dtype).max, torch.finfo(dtype).max
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def cast(buffer: torch.Tensor, place: list[Any], source: str, target: str, at: int) -> int:
    """Write the converted elements to the buffer. Returns how many overflowed."""
    values, dtype = operand(buffer, place, source), dtype_named(target)
    result = buffer[at : at + values.numel() * dtype.itemsize].view(dtype)
    result.copy_(values if values.is_cpu else values.to(dtype))
    if torch.bool in (dtype, values.dtype) or dtype.is_complex or values.is_complex():
        return 0
    (least, most), (own_least, own_most) = _range(dtype), _range(values.dtype)
    is_rounded = values.is_floating_point() and not dtype.is_floating_point
    if least <= own_least and own_most <= most and not is_rounded:
        return 0
    is_native = values.is_floating_point() and values.itemsize > 1
    values = values if is_native else values.double()
    low, high = torch.aminmax(values)
    if least <= float(low) and float(high) <= most:
        return 0
    wide = values.double().cpu()
    if not dtype.is_floating_point:  # NaN fails both comparisons, and has no integer either
        return int((~((wide.trunc() >= least) & (wide < float(most + 1)))).sum())
    # Some float8 types saturate instead of reaching infinity. Rounding down to the limit is fine.
    made = result.double()
    lost = ~made.isfinite() | (wide.abs() > most * (1 + torch.finfo(dtype).eps))
    return int((lost & ~wide.isnan() & (made != wide)).sum())
