"""Reductions over tensors that are resident on a device."""

from typing import Any

import torch

from graftd_daemon.compute.scans.arithmetic import REDUCTIONS, Figures, Operand, Row
from graftd_daemon.compute.worker.kernels.operands import operand


def _stacked(buffer: torch.Tensor, places: list[Any], dtype: str, device: torch.device) -> Operand:
    name = "uint8" if dtype == "bool" else dtype
    raw = torch.stack([operand(buffer, place, "uint8").to(device) for place in places])
    exact = raw.view(getattr(torch, name))
    if exact.is_complex():
        return Operand(exact, exact.to(torch.complex128), "complex")
    return Operand(exact, exact.double(), "float" if exact.is_floating_point() else "integer")


def reduce(
    buffer: torch.Tensor,
    name: Figures,
    places: list[list[Any]],
    types: list[str],
    params: dict[str, Any],
) -> list[Row]:
    """`places` holds a place for each row of each operand."""
    device = operand(buffer, places[0][0], "uint8").device
    sides = zip(places, types, strict=True)
    return REDUCTIONS[name](torch, *(_stacked(buffer, *side, device) for side in sides), **params)
