"""GGUF's quantized blocks, decoded a range at a time by the gguf package."""

from functools import cache
from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import Elementwise
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor, dense
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import map_tensors
from graftd_daemon.core.values import Value
from graftd_protocol.errors import Error, FormatError
from graftd_protocol.paths import Path

ENCODING = "gguf"


def _package() -> Any:
    try:
        import gguf
    except ImportError:
        raise Error(
            'quantized GGUF tensors need the gguf extra: run `pip install ".[gguf]"` in your '
            "clone of graftd"
        ) from None
    return gguf


@cache
def block_layout(code: int) -> tuple[str, int, int]:
    """A type's name, and the elements and the bytes in one of its blocks."""
    gguf = _package()
    try:
        kind = gguf.GGMLQuantizationType(code)
    except ValueError:
        raise FormatError(
            f"it has tensors of type {code}, which the gguf package does not know; "
            "try `pip install -U gguf`"
        ) from None
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    return kind.name, elements, nbytes


def _dequantize(raw: bytes, code: int) -> memoryview:
    import numpy as np

    gguf = _package()
    with np.errstate(all="ignore"):  # an infinite scale is for `check` to report
        values = gguf.dequantize(np.frombuffer(raw, np.uint8), gguf.GGMLQuantizationType(code))
    return np.ascontiguousarray(values, np.float32).data.cast("B")


@cache
def _can_decode(code: int) -> bool:
    try:
        _dequantize(bytes(block_layout(code)[2]), code)
    except NotImplementedError:
        return False
    return True


class DecodedBlocks(Elementwise, frozen=True):
    blocks: Tensor
    code: int

    def element_size(self) -> int:
        return 4 * block_layout(self.code)[1]

    def read_elements(self, first: int, out: memoryview) -> None:
        size, count = block_layout(self.code)[2], len(out) // self.element_size()
        out[:] = _dequantize(readable(self.blocks).read(first * size, count * size), self.code)


def code_of(tensor: Encoded) -> int:
    [code] = tensor.settings
    assert isinstance(code, int)
    return code


def decode(tensor: Encoded) -> Tensor | None:
    """As float32. None for the few types that the package cannot decode."""
    if not _can_decode(code_of(tensor)):
        return None
    data = DecodedBlocks(4 * tensor.count, tensor.parts[0], code_of(tensor))
    return dense(data, "float32", tensor.shape)


def decoded(value: Value | None) -> Value | None:
    """Blocks as their values, and anything else as it is."""
    if isinstance(value, Encoded) and value.encoding == ENCODING:
        return decode(value) or value
    return value


def decode_all(root: Node) -> Node:
    def plain(tensor: AnyTensor, _: Path | None) -> AnyTensor:
        if isinstance(tensor, Encoded) and tensor.encoding == ENCODING and (new := decode(tensor)):
            progress.warn("quantized GGUF tensors are written as their decoded values")
            return new
        return tensor

    return map_tensors(root, plain)
