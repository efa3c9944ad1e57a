"""Averages and low-rank updates, computed by the worker a chunk at a time as they are read."""

from math import prod

from graftd_daemon.compute.memory.blocks import stage
from graftd_daemon.compute.worker import messages
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.edits.change import Change, rewrite_tied
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.data import Elementwise
from graftd_daemon.core.tensor.derived import derived, require_dense
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.geometry import Box, indexed
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor, dense
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError
from graftd_protocol.paths import Path

_ELEMENTS_AT_ONCE = 1 << 18
_OPERAND_BYTES = messages.BUFFER_BYTES // 4
_ALIGNMENT = 64


def _require_shape(tensor: AnyTensor, shape: tuple[int, ...], path: Path) -> Tensor:
    """A command has checked this, but `reload` may meet another shape."""
    if tensor.shape != shape:
        raise ConflictError(f"{paths.spell(path)} is now {list(tensor.shape)}, not {list(shape)}")
    return require_dense(tensor, path)


class Averaged(Elementwise, frozen=True):
    tensors: tuple[Tensor, ...]
    weights: tuple[float, ...]

    def element_size(self) -> int:
        return ITEM_SIZES[self.tensors[0].dtype]

    def read_elements(self, first: int, out: memoryview) -> None:
        types = [tensor.dtype for tensor in self.tensors]
        sizes, sources = [ITEM_SIZES[dtype] for dtype in types], list(map(contents, self.tensors))
        room = (messages.BUFFER_BYTES // (sum(sizes) + sizes[0])) // _ALIGNMENT * _ALIGNMENT
        step = min(_ELEMENTS_AT_ONCE, room)
        with WORKER.channel() as channel:
            while len(out):
                count, places, at = min(len(out) // sizes[0], step), [], step * sizes[0]
                for source, size in zip(sources, sizes, strict=True):
                    places.append(stage(channel, source, first * size, count * size, at))
                    at += step * size
                channel.call("merge.average", places=places, types=types, weights=self.weights)
                out[: count * sizes[0]] = channel.buffer[: count * sizes[0]]
                out, first = out[count * sizes[0] :], first + count


class Average(Change, frozen=True):
    """Each target has a tensor of every other checkpoint. The first weight is this one's."""

    operands: tuple[tuple[Path, tuple[Tensor, ...]], ...]
    weights: tuple[float, ...]

    def apply(self, root: Node) -> Node:
        others = dict(self.operands)

        def average(tensor: AnyTensor, path: Path) -> AnyTensor:
            own = _require_shape(tensor, others[path][0].shape, path)
            data = Averaged(own.nbytes, (own, *others[path]), self.weights)
            return derived(own, data, own.dtype, own.shape, others[path])

        return rewrite_tied(root, tuple(others), average)

    def touched(self) -> list[Path]:
        return [path for path, _ in self.operands]

    def describe(self) -> list[str]:
        return [f"average {paths.spell(path)}" for path in self.touched()]


class Delta(Stored, frozen=True):
    """`scale * left @ right`, with the target as a matrix of its first axis by all the others."""

    left: Tensor
    right: Tensor
    scale: float


class Updated(Elementwise, frozen=True):
    base: Tensor
    delta: Delta

    def element_size(self) -> int:
        return ITEM_SIZES[self.base.dtype]

    def read_elements(self, first: int, out: memoryview) -> None:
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
                tile[...] = np.frombuffer(self._tile(ys, xs), tile.dtype).reshape(tile.shape)

    def _tile(self, rows: slice, columns: slice) -> bytes:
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
                stage(channel, contents(view), 0, view.nbytes, (number + 1) * _OPERAND_BYTES)
                for number, view in enumerate(views)
            ]
            types, rank = [view.dtype for view in views], left.shape[1]
            channel.call(
                "merge.update", places=places, types=types, rank=rank, scale=self.delta.scale
            )
            return bytes(channel.buffer[: views[0].nbytes])


class LowRankUpdate(Change, frozen=True):
    deltas: tuple[tuple[Path, Delta], ...]

    def apply(self, root: Node) -> Node:
        deltas = dict(self.deltas)

        def update(tensor: AnyTensor, path: Path) -> AnyTensor:
            delta, base = deltas[path], require_dense(tensor, path)
            matrix = delta.left.shape[0], delta.right.shape[1]
            if (*base.shape[:1], prod(base.shape[1:])) != matrix:
                _require_shape(base, matrix, path)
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
