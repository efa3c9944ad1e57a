"""Where a kernel's input is: in the channel's buffer, or resident on a device."""

from typing import Any

import torch

from graftd_protocol.errors import DeviceError

# Bytes that `load` has put on a device, by the number that the daemon gave them.
resident: dict[int, torch.Tensor] = {}


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise DeviceError(f"torch {torch.__version__} has no {name}")
    return dtype


def held(number: int) -> torch.Tensor:
    if number not in resident:
        raise DeviceError("the tensor is no longer on its device; try again")
    return resident[number]


def operand(buffer: torch.Tensor, place: list[Any], dtype: str) -> torch.Tensor:
    """A flat tensor on whichever device holds it. `place` is what `blocks.stage` returned."""
    number, start, nbytes = place
    raw = (buffer if number is None else held(number))[start : start + nbytes]
    return raw.view(dtype_named(dtype))


def operands(buffer: torch.Tensor, places: list[Any], types: list[str]) -> list[torch.Tensor]:
    """The operands of a result that may be saved. They are on the CPU, wherever they are kept.

    A GPU's bits differ, through TF32, fused multiplication and the NaNs that its casts make.
    """
    pairs = zip(places, types, strict=True)
    return [operand(buffer, place, dtype).cpu() for place, dtype in pairs]
