"""The dense values of sparse and quantized tensors, computed a range at a time."""

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.data import Elementwise
from graftd_daemon.core.tensor.elements import readable, to_array
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor, dense
from graftd_daemon.encodings import ggml
from graftd_protocol.errors import FormatError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PACKING = {"quint4x2": 4, "quint2x4": 2}
_MOST_REPEATED_BYTES = 64 << 20


def _whole(part: Tensor) -> "NDArray[Any]":
    """With a stride of 0, a few stored bytes can claim any size."""
    if part.nbytes > max(part.storage.data.nbytes, _MOST_REPEATED_BYTES):
        raise FormatError(
            f"a sparse or quantized tensor has a part of shape {list(part.shape)}, "
            f"far larger than its {part.storage.data.nbytes:,} stored bytes"
        )
    return to_array(part)


class Dequantized(Elementwise, frozen=True):
    tensor: Encoded
    dtype: str = "float32"

    def element_size(self) -> int:
        return dtypes.ITEM_SIZES[self.dtype]

    def read_elements(self, first: int, out: memoryview) -> None:
        import numpy as np

        tensor, (stored, *channels) = self.tensor, self.tensor.parts
        positions = np.arange(first, first + len(out) // self.element_size())
        settings: tuple[Any, ...] = tensor.settings[3:]
        if bits := _PACKING.get(tensor.dtype):
            packed = to_array(stored)[positions * bits // 8]
            integers = packed >> (positions * bits % 8) & (1 << bits) - 1
        else:
            size = dtypes.ITEM_SIZES[stored.dtype]
            raw = readable(stored).read(first * size, len(positions) * size)
            integers = np.frombuffer(raw, stored.dtype)
        if channels:
            axis = settings[0]
            channel = positions // prod(tensor.shape[axis + 1 :]) % tensor.shape[axis]
            scale, zero = (_whole(part)[channel] for part in channels)
        else:
            scale, zero = np.float32(settings[0]), settings[1]
        np.frombuffer(out, self.dtype)[:] = (integers.astype(np.float64) - zero) * scale


class Densified(Elementwise, frozen=True):
    tensor: Encoded
    cache: list[Any]  # the stored values and their flat positions, found by the first read

    def element_size(self) -> int:
        return dtypes.ITEM_SIZES[self.tensor.dtype]

    def read_elements(self, first: int, out: memoryview) -> None:
        import numpy as np

        if not self.cache:
            try:
                positions, values = _scatter(self.tensor)
            except (ValueError, IndexError, ZeroDivisionError) as error:
                raise FormatError(f"a sparse tensor's indices are damaged: {error}") from None
            order = np.argsort(positions, kind="stable")
            self.cache[:] = positions[order], values[order]
        positions, values = self.cache
        target = np.frombuffer(out, values.dtype)
        target[:] = 0
        low, high = np.searchsorted(positions, (first, first + len(target)))
        np.add.at(target, positions[low:high] - first, values[low:high])


def _scatter(tensor: Encoded) -> tuple["NDArray[Any]", "NDArray[Any]"]:
    import numpy as np

    *indices, values = map(_whole, tensor.parts)
    shape = tensor.shape
    if not (values.size or indices[-1].size or indices[0].any()):
        return np.zeros(0, np.int64), values.ravel()
    if tensor.encoding == "sparse_coo":
        rank = len(indices[0])
        cells = np.ravel_multi_index(tuple(indices[0]), shape[:rank])
    else:
        bounds, minor = (index.reshape(prod(index.shape[:-1]), -1) for index in indices)
        rank = indices[0].ndim + 1
        is_rising = (bounds[:, 1:] >= bounds[:, :-1]).all()
        if not is_rising or bounds[:, 0].any() or (bounds[:, -1] != minor.shape[1]).any():
            raise ValueError("its offsets do not rise from 0 to the number of values")
        major = np.stack([np.repeat(np.arange(len(row) - 1), np.diff(row)) for row in bounds])
        rows, columns = (major, minor) if tensor.encoding.endswith("r") else (minor, major)
        height, width = values.shape[rank - 1 : rank + 1] if "_bs" in tensor.encoding else (1, 1)
        if rows.size * height * width > values.size:
            raise ValueError("there are more of them than values")
        for index, size in ((rows, shape[rank - 2] // height), (columns, shape[rank - 1] // width)):
            if index.min() < 0 or index.max() >= size:
                raise ValueError("one lies outside its shape")
        rows = rows[:, :, None, None] * height + np.arange(height)[:, None]
        columns = columns[:, :, None, None] * width + np.arange(width)
        batch = np.arange(len(bounds))[:, None, None, None]
        cells = (batch * shape[rank - 2] + rows) * shape[rank - 1] + columns
    inner = prod(shape[rank:])
    if np.size(cells) * inner != values.size:
        raise ValueError("they do not match its values in number")
    return (np.reshape(cells, (-1, 1)) * inner + np.arange(inner)).ravel(), values.ravel()


def dequantized(tensor: Encoded, dtype: str = "float32") -> Tensor:
    nbytes = tensor.count * dtypes.ITEM_SIZES[dtype]
    return dense(Dequantized(nbytes, tensor, dtype), dtype, tensor.shape, tensor.device)


def _densified(tensor: Encoded) -> Tensor:
    nbytes = tensor.count * dtypes.ITEM_SIZES[tensor.dtype]
    return dense(Densified(nbytes, tensor, []), tensor.dtype, tensor.shape, tensor.device)


DECODERS: dict[str, Callable[[Encoded], Tensor | None]] = {
    ggml.ENCODING: ggml.decode,
    "quantized": dequantized,
    **{f"sparse_{layout}": _densified for layout in ("coo", "csr", "csc", "bsr", "bsc")},
}


def decoded(tensor: AnyTensor) -> Tensor | None:
    """A tensor's values as a dense tensor, or None if it has none that are numbers."""
    if isinstance(tensor, Tensor):
        return tensor
    decoder = DECODERS.get(tensor.encoding)
    return decoder(tensor) if decoder else None
