"""Tensors of another dtype, converted a chunk at a time as they are read."""

from graftd_daemon.compute.blocks import stage
from graftd_daemon.compute.worker import WORKER
from graftd_daemon.core import task
from graftd_daemon.core.contents import contents, with_contents
from graftd_daemon.core.data import Data, Elementwise, verify
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.tensors import Tensor

_ELEMENTS_AT_ONCE = 1 << 19
_RESULT_AT = 8 << 20


class Converted(Elementwise, frozen=True):
    source: Data
    stored: Data  # the storage under `source`, whose checksum stands for it
    source_dtype: str
    dtype: str
    label: str

    def element_size(self) -> int:
        return ITEM_SIZES[self.dtype]

    def read_elements(self, first: int, out: memoryview) -> None:
        size, source_size = self.element_size(), ITEM_SIZES[self.source_dtype]
        if first == 0 and len(out) >= min(self.nbytes, _ELEMENTS_AT_ONCE):  # not a mere peek
            verify(self.stored, self.label)
        with WORKER.channel() as channel:
            while len(out):
                count = min(len(out) // size, _ELEMENTS_AT_ONCE)
                place = stage(channel, self.source, first * source_size, count * source_size)
                types = {"source": self.source_dtype, "target": self.dtype}
                if channel.call("convert.cast", place=place, at=_RESULT_AT, **types):
                    task.notice(f"{self.label} has values that overflow {self.dtype}")
                out[: count * size] = channel.buffer[_RESULT_AT : _RESULT_AT + count * size]
                out, first = out[count * size :], first + count


def cast(tensor: Tensor, dtype: str, label: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    nbytes = tensor.count * ITEM_SIZES[dtype]
    data = Converted(nbytes, contents(tensor), tensor.storage.data, tensor.dtype, dtype, label)
    return with_contents(tensor, data, dtype, tensor.shape)
