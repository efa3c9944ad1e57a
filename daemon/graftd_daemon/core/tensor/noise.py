"""`Noise`: random values for the new part of a tensor."""

from collections.abc import Sequence

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Tensor

_BLOCK = 1 << 16  # elements that are drawn together; journals rely on it


class Noise(Elementwise, frozen=True, tag="Noise"):
    """Normal values with the mean and spread of a tensor's. Each depends on seed and position."""

    tensor: Tensor
    seed: tuple[int, ...]
    cache: list[float]

    def inputs(self) -> Sequence[Data]:
        return (self.tensor.storage.data,)

    def element_size(self) -> int:
        return dtypes.ITEM_SIZES[self.tensor.dtype]

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        if not self.cache:
            self.cache[:] = self._moments(context)
        target = np.frombuffer(out, dtypes.to_numpy(self.tensor.dtype))
        while len(target):
            block, skip = divmod(first, _BLOCK)
            count = min(len(target), _BLOCK - skip)
            # Unlike a Generator's, a RandomState's values are the same in every NumPy.
            drawn = np.random.RandomState([*self.seed, block]).standard_normal(skip + count)
            target[:count] = drawn[skip:] * self.cache[1] + self.cache[0]
            target, first = target[count:], first + count

    def _moments(self, context: ReadContext) -> list[float]:
        import numpy as np

        data, dtype = readable(self.tensor, context), dtypes.to_numpy(self.tensor.dtype)
        count, total, squares, step = 0, 0.0, 0.0, 8 * _BLOCK * dtype.itemsize
        for offset in range(0, data.nbytes, step):
            progress.current().advance()
            values = np.frombuffer(data.read(offset, step, context), dtype).astype(np.float64)
            values = values[np.isfinite(values)]
            count, total = count + len(values), total + float(values.sum())
            squares += float(np.square(values).sum())
        mean = total / max(count, 1)
        return [mean, max(squares / max(count, 1) - mean**2, 0) ** 0.5]
