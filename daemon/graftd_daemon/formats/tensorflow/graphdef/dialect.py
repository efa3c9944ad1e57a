"""What the shared graph model needs to know of TensorFlow's nodes."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from msgspec.structs import replace

from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.formats.tensorflow import types
from graftd_daemon.formats.tensorflow.graphdef import attributes, inference
from graftd_daemon.formats.tensorflow.graphdef.attributes import attribute
from graftd_daemon.graph.model import CONSTANT, INPUT, Fields, Operation
from graftd_daemon.graph.rules import GraphConventions
from graftd_daemon.graph.signals import Signal
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_LEGAL_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*\Z")


@cache
def typed(key: str, dtype: str | None) -> wire.Field:
    return wire.flat(attribute(key, (attributes.TYPE, attributes.dtype_code(dtype))))[0]


class GraphDefDialect(GraphConventions, frozen=True, tag="GraphDefDialect"):
    """`fields` are all of the GraphDef but its nodes: versions, functions and the unknown."""

    format = "graphdef"
    separator = "/"
    numbers_outputs = True
    loop_ops = ("NextIteration", "RefNextIteration")

    fields: Fields = ()

    def name_at(self, path: Path, like: str = "") -> str:
        name = "/".join(path)
        if not _LEGAL_NAME.match(name):
            raise UsageError(
                f"TensorFlow would refuse the name {name!r}; use letters, digits, _, - and ., "
                "and start with a letter or a digit"
            )
        return name

    def named(self, operation: Operation, name: str, copied: bool) -> tuple[str, tuple[str, ...]]:
        return name, ()

    def relinked(self, operation: Operation, names: Mapping[str, str | None]) -> Operation:
        mentions = tuple(filter(None, (names.get(name, name) for name in operation.mentions)))
        fields = attributes.colocating(operation.fields, mentions)
        return replace(operation, mentions=mentions, fields=fields)

    def attributes(self, operation: Operation) -> dict[str, Any]:
        found = attributes.decode(operation.fields)
        if "dtype" in found and operation.dtype:
            found["dtype"] = operation.dtype
        device = wire.text(wire.last(operation.fields, attributes.DEVICE))
        return found | ({"device": device} if device else {})

    def infer(self, operation: Operation, inputs: Sequence[Signal]) -> tuple[Signal, ...]:
        found = attributes.decode(operation.fields)
        # Before version 22, a placeholder of unknown shape was written as a scalar.
        versions = wire.parse(wire.last(self.fields, wire.block(4)))
        if operation.op == "Placeholder" and wire.last(versions, wire.number(1), 0) <= 21:
            found["shape"] = found.get("shape") or None
        return inference.infer(operation.op, inputs, found)

    def without_hints(self, operation: Operation) -> Operation:
        fields = tuple(f for f in operation.fields if not _is_hint(f))
        return operation if fields == operation.fields else replace(operation, fields=fields)

    def holds(self, tensor: AnyTensor) -> bool:
        return types.holds(tensor)

    def constant(self, name: str, dtype: str) -> Operation:
        fields = typed("dtype", dtype), attribute("value")
        return Operation(name, "Const", (), fields, kind=CONSTANT, dtype=dtype)

    def placeholder(self, name: str, signal: Signal) -> Operation:
        shape = attribute("shape", (attributes.SHAPE, attributes.shape_fields(signal.shape)))
        fields = wire.flat(typed("dtype", signal.dtype), shape)
        return Operation(name, "Placeholder", (), fields, kind=INPUT)

    def cast(self, name: str, source: str, old: str, new: str) -> Operation:
        return Operation(name, "Cast", (source,), (typed("DstT", new), typed("SrcT", old)))


def _is_hint(field: wire.Field) -> bool:
    is_ruled_out = isinstance(field[1], bytes) and attributes.SHAPES not in field[1]
    return not is_ruled_out and attributes.key_of(field) == attributes.SHAPES
