"""Tensors to and from TensorFlow's TensorProto, with long contents left in the file."""

from functools import lru_cache
from math import prod

from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape
from graftd_daemon.formats.protobuf import elements, wire
from graftd_daemon.formats.protobuf.elements import Listing
from graftd_daemon.formats.tensorflow import types
from graftd_daemon.formats.tensorflow.graphdef import attributes
from graftd_daemon.graph.model import Fields

_DTYPE, _SHAPE, _CONTENT = wire.number(1), wire.block(2), wire.block(4)
STRINGS = 8
_OWN_FIELDS = frozenset((1, 2, *range(4, 19)))
_LISTINGS = {
    "float32": Listing(5, 4),
    "float64": Listing(6, 8),
    "complex64": Listing(9, 4),
    "int64": Listing(10),
    "bool": Listing(11),
    "complex128": Listing(12, 8),
    "float16": Listing(13),
    "bfloat16": Listing(13),
    "uint32": Listing(16),
    "uint64": Listing(17),
    **{dtype: Listing(18, 1) for dtype in types.CODES if dtype.startswith("float8")},
}


def listing_of(dtype: str) -> Listing:
    return _LISTINGS.get(dtype, Listing(7))


@lru_cache(maxsize=1024)
def _shape(raw: bytes) -> Shape:
    return elements.checked_shape(attributes.sizes(wire.parse(raw)), "a constant")


def decode(fields: Fields, label: str) -> tuple[AnyTensor, Fields] | None:
    """The tensor and its other fields; None if only TensorFlow can make sense of it."""
    last = dict(fields)
    dtype, content = types.DTYPES.get(last.get(_DTYPE, 0), "variant"), last.get(_CONTENT)
    shape, size = _shape(wire.as_bytes(last.get(_SHAPE, b""))), types.item_size(dtype)
    form = "graphdef", dtype, shape
    if dtype == strings.STRING and not content:
        data = elements.listed_strings(fields, STRINGS, form, label)
    elif size is None:
        return None
    elif content:
        data = wire.as_data(content)
    else:
        data = elements.listed(fields, listing_of(dtype), size, prod(shape), form)
    if size and data.nbytes != size * prod(shape):
        raise elements.wrong_size(label, dtype, shape, data.nbytes)
    return types.tensor_over(data, dtype, shape), wire.without(fields, _OWN_FIELDS)


def encode(
    tensor: AnyTensor, others: Fields, label: str, context: ReadContext, with_values: bool = True
) -> Fields:
    values = (
        elements.value_fields(tensor, "graphdef", 4, STRINGS, label, context) if with_values else ()
    )
    code, shape = attributes.dtype_code(tensor.dtype), attributes.shape_fields(tensor.shape)
    return wire.in_order((_DTYPE, code), (_SHAPE, shape), *values, *others)
