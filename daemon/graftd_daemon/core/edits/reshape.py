"""The changes that give a tensor another shape."""

from collections.abc import Sequence
from math import prod

from msgspec.structs import replace

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.edits.change import Rewrite
from graftd_daemon.core.edits.literals import encode
from graftd_daemon.core.limits import MAX_RANK, MAX_TENSOR_BYTES
from graftd_daemon.core.tensor import geometry
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Repeated
from graftd_daemon.core.tensor.derived import (
    axis_of,
    concatenated,
    derived,
    packed,
    pieces_of,
    require_dense,
    unpacked,
    with_size,
)
from graftd_daemon.core.tensor.elements import contents, readable
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_ELEMENTS_AT_ONCE = 1 << 19


class Shaping(Rewrite, frozen=True, tag="Shaping"):
    """A change that only rearranges elements, so it also suits a weight's moments and masks."""

    def shaped(self, tensor: Tensor, path: Path) -> Tensor:
        raise NotImplementedError

    def summary(self) -> str:
        raise NotImplementedError

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        return self.shaped(require_dense(tensor, path), path)

    def describe(self) -> list[str]:
        verb = type(self).__name__.lower()
        return [f"{verb} {paths.spell(path)} {self.summary()}".strip() for path in self.targets]


class Slice(Shaping, frozen=True, tag="Slice"):
    index: str

    def shaped(self, tensor: Tensor, path: Path) -> Tensor:
        try:
            return packed(geometry.indexed(tensor, geometry.parse_index(self.index)))
        except UsageError as error:
            raise UsageError(f"{paths.spell(path)}: {error}") from None

    def summary(self) -> str:
        return f"to [{self.index}]"


class Transpose(Shaping, frozen=True, tag="Transpose"):
    """Swap two axes, or put all of them in the given order."""

    axes: tuple[int, ...]

    def shaped(self, tensor: Tensor, path: Path) -> Tensor:
        order = list(range(len(tensor.shape)))
        axes = [axis_of(tensor, axis, path) for axis in self.axes]
        if len(axes) == 2 or (not axes and len(order) == 2):
            first, second = axes or order
            order[first], order[second] = order[second], order[first]
        elif axes and sorted(axes) == order:
            order = axes
        else:
            raise UsageError(
                f"{paths.spell(path)} has shape {list(tensor.shape)}; "
                "name two axes to swap, or every axis once in its new order"
            )
        tensor = unpacked(tensor)
        shape, strides = (tuple(old[n] for n in order) for old in (tensor.shape, tensor.strides))
        return packed(replace(tensor, shape=shape, strides=strides))

    def summary(self) -> str:
        return " ".join(map(str, self.axes))


class Reshape(Shaping, frozen=True, tag="Reshape"):
    shape: tuple[int, ...]

    def shaped(self, tensor: Tensor, path: Path) -> Tensor:
        known = prod(size for size in self.shape if size != -1)
        shape = tuple(tensor.count // known if n == -1 and known else n for n in self.shape)
        is_valid = self.shape.count(-1) < 2 and len(shape) <= MAX_RANK
        if not is_valid or min(shape, default=0) < 0 or prod(shape) != tensor.count:
            raise UsageError(
                f"{paths.spell(path)} has shape {list(tensor.shape)}, whose {tensor.count:,} "
                f"elements do not make {list(self.shape)}"
            )
        return derived(tensor, contents(tensor), tensor.dtype, shape)

    def summary(self) -> str:
        return f"to {list(self.shape)}"


class MeanRows(Data, frozen=True, tag="MeanRows"):
    """Data that repeats the mean of a tensor's rows."""

    tensor: Tensor
    cache: list[bytes]

    def inputs(self) -> Sequence[Data]:
        return (self.tensor.storage.data,)

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        if not self.cache:
            self.cache[:] = [self._mean(context)]
        Repeated(self.nbytes, self.cache[0]).read_into(offset, out, context)

    def _mean(self, context: ReadContext) -> bytes:
        import numpy as np

        tensor, dtype = self.tensor, dtypes.to_numpy(self.tensor.dtype)
        data, rows = readable(tensor, context), tensor.shape[0]
        total = np.zeros(tensor.count // rows)
        step = max(_ELEMENTS_AT_ONCE // len(total), 1) * len(total) * dtype.itemsize
        with np.errstate(all="ignore"):
            for offset in range(0, data.nbytes, step):
                progress.current().advance()
                block = np.frombuffer(data.read(offset, step, context), dtype)
                total += block.reshape(-1, len(total)).astype(np.float64).sum(0)
            return (total / rows).astype(dtype).tobytes()


class Resize(Shaping, frozen=True, tag="Resize"):
    """Cut or add rows. `init` is mean, zeros or ones; only floating-point rows have a mean."""

    rows: int
    init: str
    axis: int = 0

    def shaped(self, tensor: Tensor, path: Path) -> Tensor:
        axis = axis_of(tensor, self.axis, path)
        added = self.rows - tensor.shape[axis]
        if added <= 0:
            return pieces_of(tensor, axis, [self.rows])[0]
        shape = with_size(tensor.shape, axis, added)
        nbytes = prod(shape) * dtypes.ITEM_SIZES[tensor.dtype]
        if nbytes > MAX_TENSOR_BYTES:
            raise UsageError(f"{paths.spell(path)} would be too large with {self.rows:,} rows")
        data: Data
        if self.init == "mean" and tensor.dtype in dtypes.FLOATS and tensor.count and not axis:
            data = MeanRows(nbytes, tensor, [])
        else:
            data = Repeated(nbytes, encode(int(self.init == "ones"), tensor.dtype) or b"\0")
        return concatenated([tensor, derived(tensor, data, tensor.dtype, shape)], axis)

    def summary(self) -> str:
        return f"to {self.rows:,} rows"
