"""TensorFlow's element types, and tensors of them."""

from math import prod
from typing import Any

from graftd_daemon.core import dtypes
from graftd_daemon.core.limits import MAX_RANK
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Shape, dense
from graftd_protocol.errors import FormatError, UnreadFormatError

# The DataType enumeration, under the names that `tf.DType` gives.
DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: "string",
    8: "complex64",
    9: "int64",
    10: "bool",
    11: "qint8",
    12: "quint8",
    13: "qint32",
    14: "bfloat16",
    15: "qint16",
    16: "quint16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    20: "resource",
    21: "variant",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
    29: "int4",
    30: "uint4",
    31: "int2",
    32: "uint2",
    33: "float4_e2m1fn",
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_REFERENCE = 100  # added to the code of a mutable tensor

# The encoding of a tensor whose type only TensorFlow has. Its one part is its stored bytes.
NATIVE = "tensorflow"


def dtype_of(code: int) -> str:
    dtype = DTYPES.get(code - _REFERENCE if code > _REFERENCE else code)
    if dtype is None:
        raise UnreadFormatError(
            f"it has a tensor of type number {code}, which graftd does not know"
        )
    return dtype


def item_size(dtype: str) -> int | None:
    """The bytes in one element, or None for the types whose elements vary in length."""
    if dtype in ("string", "variant", "resource"):
        return None
    return dtypes.ITEM_SIZES.get(dtype.removeprefix("q"), 1)


def shape_of(proto: Any) -> Shape:
    shape = tuple([dimension.size for dimension in proto.dim])
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or prod(shape) >= 2**63:
        raise FormatError(f"it has a tensor of the impossible shape {list(shape[:MAX_RANK])}")
    return shape


def tensor_over(data: Data, dtype: str, shape: Shape) -> AnyTensor:
    """A tensor of bytes that are laid out as in a checkpoint's data file."""
    if dtype in dtypes.ITEM_SIZES:
        return dense(data, dtype, shape)
    if dtype == strings.STRING:
        return strings.over(data, shape)
    return Encoded(fresh(), NATIVE, dtype, shape, (dense(data, "uint8", (data.nbytes,)),))


def holds(tensor: AnyTensor) -> bool:
    if isinstance(tensor, Encoded):
        return tensor.encoding in (strings.STRING, NATIVE)
    return tensor.dtype in CODES
