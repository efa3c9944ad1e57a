"""Tensors to and from ONNX's TensorProto."""

from math import prod

from graftd_daemon.core import dtypes
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, dense
from graftd_daemon.formats.onnx import schema
from graftd_daemon.formats.protobuf import elements, wire
from graftd_daemon.formats.protobuf.elements import Listing
from graftd_daemon.graph.model import Fields

_PACKED = "packed"  # the encoding of elements narrower than a byte
_PER_BYTE = {"uint4": 2, "int4": 2, "float4_e2m1fn": 2, "uint2": 4, "int2": 4}
_SEGMENT = wire.block(3)
_STRINGS = 6
_OWN_FIELDS = frozenset((1, 2, 4, 5, 6, 7, 9, 10, 11))
_INTEGERS = Listing(5)
_LISTINGS = {
    **dict.fromkeys(("float32", "complex64"), Listing(4, 4)),
    **dict.fromkeys(("float64", "complex128"), Listing(10, 8)),
    **dict.fromkeys(("uint32", "uint64"), Listing(11)),
    "int64": Listing(7),
}


def holds(tensor: AnyTensor) -> bool:
    is_plain = not isinstance(tensor, Encoded) or tensor.encoding in (_PACKED, strings.STRING)
    return is_plain and tensor.dtype in schema.CODES


def decode(fields: Fields, label: str) -> tuple[AnyTensor, Fields] | None:
    """Decode a TensorProto to a tensor and its other fields; None for an unknown type."""
    last = dict(fields)
    dtype, raw = schema.DTYPES.get(last.get(schema.DATA_TYPE, 0)), last.get(schema.RAW_DATA)
    if dtype is None or _SEGMENT in last:
        return None
    shape = elements.checked_shape(wire.integers(fields, 1), label)
    form, others = ("onnx", dtype, shape), wire.without(fields, _OWN_FIELDS)
    if dtype == strings.STRING:
        return strings.over(elements.listed_strings(fields, _STRINGS, form, label), shape), others
    size, count = dtypes.ITEM_SIZES.get(dtype, 1), -(-prod(shape) // _PER_BYTE.get(dtype, 1))
    if raw is None:
        data = elements.listed(fields, _LISTINGS.get(dtype, _INTEGERS), size, count, form)
    else:
        data = wire.as_data(raw)
    if data.nbytes != size * count:
        raise elements.wrong_size(label, dtype, shape, data.nbytes)
    if dtype in _PER_BYTE:
        return Encoded(fresh(), _PACKED, dtype, shape, (dense(data, "uint8", (count,)),)), others
    return dense(data, dtype, shape), others


def encode(
    tensor: AnyTensor, others: Fields, label: str, is_external: bool, context: ReadContext
) -> Fields:
    """Encode a TensorProto. An external one has raw data until `external.Spill` takes it."""
    values = elements.value_fields(tensor, "onnx", 9, _STRINGS, label, context)
    if is_external and tensor.dtype != strings.STRING:
        values = (schema.RAW_DATA, contents(tensor.parts[0])), (schema.DATA_LOCATION, 1)
    if is_external or wire.last(others, schema.DATA_LOCATION, 0):
        others = wire.without(others, (14,))
    dims = ((wire.number(1), size) for size in tensor.shape)
    code = schema.dtype_code(tensor.dtype)
    return wire.in_order(*dims, (schema.DATA_TYPE, code), *values, *others)
