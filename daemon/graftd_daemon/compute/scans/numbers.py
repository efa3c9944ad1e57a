"""From a tensor of any dtype to numbers that NumPy is quick with."""

from functools import cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from graftd_daemon.compute.scans.arithmetic import Operand
from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.encoding import decoded
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.encodings import float4

# With its float32 and float64 copies, a chunk of this many elements stays in a core's cache.
CHUNK_ELEMENTS = 1 << 17
# These need no float64 copy. With longer chunks of them, threads trade the GIL less often.
NARROW_CHUNK_ELEMENTS = 4 * CHUNK_ELEMENTS
NARROW = ("bfloat16", "float16", *dtypes.FLOAT8)

_WIDE = ("quantized", "qint32")


def numeric(tensor: AnyTensor, exact: bool = False) -> Tensor | None:
    """A dense tensor with one number to an element, or None if it holds no numbers.

    torch decodes qint32 to float32, where neighbours fall together. `exact` keeps them apart.
    """
    if exact and isinstance(tensor, Encoded) and (tensor.encoding, tensor.dtype) == _WIDE:
        return decoded(tensor, "float64")
    values = decoded(tensor)
    return decoded(float4.unpaired(values)) if values and values.dtype == float4.PAIRS else values


def in_storage_order(tensor: Tensor) -> Tensor:
    """Permute a tensor's axes so that it reads quickly, for work that ignores the order."""
    if len(tensor.shape) < 2 or tensor.strides[-1] == 1:
        return tensor
    strides, shape = zip(*sorted(zip(tensor.strides, tensor.shape, strict=True))[::-1], strict=True)
    return replace(tensor, shape=shape, strides=strides)


def kind_of(dtype: str) -> str:
    if dtype in dtypes.COMPLEX_PARTS:
        return "complex"
    return "float" if dtype in dtypes.FLOATS else "integer"


@cache
def _float8_values(dtype: str) -> Any:
    with np.errstate(all="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtypes.to_numpy(dtype)).astype(np.float32)


class Scratch:
    """One thread's buffers for one operand. Fresh arrays would cost a page fault for every 4 KB."""

    def __init__(self) -> None:
        self._bytes = bytearray(16 * CHUNK_ELEMENTS)
        self.raw = memoryview(self._bytes)
        self._single = np.empty(NARROW_CHUNK_ELEMENTS, np.float32)
        self._double = np.empty(2 * CHUNK_ELEMENTS, np.float64)

    def equals(self, other: "Scratch", nbytes: int) -> bool:
        """Compare the first bytes of two buffers. `startswith` uses memcmp, and `==` does not."""
        return self._bytes.startswith(other.raw[:nbytes])

    def _exact(self, dtype: str, count: int) -> Any:
        # NumPy's own conversions of the 16-bit types are several times slower than shifting bits.
        single = self._single[:count]
        if dtype == "bfloat16":
            bits = single.view(np.uint32)
            bits[:] = np.frombuffer(self.raw, np.uint16, count)
            bits <<= 16
            return single
        if dtype == "float16":
            halves, signed = np.frombuffer(self.raw, np.int16, count), single.view(np.int32)
            if halves.max() >= 0x7C00 or halves.view(np.uint16).max() >= 0xFC00:  # Inf or NaN
                return halves.view(np.float16).astype(np.float32)
            signed[:] = halves
            signed <<= 13
            signed &= ~0x70000000
            single *= np.float32(2.0**112)
            return single
        if dtype in dtypes.FLOAT8:
            codes = np.frombuffer(self.raw, np.uint8, count)
            return _float8_values(dtype).take(codes, out=single, mode="wrap")
        if dtype == "complex32":
            parts = np.frombuffer(self.raw, np.float16, 2 * count)
            return parts.astype(np.float32).view(np.complex64)
        return np.frombuffer(
            self.raw, dtypes.to_numpy("uint8" if dtype == "bool" else dtype), count
        )

    def unordered(self, dtype: str, count: int) -> Any:
        """The elements of a type in `NARROW` as float32, in any order."""
        if dtype != "bfloat16" or count % 2:
            return self._exact(dtype, count)
        pairs, bits = np.frombuffer(self.raw, np.uint32, count // 2), self._single.view(np.uint32)
        np.left_shift(pairs, 16, out=bits[: count // 2])
        np.bitwise_and(pairs, 0xFFFF0000, out=bits[count // 2 : count])
        return self._single[:count]

    def operand(self, dtype: str, count: int, rows: int = 1) -> Operand:
        """Convert the first `count` elements of `raw` to numbers."""
        exact, kind = self._exact(dtype, count), kind_of(dtype)
        wide = (self._double.view(np.complex128) if kind == "complex" else self._double)[:count]
        wide[:] = exact
        return Operand(exact.reshape(rows, -1), wide.reshape(rows, -1), kind)

    def read(self, data: Data, dtype: str, first: int, count: int, context: ReadContext) -> Operand:
        size = dtypes.ITEM_SIZES[dtype]
        data.read_into(first * size, self.raw[: count * size], context)
        return self.operand(dtype, count)
