"""torch's own quantized tensors, with one scale and zero point or with one for each channel."""

from math import prod
from typing import Any

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.encoding import Decoded, Encoding, whole_part

_PACKED_BITS = {"quint4x2": 4, "quint2x4": 2}


class TorchQuantized(Encoding, frozen=True, tag="TorchQuantized"):
    """The parts are the integers, then any channels' scales and zero points."""

    def decode(self, data: Decoded, first: int, count: int, context: ReadContext) -> Any:
        import numpy as np

        tensor, (stored, *channels) = data.tensor, data.tensor.parts
        positions, source = np.arange(first, first + count), readable(stored, context)
        if bits := _PACKED_BITS.get(tensor.dtype):
            start = first * bits // 8
            raw = source.read(start, count * bits // 8 + 2, context)
            packed = np.frombuffer(raw, np.uint8)[positions * bits // 8 - start]
            integers = packed >> (positions * bits % 8) & (1 << bits) - 1
        else:
            size = dtypes.ITEM_SIZES[stored.dtype]
            integers = np.frombuffer(source.read(first * size, count * size, context), stored.dtype)
        settings: tuple[Any, ...] = tensor.settings[3:]
        if channels:
            axis = settings[0]
            channel = positions // prod(tensor.shape[axis + 1 :]) % tensor.shape[axis]
            scale, zero = (whole_part(part, context)[channel] for part in channels)
        else:
            scale, zero = np.float32(settings[0]), settings[1]
        return (integers.astype(np.float64) - zero) * scale
