"""Low-rank updates, computed by the worker a tile at a time as they are read."""

import threading
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import msgspec

from graftd_daemon.compute.memory.blocks import stage
from graftd_daemon.compute.merges.merge import require_shape
from graftd_daemon.compute.worker import messages
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core import progress
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.edits.change import Change, rewrite_tied
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise, join
from graftd_daemon.core.tensor.derived import concatenated, derived, pieces_of, require_dense
from graftd_daemon.core.tensor.elements import contents, to_array
from graftd_daemon.core.tensor.geometry import Box, indexed
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor, dense
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError
from graftd_protocol.paths import Path

_ELEMENTS_AT_ONCE = 1 << 18
_OPERAND_BYTES = messages.BUFFER_BYTES // 4
_MEASURING = threading.RLock()  # so that the readers of one weight measure its norms only once


class Delta(Stored, frozen=True, tag="Delta"):
    """The update `scale * left @ right`, to a tensor seen as its first axis by all the others.

    Factors with three axes update a stack of matrices, such as experts. With a `corner`, the update
    covers only a box of the tensor. `magnitude` is DoRA's: a column with the norm that each row is
    given afterwards, or a row with each column's.
    """

    left: Tensor
    right: Tensor
    scale: float
    corner: tuple[int, ...] = ()
    magnitude: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.left.shape[:-1], self.right.shape[-1])

    @property
    def tensors(self) -> list[Tensor]:
        return [self.left, self.right, *([self.magnitude] if self.magnitude else [])]


class Updated(Elementwise, frozen=True, tag="Updated"):
    """One whole matrix with its update."""

    base: Tensor
    delta: Delta
    cache: list[Any] = msgspec.field(default_factory=list)  # DoRA's gains, from the first read on

    def inputs(self) -> Sequence[Data]:
        return [tensor.storage.data for tensor in (self.base, *self.delta.tensors)]

    def element_size(self) -> int:
        return ITEM_SIZES[self.base.dtype]

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        (height, width), gains = self.delta.shape, self._gains(context)
        target = np.frombuffer(out, f"u{self.element_size()}")
        for box in Box(0, (height, width), (width, 1)).cover(first, first + len(target)):
            (top, start), (rows, columns) = divmod(box.offset, width), (1, 1, *box.shape)[-2:]
            block, target = target[: box.size].reshape(rows, columns), target[box.size :]
            for ys, xs in self._tiles(range(top, top + rows), range(start, start + columns)):
                tile = block[ys.start - top : ys.stop - top, xs.start - start : xs.stop - start]
                own = None
                if gains is not None:
                    own = (gains[ys] if len(gains) > 1 else gains[:, xs]).tolist()
                made, _ = self._compute(ys, xs, context, gains=own)
                tile[...] = np.frombuffer(made, tile.dtype).reshape(tile.shape)

    def _tiles(self, rows: range, columns: range) -> Iterator[tuple[slice, slice]]:
        most = max(_OPERAND_BYTES // 8 // self.delta.left.shape[1], 1)
        across = min(len(columns), most, _ELEMENTS_AT_ONCE)
        down = min(_ELEMENTS_AT_ONCE // across, most)
        for y, x in product(rows[::down], columns[::across]):
            yield slice(y, min(y + down, rows.stop)), slice(x, min(x + across, columns.stop))

    def _gains(self, context: ReadContext) -> Any:
        """The magnitudes over the updated matrix's norms, which take a pass of their own."""
        import numpy as np

        if (magnitude := self.delta.magnitude) is None:
            return None
        if not self.cache:
            with _MEASURING:
                if not self.cache:
                    norms = self._norms(1 if magnitude.shape[1] == 1 else 0, context)
                    with np.errstate(all="ignore"):  # a norm of 0 gives NaN, as it does in PEFT
                        gains = to_array(magnitude, context).astype(float).ravel() / norms
                    if not np.isfinite(gains).all():
                        progress.warn("DoRA divides by a norm of 0 or NaN, so a weight has NaNs")
                    self.cache.append(gains.reshape(magnitude.shape))
        return self.cache[0]

    def _norms(self, axis: int, context: ReadContext) -> Any:
        import numpy as np

        squares = np.zeros(self.delta.shape[1 - axis])
        for tile in self._tiles(*map(range, self.delta.shape)):
            progress.current().advance()
            squares[tile[1 - axis]] += self._compute(*tile, context, squares_along=axis)[1]
        return np.sqrt(squares)

    def _compute(
        self, rows: slice, columns: slice, context: ReadContext, **options: object
    ) -> tuple[bytes, Any]:
        """Run the kernel on a tile. Returns what it wrote, and what it returned."""
        left, right = self.delta.left, self.delta.right
        matrix = dense(contents(self.base), self.base.dtype, self.delta.shape)
        everything = slice(None)
        views = [
            indexed(matrix, (rows, columns)),
            indexed(left, (rows, everything)),
            indexed(right, (everything, columns)),
        ]
        with WORKER.channel() as channel:
            places = [
                stage(
                    channel, contents(view), 0, view.nbytes, (number + 1) * _OPERAND_BYTES, context
                )
                for number, view in enumerate(views)
            ]
            options |= {"rank": left.shape[1], "scale": self.delta.scale}
            types = [view.dtype for view in views]
            answer = channel.call("low_rank.update", places=places, types=types, **options)
            return bytes(channel.buffer[: views[0].nbytes]), answer


def _updated(base: Tensor, delta: Delta, path: Path) -> Tensor:
    if len(delta.shape) == 2:
        if (*base.shape[:1], prod(base.shape[1:])) != delta.shape:
            require_shape(base, delta.shape, path)
        data: Data = Updated(base.nbytes, base, delta)
    else:
        require_shape(base, delta.shape, path)
        stack, matrices = (base, delta.left, delta.right), list[Data]()
        for number in range(base.shape[0]):
            matrix, left, right = (indexed(tensor, (number,)) for tensor in stack)
            matrices.append(Updated(matrix.nbytes, matrix, Delta(left, right, delta.scale)))
        data = join(matrices)
    return derived(base, data, base.dtype, base.shape, delta.tensors)


def _updated_within(base: Tensor, delta: Delta, path: Path, axis: int = 0) -> Tensor:
    """Cut the update's box out of a tensor one axis at a time, update it, and put it back."""
    if axis == len(delta.corner):
        return _updated(base, delta, path)
    before, size = delta.corner[axis], delta.shape[axis]
    if len(base.shape) != len(delta.corner) or (after := base.shape[axis] - before - size) < 0:
        raise ConflictError(f"{paths.spell(path)} no longer has room for the adapter's update")
    if not before and not after:
        return _updated_within(base, delta, path, axis + 1)
    pieces = pieces_of(base, axis, [length for length in (before, size, after) if length])
    middle = 1 if before else 0
    pieces[middle] = _updated_within(pieces[middle], delta, path, axis + 1)
    return concatenated(pieces, axis)


class LowRankUpdate(Change, frozen=True, tag="LowRankUpdate"):
    deltas: tuple[tuple[Path, Delta], ...]

    def apply(self, root: Node) -> Node:
        deltas = dict(self.deltas)

        def update(tensor: AnyTensor, path: Path) -> AnyTensor:
            return _updated_within(require_dense(tensor, path), deltas[path], path)

        return rewrite_tied(root, tuple(deltas), update)

    def touched(self) -> list[Path]:
        return [path for path, _ in self.deltas]

    def describe(self) -> list[str]:
        return [
            f"add to {paths.spell(path)} an update of rank {delta.left.shape[-1]}"
            for path, delta in self.deltas
        ]
