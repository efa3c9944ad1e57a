"""torch's sparse layouts: COO, CSR, CSC, BSR and BSC."""

from math import prod
from typing import TYPE_CHECKING, Any

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.encoding import Decoded, Encoding, whole_part
from graftd_daemon.core.tensor.tensor import Encoded
from graftd_protocol.errors import FormatError

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Sparse(Encoding, frozen=True, tag="Sparse"):
    """The parts are the indices, then the values. The first read sorts them all by position."""

    def dtype_of(self, tensor: Encoded) -> str | None:
        return tensor.dtype

    def decode(self, data: Decoded, first: int, count: int, context: ReadContext) -> Any:
        import numpy as np

        if not data.cache:
            cells, inner = stored_cells(data.tensor, context)
            positions = (np.reshape(cells, (-1, 1)) * inner + np.arange(inner)).ravel()
            values = whole_part(data.tensor.parts[-1], context).ravel()
            order = np.argsort(positions, kind="stable")
            data.cache[:] = positions[order], values[order]
        positions, values = data.cache
        target = np.zeros(count, values.dtype)
        low, high = np.searchsorted(positions, (first, first + count))
        np.add.at(target, positions[low:high] - first, values[low:high])
        return target


def stored_cells(tensor: Encoded, context: ReadContext) -> tuple["NDArray[Any]", int]:
    """The cells that the indices name, and the values in each. Damaged indices are an error."""
    try:
        return _cells(tensor, context)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise FormatError(f"a sparse tensor's indices are damaged: {error}") from None


def _cells(tensor: Encoded, context: ReadContext) -> tuple["NDArray[Any]", int]:
    import numpy as np

    indices = [whole_part(part, context) for part in tensor.parts[:-1]]
    values, shape = tensor.parts[-1], tensor.shape
    if not (values.count or indices[-1].size or indices[0].any()):
        return np.zeros(0, np.int64), 1
    if tensor.encoding == "sparse_coo":
        rank = len(indices[0])
        cells = np.zeros(indices[0].shape[1], np.int64)
        for index, size in zip(indices[0], shape[:rank], strict=True):
            cells = cells * size + _within(index, size)
    else:
        bounds, minor = (index.reshape(prod(index.shape[:-1]), -1) for index in indices)
        rank = indices[0].ndim + 1
        is_rising = (bounds[:, 1:] >= bounds[:, :-1]).all()
        if not is_rising or bounds[:, 0].any() or (bounds[:, -1] != minor.shape[1]).any():
            raise ValueError("its offsets do not rise from 0 to the number of values")
        major = np.stack([np.repeat(np.arange(len(row) - 1), np.diff(row)) for row in bounds])
        rows, columns = (major, minor) if tensor.encoding.endswith("r") else (minor, major)
        height, width = values.shape[rank - 1 : rank + 1] if "_bs" in tensor.encoding else (1, 1)
        if rows.size * height * width > values.count:
            raise ValueError("there are more of them than values")
        rows = _within(rows, shape[rank - 2] // height)
        columns = _within(columns, shape[rank - 1] // width)
        rows = rows[:, :, None, None] * height + np.arange(height)[:, None]
        columns = columns[:, :, None, None] * width + np.arange(width)
        batch = np.arange(len(bounds))[:, None, None, None]
        cells = (batch * shape[rank - 2] + rows) * shape[rank - 1] + columns
    inner = prod(shape[rank:])
    if np.size(cells) * inner != values.count:
        raise ValueError("they do not match its values in number")
    return cells, inner


def _within(index: "NDArray[Any]", size: int) -> "NDArray[Any]":
    if ((index < 0) | (index >= size)).any():
        raise ValueError("one lies outside its shape")
    return index
