"""Data that quantizes a weight as it is read: to block float8, or to one of GGUF's types."""

from collections.abc import Sequence
from typing import Any

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, Elementwise
from graftd_daemon.encodings import ggml
from graftd_daemon.encodings.matrix import Block
from graftd_protocol.errors import Error

FLOAT8 = "float8_e4m3fn"
_LARGEST_FLOAT8 = 448
_LEAST_SCALED = 1e-35  # below this a block's scale would overflow float32
_VALUES_AT_ONCE = 1 << 18


class Encoder(Elementwise, frozen=True, tag="Encoder"):
    """Each element is made from its own run of the weight's values."""

    source: Data
    dtype: str
    label: str

    def run_length(self) -> int:
        raise NotImplementedError

    def encode(self, runs: Any) -> Any:
        raise NotImplementedError

    def inputs(self) -> Sequence[Data]:
        return (self.source,)

    def read_elements(self, first: int, out: memoryview, context: ReadContext) -> None:
        import numpy as np

        length, target = self.run_length(), np.frombuffer(out, np.uint8)
        target = target.reshape(-1, self.element_size())
        step, size = max(_VALUES_AT_ONCE // length, 1), length * dtypes.ITEM_SIZES[self.dtype]
        for start in range(0, len(target), step):
            piece = target[start : start + step]
            raw = np.empty((len(piece), size), np.uint8)
            self.source.read_into((first + start) * size, raw.reshape(-1).data, context)
            with np.errstate(all="ignore"):
                runs = raw.view(dtypes.to_numpy(self.dtype)).astype(np.float32)
                if not np.isfinite(runs).all():
                    raise self.refusal("has NaN or infinite values")
                piece[:] = self.encode(runs).reshape(len(piece), -1).view(np.uint8)

    def refusal(self, fault: str) -> Error:
        return Error(
            f"{self.label} {fault}, which would ruin the others in their block; "
            "`undo` the `quantize`, then repair it or pass it to --skip"
        )


class Float8Codes(Encoder, frozen=True, tag="Float8Codes"):
    """A run is one row of blocks, which divide the matrix. The arithmetic is transformers' own."""

    width: int
    block: Block

    def run_length(self) -> int:
        return self.block[0] * self.width

    def element_size(self) -> int:
        return self.run_length()

    def _factors(self, runs: Any) -> tuple[Any, Any]:
        import numpy as np

        blocks = runs.reshape(len(runs), self.block[0], -1, self.block[1])
        largest = np.abs(blocks).max(axis=1, keepdims=True).max(axis=3, keepdims=True)
        # torch divides a number by a tensor through the reciprocal, which rounds differently.
        return blocks, np.where(largest > _LEAST_SCALED, 1 / largest * _LARGEST_FLOAT8, 1)

    def encode(self, runs: Any) -> Any:
        blocks, factors = self._factors(runs)
        blocks *= factors
        return blocks.clip(-_LARGEST_FLOAT8, _LARGEST_FLOAT8).astype(dtypes.to_numpy(FLOAT8))


class Float8Scales(Float8Codes, frozen=True, tag="Float8Scales"):
    def element_size(self) -> int:
        return 4 * (self.width // self.block[1])

    def encode(self, runs: Any) -> Any:
        return 1 / self._factors(runs)[1]


class GgmlCodes(Encoder, frozen=True, tag="GgmlCodes"):
    """Blocks that start with their scale as a float16, as those of Q8_0 and Q4_0 do."""

    code: int

    def run_length(self) -> int:
        return ggml.block_layout(self.code)[1]

    def element_size(self) -> int:
        return ggml.block_layout(self.code)[2]

    def encode(self, runs: Any) -> Any:
        import numpy as np

        blocks = ggml.quantize(runs, self.code)
        if not np.isfinite(blocks[:, :2].view(np.float16)).all():
            raise self.refusal("has values too large for a float16 scale")
        return blocks
