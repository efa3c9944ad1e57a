"""GGUF's quantized blocks, decoded a range at a time by the gguf package."""

from functools import cache
from typing import Any

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.encoding import Decoded, Encoding
from graftd_daemon.core.tensor.tensor import Encoded
from graftd_protocol.errors import Error, UnreadFormatError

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
        raise UnreadFormatError(
            f"it has tensors of type {code}, which the gguf package does not know; "
            "try `pip install -U gguf`"
        ) from None
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    return kind.name, elements, nbytes


def _dequantize(raw: bytes, code: int) -> Any:
    import numpy as np

    gguf = _package()
    return gguf.dequantize(np.frombuffer(raw, np.uint8), gguf.GGMLQuantizationType(code)).ravel()


def quantize(values: Any, code: int) -> Any:
    """The bytes of the blocks for each row of a float32 array."""
    gguf = _package()
    return gguf.quantize(values, gguf.GGMLQuantizationType(code))


@cache
def _can_decode(code: int) -> bool:
    try:
        _dequantize(bytes(block_layout(code)[2]), code)
    except NotImplementedError:
        return False
    return True


def code_of(tensor: Encoded) -> int:
    [code] = tensor.settings
    assert isinstance(code, int)
    return code


class GgmlBlocks(Encoding, frozen=True, tag="GgmlBlocks"):
    """GGUF's blocks. The one part is their bytes, and the one setting is their type's number."""

    stands_for_values = True

    def dtype_of(self, tensor: Encoded) -> str | None:
        return "float32" if _can_decode(code_of(tensor)) else None

    def block_size(self, tensor: Encoded) -> int:
        return block_layout(code_of(tensor))[1]

    def decode(self, data: Decoded, first: int, count: int, context: ReadContext) -> Any:
        code, blocks = code_of(data.tensor), readable(data.tensor.parts[0], context)
        _, elements, size = block_layout(code)
        raw = blocks.read(first // elements * size, count // elements * size, context)
        return _dequantize(raw, code)
