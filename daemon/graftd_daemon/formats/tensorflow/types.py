"""TensorFlow's element types, and tensors from its `TensorProto`."""

from math import prod
from typing import Any

from graftd_daemon.core import dtypes
from graftd_daemon.core.limits import MAX_RANK
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import Data, Repeated, inline, join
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

# The field that lists a type's values, and the type of the numbers in it.
_LISTS = {
    "float32": ("float_val", "f4"),
    "float64": ("double_val", "f8"),
    "complex64": ("scomplex_val", "f4"),
    "complex128": ("dcomplex_val", "f8"),
    "int64": ("int64_val", "i8"),
    "uint32": ("uint32_val", "u4"),
    "uint64": ("uint64_val", "u8"),
    "bool": ("bool_val", "u1"),
    "float16": ("half_val", "u2"),
    "bfloat16": ("half_val", "u2"),
}


def dtype_of(code: int) -> str:
    dtype = DTYPES.get(code - _REFERENCE if code > _REFERENCE else code)
    if dtype is None:
        raise UnreadFormatError(
            f"it has a tensor of type number {code}, which graftd does not know"
        )
    return dtype


def item_size(dtype: str) -> int | None:
    """None for the types whose elements vary in length."""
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


def listed_bytes(proto: Any, dtype: str, size: int) -> bytes:
    """The elements that a `TensorProto` spells out, which may be fewer than its shape has."""
    import numpy as np

    if content := proto.tensor_content:
        return bytes(content)
    if dtype.startswith("float8"):
        return bytes(getattr(proto, "float8_val", b""))
    field, number = _LISTS.get(dtype, ("int_val", f"i{size}"))
    values = getattr(proto, field)
    is_narrowed = field in ("int_val", "half_val")
    return np.array(values, "i8" if is_narrowed else number).astype(number, copy=False).tobytes()


def from_proto(proto: Any, dtype: str | None = None, shape: Shape | None = None) -> AnyTensor:
    """The last value that is listed stands for all that follow it, and none stands for zeros."""
    dtype = dtype or dtype_of(proto.dtype)
    shape = shape_of(proto.tensor_shape) if shape is None else shape
    count, size = prod(shape), item_size(dtype)
    if dtype == strings.STRING:
        items = list(proto.string_val)[:count]
        if count - len(items) > 1 << 24:
            raise FormatError(f"it repeats one string {count:,} times")
        return strings.pack(items + (items[-1:] or [b""]) * (count - len(items)), shape)
    if size is None:
        return Encoded(fresh(), "opaque", dtype, shape, ())
    raw = listed_bytes(proto, dtype, size)
    missing = count * size - len(raw)
    if missing < 0 or missing % size or (missing and proto.tensor_content):
        raise FormatError(f"a {dtype} tensor of shape {list(shape)} has {len(raw):,} bytes")
    filler = Repeated(missing, raw[-size:] or bytes(size))
    return tensor_over(join([inline(raw), filler]), dtype, shape)
