"""The changes that give a tensor another shape."""

from collections.abc import Iterable, Sequence
from math import prod
from zlib import crc32

from msgspec.structs import replace

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.edits.change import Rewrite, tensor_at
from graftd_daemon.core.edits.literals import encode
from graftd_daemon.core.limits import MAX_RANK, MAX_TENSOR_BYTES
from graftd_daemon.core.tensor import geometry
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Repeated
from graftd_daemon.core.tensor.derived import (
    axis_of,
    concatenated,
    derived,
    neighbours,
    packed,
    picked,
    pieces_of,
    require_dense,
    selected,
    unpacked,
    with_size,
)
from graftd_daemon.core.tensor.elements import contents, gathered, readable
from graftd_daemon.core.tensor.noise import Noise
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape, Tensor, contiguous_strides
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_ELEMENTS_AT_ONCE = 1 << 19
_MOST_REPEATS = 1 << 16

Selection = tuple[Path, int, list[int]]  # a tensor, an axis, and the positions that it keeps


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
    follows_from: Shape = ()  # the targets' old shape, if the user named something else

    def kept(self, shape: Shape) -> list[list[int]] | None:
        """The old position of each new one, for each axis, unless an axis is dropped."""
        return geometry.positions(geometry.parse_index(self.index), shape)

    def shaped(self, tensor: Tensor, path: Path) -> Tensor:
        try:
            return packed(selected(tensor, geometry.parse_index(self.index)))
        except UsageError as error:
            raise UsageError(f"{paths.spell(path)}: {error}") from None

    def summary(self) -> str:
        return f"to [{self.index}]"


def selections(root: Node, chosen: Iterable[Selection]) -> list[Slice]:
    """The slices that follow from an edit: one for all tensors that are cut alike."""
    targets: dict[tuple[str, Shape], list[Path]] = {}
    for path, axis, kept in chosen:
        runs = ",".join(f"{run.start}:{run.stop}" for run in neighbours(kept))
        targets.setdefault((f"{':,' * axis}[{runs}]", tensor_at(root, path).shape), []).append(path)
    return [Slice(tuple(own), index, shape) for (index, shape), own in targets.items()]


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


def _means(tensor: Tensor, axis: int, shape: Shape) -> Data:
    """Data of `shape` that repeats a tensor's mean along an axis."""
    order = (axis, *(n for n in range(len(shape)) if n != axis))
    turned = Transpose((), order if len(order) > 2 else (0, 1)).shaped(tensor, ())
    mean = MeanRows(tensor.nbytes // tensor.shape[axis], turned, [])
    strides = with_size(contiguous_strides(with_size(shape, axis, 1)), axis, 0)
    return gathered(mean, dtypes.ITEM_SIZES[tensor.dtype], geometry.Box(0, shape, strides))


class Resize(Shaping, frozen=True, tag="Resize"):
    """Cut or lengthen an axis. `init` is mean, random, repeat, zeros or ones.

    Only floating-point values have a mean or are random; others get zeros.
    """

    rows: int
    init: str
    axis: int = 0
    seed: int = 0
    is_any_axis: bool = False  # if not, only the first axis gets a mean

    def shaped(self, tensor: Tensor, path: Path) -> Tensor:
        axis = axis_of(tensor, self.axis, path)
        added = self.rows - tensor.shape[axis]
        if added <= 0:
            return pieces_of(tensor, axis, [self.rows])[0]
        shape = with_size(tensor.shape, axis, added)
        nbytes = prod(shape) * dtypes.ITEM_SIZES[tensor.dtype]
        if nbytes > MAX_TENSOR_BYTES:
            raise UsageError(f"{paths.spell(path)} would be too large with {self.rows:,} rows")
        if self.init == "repeat" and tensor.count:
            length = tensor.shape[axis]
            if self.rows // length > _MOST_REPEATS:
                raise UsageError(f"{paths.spell(path)} would repeat over {_MOST_REPEATS:,} times")
            runs = [range(length)] * (self.rows // length) + [range(self.rows % length)]
            return picked(tensor, axis, runs)
        has_floats = tensor.dtype in dtypes.FLOATS and tensor.count
        data: Data
        if self.init == "mean" and has_floats and not axis:
            data = MeanRows(nbytes, tensor, [])
        elif self.init == "mean" and has_floats and self.is_any_axis:
            data = _means(tensor, axis, shape)
        elif self.init == "random" and has_floats:
            data = Noise(nbytes, tensor, (self.seed, crc32(ascii(path).encode()), self.rows), [])
        else:
            data = Repeated(nbytes, encode(int(self.init == "ones"), tensor.dtype) or b"\0")
        return concatenated([tensor, derived(tensor, data, tensor.dtype, shape)], axis)

    def summary(self) -> str:
        return f"to {self.rows:,} " + (f"along axis {self.axis}" if self.axis else "rows")
