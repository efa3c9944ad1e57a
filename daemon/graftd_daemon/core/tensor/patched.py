"""`Patched`: a tensor's elements, with those at some indices replaced."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor import geometry
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Vouched
from graftd_daemon.core.tensor.derived import derived
from graftd_daemon.core.tensor.elements import Strided, contents, gather, words
from graftd_daemon.core.tensor.geometry import Box
from graftd_daemon.core.tensor.tensor import Shape, Tensor, contiguous_strides
from graftd_protocol.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Runs = tuple[tuple[int, int, int], ...]  # positions on one axis, as the arguments of ranges


class Patch(Stored, frozen=True, tag="Patch"):
    """New elements for every combination of these positions. A stride of 0 repeats them."""

    axes: tuple[Runs, ...]
    source: Data
    strides: Shape

    def paint(self, region: Sequence[range], block: "NDArray[Any]", context: ReadContext) -> None:
        """Replace this patch's elements in `block`, which holds a region of the tensor."""
        import numpy as np

        places, origins = [], []
        for runs, span in zip(self.axes, region, strict=True):
            own_places, own_origins, passed = [], [], 0
            for start, stop, step in runs:
                first = len(range(start, min(stop, span.start), step))
                last = len(range(start, min(stop, span.stop), step))
                if first < last:
                    own_places.append(np.arange(first, last) * step + start - span.start)
                    own_origins.append(np.arange(first, last) + passed)
                passed += len(range(start, stop, step))
            if not own_places:
                return
            places.append(np.concatenate(own_places))
            origins.append(np.concatenate(own_origins))
        offset = sum(int(own[0]) * step for own, step in zip(origins, self.strides, strict=True))
        values = np.empty([own[-1] - own[0] + 1 for own in origins], block.dtype)
        box = Box(offset, values.shape, self.strides)
        gather(context.resolve(self.source), [(box, values)], context)
        block[np.ix_(*places)] = values[np.ix_(*(own - own[0] for own in origins))]


class Patched(Strided, frozen=True, tag="Patched"):
    """Row-major data under patches, of which the later cover the earlier."""

    source: Data
    item_size: int
    shape: Shape
    patches: tuple[Patch, ...]

    def inputs(self) -> Sequence[Data]:
        return (self.source, *(patch.source for patch in self.patches))

    def is_transposed(self) -> bool:
        return False

    def element_size(self) -> int:
        return self.item_size

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        context.resolve(self.source).read_into(first * self.item_size, out, context)
        flat = words(out, self.item_size)
        whole = Box(0, self.shape, contiguous_strides(self.shape))
        for box in whole.cover(first, first + len(flat)):
            region = geometry.covered(box, self.shape)
            block, flat = flat[: box.size].reshape(list(map(len, region))), flat[box.size :]
            for patch in self.patches:
                patch.paint(region, block, context)


def _spread(given: Shape, part: Shape) -> list[int]:
    """The strides that broadcast row-major values over a part, by torch's rules."""
    extra = len(given) - len(part)
    shape = given[extra:] if extra > 0 and set(given[:extra]) == {1} else (1,) * -extra + given
    if len(shape) != len(part) or any(n not in (1, m) for n, m in zip(shape, part, strict=True)):
        raise UsageError(f"a value of shape {list(given)} does not fit a part of {list(part)}")
    return [0 if n == 1 else step for n, step in zip(shape, contiguous_strides(shape), strict=True)]


def patched(tensor: Tensor, index: geometry.Index, values: Tensor) -> Tensor:
    """The tensor after torch's `tensor[index] = values`. It reads nothing."""
    if values.dtype != tensor.dtype:
        raise UsageError(f"the tensor is {tensor.dtype}, and the new values are {values.dtype}")
    items = geometry.for_each_axis(index, tensor.shape)
    axes = [geometry.runs(item, axis, tensor.shape[axis]) for axis, item in enumerate(items)]
    sizes = [sum(map(len, runs)) for runs in axes]
    for runs, size in zip(axes, sizes, strict=True):
        if runs[1:] and size > geometry.MAX_POSITIONS:
            raise UsageError(f"the list names more than {geometry.MAX_POSITIONS:,} positions")
        if runs[1:] and len({position for run in runs for position in run}) < size:
            raise UsageError("the list names a position twice, which would give it two values")
    kept = [axis for axis, item in enumerate(items) if not isinstance(item, int)]
    steps = dict(zip(kept, _spread(values.shape, tuple(sizes[n] for n in kept)), strict=True))
    if not items:
        return derived(tensor, contents(values), tensor.dtype, ())
    patch = Patch(
        tuple(tuple((run.start, run.stop, run.step) for run in runs) for runs in axes),
        contents(values),
        tuple(steps.get(axis, 0) for axis in range(len(items))),
    )
    source, size, patches = contents(tensor), ITEM_SIZES[tensor.dtype], [patch]
    source = source.source if isinstance(source, Vouched) else source
    # A loop over rows must not make a chain as deep as it is long.
    if isinstance(source, Patched) and (source.shape, source.item_size) == (tensor.shape, size):
        patches, source = [*source.patches, patch], source.source
    data = Patched(tensor.nbytes, source, size, tensor.shape, tuple(patches))
    return derived(tensor, data, tensor.dtype, tensor.shape)
