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
            try:
                positions, values = _scatter(data.tensor, context)
            except (ValueError, IndexError, ZeroDivisionError) as error:
                raise FormatError(f"a sparse tensor's indices are damaged: {error}") from None
            order = np.argsort(positions, kind="stable")
            data.cache[:] = positions[order], values[order]
        positions, values = data.cache
        target = np.zeros(count, values.dtype)
        low, high = np.searchsorted(positions, (first, first + count))
        np.add.at(target, positions[low:high] - first, values[low:high])
        return target


def _scatter(tensor: Encoded, context: ReadContext) -> tuple["NDArray[Any]", "NDArray[Any]"]:
    import numpy as np

    *indices, values = (whole_part(part, context) for part in tensor.parts)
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
