"""`Encoding`: how the stored parts of an encoded tensor become its values, a range at a time."""

from collections.abc import Sequence
from typing import Any, ClassVar

from graftd_daemon.core.dtypes import ITEM_SIZES, to_numpy
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise
from graftd_daemon.core.tensor.elements import to_array
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor, dense
from graftd_protocol.errors import FormatError

_MOST_REPEATED_BYTES = 64 << 20


class Encoding(Stored, frozen=True, tag="Encoding"):
    """A scheme. Whatever makes an `Encoded` gives it one, so that it can decode itself."""

    # Whether the values take the tensor's place under an index, and in a format without the scheme.
    stands_for_values: ClassVar[bool] = False

    def dtype_of(self, tensor: Encoded) -> str | None:
        """The dtype of the values, or None if they cannot be had."""
        return "float32"

    def block_size(self, tensor: Encoded) -> int:
        """How many values are decoded together. A range is always a whole number of these."""
        return 1

    def decode(self, data: "Decoded", first: int, count: int, context: ReadContext) -> Any:
        """Return `count` values from `first` on, in row-major order, as a NumPy array."""
        raise NotImplementedError

    def decode_into(self, data: "Decoded", first: int, target: Any, context: ReadContext) -> None:
        """Fill an array with the values from `first` on. An encoding defines this or `decode`."""
        target[:] = self.decode(data, first, len(target), context)


class Decoded(Elementwise, frozen=True, tag="Decoded"):
    """The values of an encoded tensor."""

    tensor: Encoded
    dtype: str
    cache: list[Any]  # for the encoding to keep what it worked out at the first read

    @property
    def _encoding(self) -> Encoding:
        assert self.tensor.decoder is not None
        return self.tensor.decoder

    def inputs(self) -> Sequence[Data]:
        return [part.storage.data for part in self.tensor.parts]

    def element_size(self) -> int:
        return ITEM_SIZES[self.dtype] * self._encoding.block_size(self.tensor)

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        target = np.frombuffer(out, to_numpy(self.dtype))
        first *= self._encoding.block_size(self.tensor)
        with np.errstate(all="ignore"):  # an infinite scale is for `check` to report
            self._encoding.decode_into(self, first, target, context)


def decoded(tensor: AnyTensor, dtype: str | None = None) -> Tensor | None:
    """A tensor's values as a dense tensor, or None if it has none that are numbers."""
    if isinstance(tensor, Tensor):
        return tensor
    own = tensor.decoder and tensor.decoder.dtype_of(tensor)
    if not own:
        return None
    data = Decoded(tensor.count * ITEM_SIZES[dtype or own], tensor, dtype or own, [])
    return dense(data, data.dtype, tensor.shape, tensor.device)


def stand_in(tensor: AnyTensor) -> AnyTensor:
    """The values of a tensor whose encoding stands for them, and any other tensor as it is."""
    if isinstance(tensor, Encoded) and tensor.decoder and tensor.decoder.stands_for_values:
        return decoded(tensor) or tensor
    return tensor


def whole_part(part: Tensor, context: ReadContext) -> Any:
    """Read a small part, such as scales, whole. With a stride of 0 it could claim any size."""
    if part.nbytes > max(part.storage.data.nbytes, _MOST_REPEATED_BYTES):
        raise FormatError(
            f"a sparse or quantized tensor has a part of shape {list(part.shape)}, "
            f"far larger than its {part.storage.data.nbytes:,} stored bytes"
        )
    return to_array(part, context)
