"""The numbers in onnx.proto, and its small messages: attributes and the types of values."""

from typing import Any

from graftd_daemon.core.limits import MAX_RANK
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.formats.protobuf.wire import Field, Message, block, number
from graftd_daemon.graph.model import HINT, INPUT, OUTPUT, Fields
from graftd_daemon.graph.signals import UNKNOWN, Dim, Signal
from graftd_protocol.errors import UsageError

IR_VERSION, GRAPH, OPSET = number(1), block(7), block(8)  # of a model
NODE, INITIALIZER, SPARSE_INITIALIZER = block(1), block(5), block(15)  # of a graph
ROLES = {block(11): INPUT, block(12): OUTPUT, block(13): HINT}
NODE_INPUT, NODE_OUTPUT, NODE_NAME, OP, ATTRIBUTE, DOMAIN = map(block, (1, 2, 3, 4, 5, 7))
NAME, TYPE = block(1), block(2)  # of a value's declaration; an attribute's name is there too
HELD_TENSOR, SUBGRAPHS, ATTRIBUTE_TYPE = block(5), (block(6), block(11)), number(20)
DATA_TYPE, TENSOR_NAME, RAW_DATA = number(2), block(8), block(9)  # of a tensor
EXTERNAL_DATA, DATA_LOCATION = block(13), number(14)
SPARSE_VALUES = block(1)
OWN_DOMAINS = ("", "ai.onnx")

# What the graph lists apart from its nodes, as operations. No real one has a space or is lowercase.
INPUT_OP, INITIALIZER_OP, SPARSE_OP = "input", "initializer", "sparse initializer"

_NAMES = """float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4
float4_e2m1fn float8_e8m0fnu uint2 int2"""
DTYPES = dict(enumerate(_NAMES.split(), 1))
CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_code(dtype: str | None) -> int:
    if dtype not in CODES:
        raise UsageError(f"ONNX cannot hold {dtype}; try float32, float16 or int64")
    return CODES[dtype]


def name_of(message: Message, tag: int = NAME) -> str:
    return wire.text(wire.last(wire.parse(message), tag))


def sparse_name(message: Message) -> str:
    return name_of(wire.last(wire.parse(message), SPARSE_VALUES), TENSOR_NAME)


def _dim(message: Message) -> Dim:
    fields = wire.parse(message)
    size = wire.signed(wire.last(fields, number(1), 2**64 - 1))
    return size if size >= 0 else wire.text(wire.last(fields, block(2))) or None


def declared_signal(declaration: Fields) -> Signal:
    tensor_type = wire.last(wire.parse(wire.last(declaration, TYPE)), block(1), None)
    if tensor_type is None:
        return UNKNOWN
    fields = wire.parse(tensor_type)
    dtype, shape = DTYPES.get(wire.last(fields, number(1), 0)), wire.last(fields, block(2), None)
    dims = None if shape is None else tuple(map(_dim, wire.every(wire.parse(shape), block(1))))
    return Signal(dtype, None if dims and len(dims) > MAX_RANK else dims)


def type_fields(signal: Signal) -> Fields:
    """The fields that declare a value of this dtype and shape, without its name."""
    if signal.dtype is None:
        return ()

    def dim(size: Dim) -> Fields:
        if isinstance(size, str):
            return ((block(2), size.encode()),)
        return () if size is None else ((number(1), size),)

    tensor_type: Fields = ((number(1), dtype_code(signal.dtype)),)
    if signal.shape is not None:
        tensor_type += ((block(2), tuple((block(1), dim(size)) for size in signal.shape)),)
    return wire.flat((TYPE, ((block(1), tensor_type),)))


def tensor_signal(tensor: Message, dims_field: int = 1) -> Signal:
    fields = wire.parse(tensor)
    dims = tuple(wire.integers(fields, dims_field))
    return Signal(DTYPES.get(wire.last(fields, DATA_TYPE, 0)), dims[:MAX_RANK])


def integer_attribute(name: str, value: int) -> Field:
    return wire.flat((ATTRIBUTE, ((NAME, name), (number(3), value), (ATTRIBUTE_TYPE, 2))))[0]


def _string(value: bytes) -> str:
    return wire.as_bytes(value).decode("utf-8", "backslashreplace")


def _subgraph_summary(message: Message) -> str:
    fields = wire.parse(message)
    return f"<graph {name_of(fields, block(2))} of {len(wire.every(fields, NODE))} nodes>"


def _attribute_value(fields: Fields) -> Any:
    kind = wire.last(fields, ATTRIBUTE_TYPE, 0)
    single = [
        *wire.floats(fields, 2),
        *wire.integers(fields, 3),
        *map(_string, wire.every(fields, block(4))),
        *map(tensor_signal, wire.every(fields, HELD_TENSOR)),
        *map(_subgraph_summary, wire.every(fields, SUBGRAPHS[0])),
    ]
    if single or kind < 6:
        # A proto3 writer leaves out a zero.
        return single[-1] if single else {1: 0.0, 2: 0, 3: ""}.get(kind, _several(fields) or None)
    return _several(fields)


def _several(fields: Fields) -> list[Any]:
    return [
        *wire.floats(fields, 7),
        *wire.integers(fields, 8),
        *map(_string, wire.every(fields, block(9))),
        *map(tensor_signal, wire.every(fields, block(10))),
        *map(_subgraph_summary, wire.every(fields, SUBGRAPHS[1])),
    ]


def attributes(node: Fields) -> dict[str, Any]:
    parsed = map(wire.parse, wire.every(node, ATTRIBUTE))
    found = {name_of(fields): _attribute_value(fields) for fields in parsed}
    return {name: value for name, value in found.items() if value is not None}
