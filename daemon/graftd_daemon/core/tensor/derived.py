"""Tensors whose elements are computed from other tensors' as they are read."""

from collections.abc import Iterable, Sequence
from math import prod

from msgspec.structs import replace

from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor import geometry
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Vouched, Wrapper, join
from graftd_daemon.core.tensor.elements import Gathered, contents, with_contents
from graftd_daemon.core.tensor.geometry import fills_storage
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape, Tensor
from graftd_daemon.core.tensor.tiled import Tile, cropped, tiled, tiles_of
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_WINDOW_BYTES = 16 << 20
_PEEK_BYTES = 64 << 10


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
    for tensor in (like, *others):
        whole = tensor.storage.data
        for source in whole.stored if type(whole) is Vouched else (whole,):
            if source.checksum():
                stored[source] = None
    checked = tuple(stored)
    if checked and checked != (data,):
        data = Vouched(data.nbytes, data, checked)
    return with_contents(like, data, dtype, shape)


class Windowed(Wrapper, frozen=True, tag="Windowed"):
    """A transpose that is read far ahead, since each read costs a pass over its source."""

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        window = context.recall(self.source, offset, len(out))
        if window is None and _PEEK_BYTES < len(out) < _WINDOW_BYTES:
            window = context.keep(self.source, offset, min(_WINDOW_BYTES, self.nbytes - offset))
        if window is None:
            self.source.read_into(offset, out, context)
        else:
            out[:] = window[: len(out)]


def packed(view: Tensor) -> Tensor:
    """A view as a contiguous tensor of its own."""
    data = contents(view)
    is_scattered = view.nbytes > _WINDOW_BYTES and view.strides[-1] > 1
    data = Windowed(data.nbytes, data) if is_scattered else data
    return derived(view, data, view.dtype, view.shape)


def unpacked(tensor: Tensor) -> Tensor:
    """Undo `packed`, so that a further transpose only changes the view's strides."""
    data = tensor.storage.data
    inner = data.source if isinstance(data, Vouched) else data
    inner = inner.source if isinstance(inner, Windowed) else inner
    if not isinstance(inner, Gathered) or inner.shape != tensor.shape or not fills_storage(tensor):
        return tensor
    source = inner.source
    source = Vouched(source.nbytes, source, data.stored) if isinstance(data, Vouched) else source
    storage = replace(tensor.storage, data=source)
    return replace(tensor, storage=storage, strides=inner.strides, offset=inner.offset)


def axis_of(tensor: Tensor, axis: int, path: Path) -> int:
    rank = len(tensor.shape)
    if not -rank <= axis < rank:
        raise UsageError(f"{paths.spell(path)} has shape {list(tensor.shape)}, and no axis {axis}")
    return axis % rank


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _unvouched(tensor: Tensor) -> Data:
    data = contents(tensor)
    return data.source if isinstance(data, Vouched) else data


def side_by_side(pieces: Sequence[Data], item_size: int, rows: int) -> Data:
    """Data each of whose rows is the next row of every piece."""
    if rows == 1 or len(pieces) < 2:
        return join(list(pieces))
    tiles, left = list[Tile](), 0
    for piece in pieces:
        width = piece.nbytes // item_size // rows
        own = tiles_of(piece, item_size, (rows, width))
        tiles += [replace(tile, corner=(tile.corner[0], tile.corner[1] + left)) for tile in own]
        left += width
    return tiled(item_size, (rows, left), tiles)


def concatenated(tensors: Sequence[Tensor], axis: int, groups: int = 1) -> Tensor:
    """Join tensors. With `groups`, each is cut into that many along the axis, which take turns."""
    first = tensors[0]
    shape = with_size(first.shape, axis, sum(tensor.shape[axis] for tensor in tensors))
    pieces = [_unvouched(tensor) for tensor in tensors if tensor.count]
    data = side_by_side(pieces, ITEM_SIZES[first.dtype], prod(shape[:axis]) * groups)
    return derived(first, data, first.dtype, shape, tensors[1:])


def pieces_of(tensor: Tensor, axis: int, sizes: Sequence[int], groups: int = 1) -> list[Tensor]:
    """The inverse of `concatenated`."""
    rows, inner = prod(tensor.shape[:axis]) * groups, prod(tensor.shape[axis + 1 :])
    item_size, width = ITEM_SIZES[tensor.dtype], tensor.shape[axis] // groups * inner
    whole = tiles_of(_unvouched(tensor), item_size, (rows, width))
    pieces, start = [], 0
    for size in sizes:
        columns = range(start, start + size // groups * inner)
        data = tiled(item_size, (rows, len(columns)), cropped(whole, (range(rows), columns)))
        pieces.append(derived(tensor, data, tensor.dtype, with_size(tensor.shape, axis, size)))
        start = columns.stop
    return pieces


def picked(tensor: Tensor, axis: int, runs: Sequence[range]) -> Tensor:
    """The tensor of these runs of neighbouring positions along an axis, in this order."""
    rows, inner = prod(tensor.shape[:axis]), prod(tensor.shape[axis + 1 :])
    size, source = ITEM_SIZES[tensor.dtype], _unvouched(tensor)
    shape = with_size(tensor.shape, axis, sum(map(len, runs)))
    if rows == 1 or not prod(shape):
        step = rows * inner * size
        data = join([source.part(run.start * step, len(run) * step) for run in runs if run])
        return derived(tensor, data, tensor.dtype, shape)
    tiles, left, strides = [], 0, (tensor.shape[axis] * inner, 1)
    for run in filter(None, runs):
        tiles.append(Tile((0, left), (rows, len(run) * inner), source, run.start * inner, strides))
        left += len(run) * inner
    return derived(tensor, tiled(size, (rows, left), tiles), tensor.dtype, shape)


def neighbours(positions: Iterable[int]) -> list[range]:
    """Positions as runs: 3, 4, 5, 9 are two."""
    found: list[range] = []
    for position in positions:
        start = found.pop().start if found and found[-1].stop == position else position
        found.append(range(start, position + 1))
    return found


def selected(tensor: Tensor, index: geometry.Index) -> Tensor:
    """What indexing gives in torch: a view, or with a list a tensor of its own."""
    view, items = geometry.indexed(tensor, index), geometry.for_each_axis(index, tensor.shape)
    for axis, item in enumerate(items):
        if isinstance(item, tuple):
            runs = geometry.runs(item, axis, tensor.shape[axis])
            if sum(map(len, runs)) > geometry.MAX_POSITIONS:
                raise UsageError(f"the list names more than {geometry.MAX_POSITIONS:,} positions")
            dropped = sum(isinstance(earlier, int) for earlier in items[:axis])
            return picked(view, axis - dropped, neighbours(n for run in runs for n in run))
    return view
