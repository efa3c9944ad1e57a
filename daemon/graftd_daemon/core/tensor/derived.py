"""Tensors whose elements are computed from other tensors' as they are read."""

import threading
from collections.abc import Iterable, Sequence
from math import prod

from msgspec.structs import replace

from graftd_daemon.core import progress
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor.data import Data, Vouched, join
from graftd_daemon.core.tensor.elements import Gathered, contents, gathered, with_contents
from graftd_daemon.core.tensor.geometry import Box, fills_storage
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape, Tensor
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_WIDE_ROW_BYTES = 256 << 10
_WINDOW_BYTES = 16 << 20
_PEEK_BYTES = 64 << 10

_windows = threading.local()


def require_dense(tensor: AnyTensor, path: Path) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise UsageError(
            f"{paths.spell(path)} is a {tensor.encoding} tensor, and this edit needs a dense one"
        )
    return tensor


def derived(
    like: Tensor, data: Data, dtype: str, shape: Shape, others: Iterable[Tensor] = ()
) -> Tensor:
    """A tensor in the place of `like`. The checksums of all that it is made from still count."""
    stored: dict[Data, None] = {}
    for source in (tensor.storage.data for tensor in (like, *others)):
        stored |= dict.fromkeys(source.stored if isinstance(source, Vouched) else (source,))
    checked = tuple(source for source in stored if source.checksum())
    if checked and checked != (data,):
        data = Vouched(data.nbytes, data, checked)
    return with_contents(like, data, dtype, shape)


class Windowed(Data, frozen=True):
    """Reads far ahead. Any piece of a transpose costs a pass over its source, so few are best."""

    source: Data

    def read_into(self, offset: int, out: memoryview) -> None:
        owner, start, window = getattr(_windows, "held", (None, 0, b""))
        if owner is not self or not start <= offset <= start + len(window) - len(out):
            if not _PEEK_BYTES < len(out) < _WINDOW_BYTES:
                self.source.read_into(offset, out)
                return
            _windows.held = None, 0, b""
            start, window = offset, bytearray(min(_WINDOW_BYTES, self.nbytes - offset))
            self.source.read_into(start, memoryview(window))
        out[:] = memoryview(window)[offset - start : offset - start + len(out)]
        is_used_up = offset + len(out) == start + len(window)
        _windows.held = (None, 0, b"") if is_used_up else (self, start, window)


def packed(view: Tensor) -> Tensor:
    """A view as a contiguous tensor of its own."""
    data = contents(view)
    is_scattered = view.nbytes > _WINDOW_BYTES and view.strides[-1] > 1
    data = Windowed(data.nbytes, data) if is_scattered else data
    return derived(view, data, view.dtype, view.shape)


def unpacked(tensor: Tensor) -> Tensor:
    """The view that `packed` was given, so that a further transpose only changes its strides."""
    data = tensor.storage.data
    inner = data.source if isinstance(data, Vouched) else data
    inner = inner.source if isinstance(inner, Windowed) else inner
    if not isinstance(inner, Gathered) or inner.shape != tensor.shape or not fills_storage(tensor):
        return tensor
    source = inner.source
    source = Vouched(source.nbytes, source, data.stored) if isinstance(data, Vouched) else source
    storage = replace(tensor.storage, data=source)
    return replace(tensor, storage=storage, strides=inner.strides, offset=inner.offset)


class Interleaved(Data, frozen=True):
    """Each of its rows is the next row of every piece, side by side."""

    pieces: tuple[Data, ...]
    rows: int

    def read_into(self, offset: int, out: memoryview) -> None:
        import numpy as np

        widths = [piece.nbytes // self.rows for piece in self.pieces]
        width = sum(widths)
        while len(out):
            progress.current().advance()
            row, skip = divmod(offset, width)
            count = 0 if skip or width > _WIDE_ROW_BYTES else len(out) // width
            if count:
                block = np.frombuffer(out, np.uint8, count * width).reshape(count, width)
                parts = [
                    np.frombuffer(piece.read(row * size, count * size), np.uint8).reshape(count, -1)
                    for piece, size in zip(self.pieces, widths, strict=True)
                ]
                np.concatenate(parts, 1, block)
                done = count * width
            else:
                pairs = zip(self.pieces, widths, strict=True)
                line = join([piece.part(row * size, size) for piece, size in pairs])
                done = min(len(out), width - skip)
                line.read_into(skip, out[:done])
            out, offset = out[done:], offset + done


def axis_of(tensor: Tensor, axis: int, path: Path) -> int:
    rank = len(tensor.shape)
    if not -rank <= axis < rank:
        raise UsageError(f"{paths.spell(path)} has shape {list(tensor.shape)}, and no axis {axis}")
    return axis % rank


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def concatenated(tensors: Sequence[Tensor], axis: int, groups: int = 1) -> Tensor:
    """With `groups`, each tensor is cut into that many along the axis, and they take turns."""
    first = tensors[0]
    shape = with_size(first.shape, axis, sum(tensor.shape[axis] for tensor in tensors))
    pieces = [contents(tensor) for tensor in tensors if tensor.count]
    rows, data = prod(shape[:axis]) * groups, join(pieces)
    if rows > 1 and len(pieces) > 1:
        data = Interleaved(data.nbytes, tuple(pieces), rows)
    return derived(first, data, first.dtype, shape, tensors[1:])


def pieces_of(tensor: Tensor, axis: int, sizes: Sequence[int], groups: int = 1) -> list[Tensor]:
    """The inverse of `concatenated`."""
    rows, inner = prod(tensor.shape[:axis]) * groups, prod(tensor.shape[axis + 1 :])
    whole, width = contents(tensor), tensor.shape[axis] // groups * inner
    pieces, start = [], 0
    for size in sizes:
        box = Box(start, (rows, size // groups * inner), (width, 1))
        data = gathered(whole, ITEM_SIZES[tensor.dtype], box)
        pieces.append(derived(tensor, data, tensor.dtype, with_size(tensor.shape, axis, size)))
        start += box.shape[1]
    return pieces
