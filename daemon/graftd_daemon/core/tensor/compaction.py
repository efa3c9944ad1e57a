"""Drop the bytes of a storage that no view reaches, and keep the views' sharing."""

from typing import TYPE_CHECKING, Any, NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import CHUNK_BYTES, Data, Repeated, Wrapper, join
from graftd_daemon.core.tensor.elements import gathered
from graftd_daemon.core.tensor.geometry import Box, fills_storage
from graftd_daemon.core.tensor.tensor import Shape, Tensor, contiguous_strides

if TYPE_CHECKING:
    from numpy.typing import NDArray

View = tuple[int, int, Shape, Shape]  # item size, offset, shape, strides


class Compacted(NamedTuple):
    data: Data
    reachable: int
    moved: dict[View, tuple[int, Shape]]  # the new offset and strides; empty if nothing moved

    def layout(self, tensor: Tensor) -> tuple[int, Shape]:
        return self.moved[_view(tensor)] if self.moved else (tensor.offset, tensor.strides)


class Masked(Wrapper, frozen=True, tag="Masked"):
    """A span whose views overlap, with the bytes between them read as zeros."""

    start: int
    views: tuple[View, ...]

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        self.source.read_into(self.start + offset, out, context)
        np.frombuffer(out, np.uint8)[~_mask(self.views, self.start + offset, len(out))] = 0


def _view(tensor: Tensor) -> View:
    return ITEM_SIZES[tensor.dtype], tensor.offset, tensor.shape, tensor.strides


def _bytes_box(view: View) -> Box:
    size, offset, shape, strides = view
    box = Box(offset * size, (*shape, size), (*(stride * size for stride in strides), 1))
    return box.distinct()[0]


def _mask(views: tuple[View, ...], start: int, count: int) -> "NDArray[Any]":
    import numpy as np

    mask = np.zeros(count, np.bool_)
    boxes = [_bytes_box(view) for view in views]
    while boxes:
        box = boxes.pop()
        if box.end <= start or box.offset >= start + count:
            continue
        if box.offset >= start and box.end <= start + count:
            np.ndarray(box.shape, np.bool_, mask.data, box.offset - start, box.strides)[...] = True
        else:
            axis = box.widest_axis()
            half = box.shape[axis] // 2
            boxes += box.narrow(axis, 0, half), box.narrow(axis, half, box.shape[axis])
    return mask


def _reached(views: list[View], start: int, end: int) -> int:
    boxes = [_bytes_box(view) for view in views]
    solid_to = start
    for box in boxes:
        if box.is_solid and box.offset <= solid_to:
            solid_to = max(solid_to, box.end)
    if solid_to == end:
        return end - start
    total = 0
    for offset in range(start, end, CHUNK_BYTES):
        progress.current().advance()
        total += int(_mask(tuple(views), offset, min(CHUNK_BYTES, end - offset)).sum())
    return total


def _clusters(views: list[View]) -> list[tuple[list[View], int, int]]:
    """Views whose spans overlap, with the span that they share, in bytes."""
    clusters: list[tuple[list[View], int, int]] = []
    for view in sorted(views, key=lambda view: view[0] * view[1]):
        box = _bytes_box(view)
        if clusters and box.offset < clusters[-1][2]:
            members, start, end = clusters[-1]
            members.append(view)
            clusters[-1] = members, start, max(end, box.end)
        else:
            clusters.append(([view], box.offset, box.end))
    return clusters


def compact(tensors: list[Tensor]) -> Compacted:
    """Plan the storage that these tensors, all views of one storage, will share when saved."""
    data = tensors[0].storage.data
    if any(map(fills_storage, tensors)):
        return Compacted(data, data.nbytes, {})
    views = list(dict.fromkeys(map(_view, tensors)))
    moved = {view: (0, view[3]) for view in views if 0 in view[2]}
    alignment = max(view[0] for view in views)
    pieces: list[Data] = []
    length = reachable = 0

    def append(piece: Data, like: int = 0) -> int:
        nonlocal length
        padding = (like - length) % alignment
        pieces.extend((Repeated(padding, b"\0"), piece))
        length += padding + piece.nbytes
        return length - piece.nbytes

    for members, start, end in _clusters([view for view in views if view not in moved]):
        reached = _reached(members, start, end)
        reachable += reached
        if reached < end - start and reached == sum(_bytes_box(view).size for view in members):
            for view in members:  # they share no element, so each is packed on its own
                size, offset, shape, strides = view
                box, axes = Box(offset, shape, strides).distinct()
                packed = dict(zip(axes, contiguous_strides(box.shape), strict=True))
                steps = tuple(packed.get(axis, min(old, 1)) for axis, old in enumerate(strides))
                moved[view] = append(gathered(data, size, box)) // size, steps
            continue
        whole = reached == end - start
        span = data.part(start, reached) if whole else Masked(end - start, data, start, (*members,))
        shift = append(span, like=start) - start
        moved |= {view: (view[1] + shift // view[0], view[3]) for view in members}
    if reachable == data.nbytes:
        return Compacted(data, reachable, {})
    append(Repeated(0, b"\0"))
    return Compacted(join(pieces), reachable, moved)


def by_storage(tensors: list[Tensor]) -> dict[int, list[Tensor]]:
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.storage.identity, []).append(tensor)
    return groups
