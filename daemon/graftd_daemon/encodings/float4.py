"""float4 (E2M1), two values to a byte."""

from typing import Any

from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.encoding import Decoded, Encoding
from graftd_daemon.core.tensor.tensor import Encoded, Tensor

PAIRS = "float4_e2m1fn_x2"
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
VALUES = (*_MAGNITUDES, *(-value for value in _MAGNITUDES))


class Float4(Encoding, frozen=True, tag="Float4"):
    """The one part is the bytes. The low half of each comes first."""

    def block_size(self, tensor: Encoded) -> int:
        return 2

    def decode(self, data: Decoded, first: int, count: int, context: ReadContext) -> Any:
        import numpy as np

        raw = readable(data.tensor.parts[0], context).read(first // 2, count // 2, context)
        pairs = np.frombuffer(raw, np.uint8)
        return np.array(VALUES, np.float32)[np.stack([pairs & 15, pairs >> 4], 1).ravel()]


def unpaired(pairs: Tensor) -> Encoded:
    """A tensor of pairs as one whose last axis is twice as long."""
    shape = (*pairs.shape[:-1], 2 * (pairs.shape or (1,))[-1])
    return Encoded(fresh(), "float4", PAIRS, shape, (pairs,), decoder=Float4())
