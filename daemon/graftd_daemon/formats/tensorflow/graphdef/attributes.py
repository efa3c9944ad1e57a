"""The attributes of a NodeDef."""

from typing import Any

from graftd_daemon.core.limits import MAX_RANK
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.formats.protobuf.wire import Field, Message, block, number
from graftd_daemon.formats.tensorflow import types
from graftd_daemon.graph.model import Fields
from graftd_daemon.graph.signals import Dims, Signal
from graftd_protocol.errors import FormatError, UsageError

DEVICE, ATTRIBUTE = block(4), block(5)
KEY, VALUE = block(1), block(2)
LIST, STRING, TYPE, SHAPE, TENSOR = block(1), block(2), number(6), block(7), block(8)
COLOCATION, SHAPES = b"_class", b"_output_shapes"
_LOCATION = b"loc:@"


def key_of(field: Field) -> bytes | None:
    return wire.as_bytes(wire.last(wire.parse(field[1]), KEY)) if field[0] == ATTRIBUTE else None


def value_of(field: Field) -> Fields:
    return wire.parse(wire.last(wire.parse(field[1]), VALUE))


def attribute(key: str | bytes, *value: Field) -> Field:
    return ATTRIBUTE, ((KEY, key.encode() if isinstance(key, str) else key), (VALUE, value))


def dtype_name(code: int) -> str:
    try:
        return types.dtype_of(code)
    except FormatError:
        return f"type {code}"


def dtype_code(dtype: str | None) -> int:
    if dtype not in types.CODES:
        raise UsageError(f"a GraphDef cannot hold {dtype}; try float32, float16 or int32")
    return types.CODES[dtype]


def sizes(shape: Fields) -> list[int]:
    dims = wire.every(shape, block(2))
    return [wire.signed(wire.last(wire.parse(dim), number(1), 0)) for dim in dims]


def read_shape(message: Message) -> Dims | None:
    fields = wire.parse(message)
    dims = tuple(size if size >= 0 else None for size in sizes(fields))
    return None if wire.last(fields, number(3), 0) or len(dims) > MAX_RANK else dims


def shape_fields(shape: Dims | None) -> Fields:
    if shape is None:
        return ((number(3), 1),)
    known = (size if isinstance(size, int) else -1 for size in shape)
    return tuple((block(2), ((number(1), size),) if size else ()) for size in known)


def _tensor_summary(message: Message) -> str:
    fields = wire.parse(message)
    dtype = dtype_name(wire.last(fields, number(1), 0))
    return f"<{Signal(dtype, read_shape(wire.last(fields, block(2))))}>"


def _items(fields: Fields, function_field: int) -> list[Any]:
    """List an attribute's values. One value and a list share field numbers, except functions."""
    functions = map(wire.parse, wire.every(fields, block(function_field)))
    return [
        *(wire.as_bytes(s).decode("utf-8", "backslashreplace") for s in wire.every(fields, STRING)),
        *wire.integers(fields, 3),
        *wire.floats(fields, 4),
        *map(bool, wire.integers(fields, 5)),
        *map(dtype_name, wire.integers(fields, 6)),
        *map(read_shape, wire.every(fields, SHAPE)),
        *map(_tensor_summary, wire.every(fields, TENSOR)),
        *(wire.text(wire.last(function, block(1))) for function in functions),
    ]


def decode(fields: Fields) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in fields:
        if (key := key_of(field)) is not None and (value := value_of(field)):
            if value[-1][0] == LIST:
                found[wire.text(key)] = _items(wire.parse(value[-1][1]), 9)
            else:
                found[wire.text(key)] = next(reversed(_items(value, 10)), None)
    return found


def _classes(field: Field) -> list[bytes]:
    listed = wire.parse(wire.last(value_of(field), LIST))
    return [wire.as_bytes(each) for each in wire.every(listed, STRING)]


def colocated(fields: Fields) -> tuple[str, ...]:
    classes = (each for f in fields if key_of(f) == COLOCATION for each in _classes(f))
    return tuple(wire.text(c[len(_LOCATION) :]) for c in classes if c.startswith(_LOCATION))


def colocating(fields: Fields, names: tuple[str, ...]) -> Fields:
    """The same fields, colocated with these nodes instead."""
    kept = []
    for field in fields:
        if key_of(field) != COLOCATION:
            kept.append(field)
            continue
        classes = [_LOCATION + name.encode() for name in names]
        classes += [each for each in _classes(field) if not each.startswith(_LOCATION)]
        if classes:
            kept += wire.flat(attribute(COLOCATION, (LIST, tuple((STRING, c) for c in classes))))
    return tuple(kept)
