"""Low-rank updates, computed by the worker a tile at a time as they are read."""

from collections.abc import Sequence
from math import prod

from graftd_daemon.compute.memory.blocks import stage
from graftd_daemon.compute.merges.merge import require_shape
from graftd_daemon.compute.worker import messages
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.edits.change import Change, rewrite_tied
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise
from graftd_daemon.core.tensor.derived import derived, require_dense
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.geometry import Box, indexed
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor, dense
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.paths import Path

_ELEMENTS_AT_ONCE = 1 << 18
_OPERAND_BYTES = messages.BUFFER_BYTES // 4


class Delta(Stored, frozen=True, tag="Delta"):
    """The update `scale * left @ right`, to a tensor seen as its first axis by all the others."""

    left: Tensor
    right: Tensor
    scale: float


class Updated(Elementwise, frozen=True, tag="Updated"):
    base: Tensor
    delta: Delta

    def inputs(self) -> Sequence[Data]:
        return [t.storage.data for t in (self.base, self.delta.left, self.delta.right)]

    def element_size(self) -> int:
        return ITEM_SIZES[self.base.dtype]

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        (height, rank), width = self.delta.left.shape, self.delta.right.shape[1]
        target = np.frombuffer(out, f"u{self.element_size()}")
        most = max(_OPERAND_BYTES // 8 // rank, 1)
        for box in Box(0, (height, width), (width, 1)).cover(first, first + len(target)):
            (top, start), (rows, columns) = divmod(box.offset, width), (1, 1, *box.shape)[-2:]
            block, target = target[: box.size].reshape(rows, columns), target[box.size :]
            across = min(columns, most, _ELEMENTS_AT_ONCE)
            down = min(_ELEMENTS_AT_ONCE // across, most)
            for y, x in ((y, x) for y in range(0, rows, down) for x in range(0, columns, across)):
                tile = block[y : y + down, x : x + across]
                ys = slice(top + y, top + y + tile.shape[0])
                xs = slice(start + x, start + x + tile.shape[1])
                tile[...] = np.frombuffer(self._tile(ys, xs, context), tile.dtype).reshape(
                    tile.shape
                )

    def _tile(self, rows: slice, columns: slice, context: ReadContext) -> bytes:
        left, right = self.delta.left, self.delta.right
        matrix = dense(contents(self.base), self.base.dtype, (left.shape[0], right.shape[1]))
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
            types, rank = [view.dtype for view in views], left.shape[1]
            channel.call(
                "low_rank.update", places=places, types=types, rank=rank, scale=self.delta.scale
            )
            return bytes(channel.buffer[: views[0].nbytes])


class LowRankUpdate(Change, frozen=True, tag="LowRankUpdate"):
    deltas: tuple[tuple[Path, Delta], ...]

    def apply(self, root: Node) -> Node:
        deltas = dict(self.deltas)

        def update(tensor: AnyTensor, path: Path) -> AnyTensor:
            delta, base = deltas[path], require_dense(tensor, path)
            matrix = delta.left.shape[0], delta.right.shape[1]
            if (*base.shape[:1], prod(base.shape[1:])) != matrix:
                require_shape(base, matrix, path)
            data = Updated(base.nbytes, base, delta)
            return derived(base, data, base.dtype, base.shape, (delta.left, delta.right))

        return rewrite_tied(root, tuple(deltas), update)

    def touched(self) -> list[Path]:
        return [path for path, _ in self.deltas]

    def describe(self) -> list[str]:
        return [
            f"add to {paths.spell(path)} an update of rank {delta.left.shape[1]}"
            for path, delta in self.deltas
        ]
