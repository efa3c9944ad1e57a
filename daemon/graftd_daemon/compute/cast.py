"""Tensors of another dtype, converted a chunk at a time as they are read."""

from graftd_daemon.compute.memory.blocks import stage
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core import progress
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.edits.change import Rewrite
from graftd_daemon.core.tensor.data import Data, Elementwise
from graftd_daemon.core.tensor.derived import derived, require_dense
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_protocol import paths
from graftd_protocol.paths import Path

_ELEMENTS_AT_ONCE = 1 << 19
_RESULT_AT = 8 << 20


def notice_overflow(label: str, dtype: str) -> None:
    progress.notice(f"{label} has values that overflow {dtype}")


class Converted(Elementwise, frozen=True):
    source: Data
    source_dtype: str
    dtype: str
    label: str

    def element_size(self) -> int:
        return ITEM_SIZES[self.dtype]

    def read_elements(self, first: int, out: memoryview) -> None:
        size, source_size = self.element_size(), ITEM_SIZES[self.source_dtype]
        with WORKER.channel() as channel:
            while len(out):
                count = min(len(out) // size, _ELEMENTS_AT_ONCE)
                place = stage(channel, self.source, first * source_size, count * source_size)
                types = {"source": self.source_dtype, "target": self.dtype}
                if channel.call("convert.cast", place=place, at=_RESULT_AT, **types):
                    notice_overflow(self.label, self.dtype)
                out[: count * size] = channel.buffer[_RESULT_AT : _RESULT_AT + count * size]
                out, first = out[count * size :], first + count


def cast(tensor: Tensor, dtype: str, label: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    data = Converted(tensor.count * ITEM_SIZES[dtype], contents(tensor), tensor.dtype, dtype, label)
    return derived(tensor, data, dtype, tensor.shape)


class Cast(Rewrite, frozen=True):
    dtype: str

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        return cast(require_dense(tensor, path), self.dtype, paths.spell(path))

    def describe(self) -> list[str]:
        return [f"cast {paths.spell(path)} to {self.dtype}" for path in self.targets]
