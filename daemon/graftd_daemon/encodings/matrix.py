"""What the schemes for quantized weights share: each decodes a few rows of a matrix at a time."""

from math import prod
from typing import Any

from msgspec.structs import replace

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.encoding import Decoded, Encoding
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.encodings.codes import as_floats

Block = tuple[int, int]  # the rows and the columns that share a scale

_VALUES_AT_ONCE = 1 << 19
_LOOKUPS_AT_ONCE = 1 << 16
_WINDOW_BYTES = 8 << 20


class Rows:
    """Some rows of one matrix of a weight, which reads the stored numbers that go with them."""

    def __init__(
        self, data: Decoded, matrix: int, start: int, stop: int, context: ReadContext
    ) -> None:
        self.parts = data.tensor.parts
        self.height, self.width = _size(data.tensor)
        self.first = (matrix * self.height + start) * self.width  # among all the values
        self.start, self.stop = start, stop
        self._dtype = dtypes.to_numpy(data.dtype)
        self._matrices = prod(data.tensor.shape[:-2])
        self._matrix, self._context = matrix, context

    def raw(self, part: Tensor, offset: int, nbytes: int) -> Any:
        """A run of a part's bytes."""
        import numpy as np

        out = np.empty(nbytes, np.uint8)
        readable(part, self._context).read_into(offset, out.data, self._context)
        return out

    def flat(self, part: Tensor, first: int = 0, count: int | None = None) -> Any:
        """A run of a part's elements, or all of them."""
        size = dtypes.ITEM_SIZES[part.dtype]
        return _array(self.raw(part, first * size, (count or part.count) * size), part.dtype)

    def lines(self, part: Tensor, low: int, high: int) -> Any:
        """Some rows of a part's own matrix."""
        width = part.shape[-1]
        first = self._matrix * (part.count // self._matrices) + low * width
        return self.flat(part, first, (high - low) * width).reshape(-1, width)

    def stored(self, part: Tensor, width: int, height: int = 1, across: int = 0) -> Any:
        """The rows of a part that cover these, where each covers `height` and is `width` long.

        With `across`, the part is stored transposed, and that many of its axes make up a column.
        """
        low, high = self.start // height, -(-self.stop // height)
        first = self._matrix * (part.count // self._matrices) + low * width
        count = (high - low) * width
        if not across:
            return self.flat(part, first, count).reshape(-1, width)
        size, source = dtypes.ITEM_SIZES[part.dtype], self._transposed(part, across)
        window = self._context.recall(source, first * size, count * size)
        if window is None:  # each read of a transpose is a pass over the part, so read far ahead
            ahead = min(max(_WINDOW_BYTES, count * size), source.nbytes - first * size)
            window = self._context.keep(source, first * size, ahead)
        return _array(window[: count * size], part.dtype).reshape(-1, width)

    def own(self, covering: Any, height: int) -> Any:
        """Cut these rows out of rows that were unpacked, `height` from each stored one."""
        return covering[self.start % height :][: self.stop - self.start]

    def repeated(self, covering: Any, height: int) -> Any:
        """Spread rows that each cover `height` of these, so that they broadcast against them."""
        import numpy as np

        if height == 1 or len(covering) == 1:
            return covering
        return covering[np.arange(self.start, self.stop) // height - self.start // height]

    def grid(self, part: Tensor, block: Block) -> Any:
        """A part with one number for each block, as float32 with a row for each of these."""
        if part.count == 1:
            return as_floats(self.flat(part)).reshape(1, 1)
        height, length = block
        return self.repeated(as_floats(self.stored(part, -(-self.width // length), height)), height)

    def looked_up(self, codes: Any, levels: Any, scales: Any, zeros: Any, groups: Any) -> Any:
        """Return `rescaled(levels[codes], ...)`, perhaps already in the dtype that is wanted.

        Rounding to 16 bits is the slowest step. So where blocks have more values than there are
        levels, each block's levels are scaled and rounded once, and its values are looked up.
        """
        import numpy as np

        count = len(levels)
        if 2 * count * scales.size > codes.size or (zeros is not None and len(zeros) > len(scales)):
            return rescaled(levels.take(codes, mode="wrap"), scales, zeros, groups)
        tables = levels if zeros is None else levels - np.asarray(zeros, np.float32)[..., None]
        tables = tables * np.asarray(scales, np.float32)[..., None]
        tables = tables.astype(self._dtype).reshape(len(scales), -1)
        if isinstance(groups, int):
            groups = np.arange(self.width) // groups
        step = min(max(_LOOKUPS_AT_ONCE // self.width, 1), len(codes))
        starts = groups.astype(np.intp)[None] * count
        if len(tables) > 1:
            starts = starts + np.arange(step)[:, None] * tables.shape[1]
        starts = starts.astype(np.min_scalar_type(starts.max() + count))  # narrow sums are faster
        values = np.empty(codes.shape, self._dtype)
        for row in range(0, len(codes), step):
            some = codes[row : row + step]
            table = tables[row:] if len(tables) > 1 else tables
            table.take(some + starts[: len(some)], out=values[row : row + step], mode="wrap")
        return values

    def _transposed(self, part: Tensor, across: int) -> Data:
        made = self._context.for_thread(_Transposes)  # a window is kept under one object
        if part not in made:
            axis = len(part.shape) - across - 1
            order = [*range(axis), *range(axis + 1, len(part.shape)), axis]
            shape, strides = (tuple(of[i] for i in order) for of in (part.shape, part.strides))
            made[part] = readable(replace(part, shape=shape, strides=strides), self._context)
        return made[part]


class _Transposes(dict[Tensor, Data]):
    pass


def _array(raw: memoryview, dtype: str) -> Any:
    import numpy as np

    return np.frombuffer(raw, dtypes.to_numpy(dtype))


class Matrix(Encoding, frozen=True, tag="Matrix"):
    """A scheme for a matrix, or for a stack of them such as a layer's experts."""

    stands_for_values = True

    def rows(self, rows: Rows) -> Any:
        """Return the values of some rows."""
        raise NotImplementedError

    def band(self) -> int:
        """How many rows share their scales."""
        return 1

    def decode_into(self, data: Decoded, first: int, target: Any, context: ReadContext) -> None:
        height, width = _size(data.tensor)
        step = 1 << max((_VALUES_AT_ONCE // width).bit_length() - 1, 0)  # as blocks' heights are
        if (band := self.band()) > 1 and band * width >= _LOOKUPS_AT_ONCE:
            step = min(step, band)  # one row of scales then makes one table
        while len(target):
            row, skip = divmod(first, width)
            matrix, start = divmod(row, height)
            stop = min(
                start - start % step + step, start - (-(skip + len(target)) // width), height
            )
            values = self.rows(Rows(data, matrix, start, stop, context)).reshape(-1)
            values = values[skip : skip + len(target)]
            target[: len(values)] = values
            target, first = target[len(values) :], first + len(values)


def _size(tensor: Encoded) -> tuple[int, int]:
    height, width = (1, *tensor.shape)[-2:]
    return height, width


def rescaled(codes: Any, scales: Any, zeros: Any, groups: Any) -> Any:
    """Return `(codes - zeros) * scales`, where `zeros` may be None. Float32 codes are overwritten.

    `groups` is how many columns share a scale, or an array of the scale that each column takes.
    """
    import numpy as np

    values = np.ascontiguousarray(codes, np.float32)
    for operation, grid in ((np.subtract, zeros), (np.multiply, scales)):
        if grid is None:
            continue
        grid = np.asarray(grid, np.float32)
        if not isinstance(groups, int):
            operation(values, grid.take(groups, axis=1), out=values)
        elif grid.shape[1] == 1:
            operation(values, grid, out=values)
        else:
            operation(values, grid.repeat(groups, axis=1)[:, : values.shape[1]], out=values)
    return values
