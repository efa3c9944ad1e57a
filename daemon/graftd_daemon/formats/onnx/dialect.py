"""What the shared graph model needs to know of ONNX's nodes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.onnx import constants, inference, ir_version, schema, subgraphs
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.graph.model import CONSTANT, HINT, INPUT, Declaration, Fields, Operation
from graftd_daemon.graph.rules import GraphConventions
from graftd_daemon.graph.signals import UNKNOWN, Signal, refined
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

LAST = 2**62  # the order of a declaration that an edit added
_CASTS_SINCE = {"bfloat16": 13, "float8": 19}


class OnnxDialect(GraphConventions, frozen=True, tag="OnnxDialect"):
    """ONNX's dialect. `model` is the model less its graph, and `graph` that less its nodes."""

    format = "onnx"
    separator = "."
    numbers_outputs = False

    model: Fields = ()
    graph: Fields = ()
    opset: int = 1

    def follow(self, before: Node, after: Node, change: Change) -> Iterable[Change]:
        yield from super().follow(before, after, change)
        ir_version.check(before, after, self.model, self.opset)

    def ir_version(self, root: Node) -> int:
        return ir_version.of(root) or int(wire.last(self.model, schema.IR_VERSION, 0))

    def opsets(self) -> list[tuple[str, int]]:
        imports = map(wire.parse, wire.every(self.model, schema.OPSET))
        return [(schema.name_of(i) or "ai.onnx", wire.last(i, wire.number(2), 1)) for i in imports]

    def name_at(self, path: Path, like: str = "") -> str:
        if not all(part.isprintable() for part in path):
            raise UsageError("a name in an ONNX model must be printable text")
        if "/" not in like:
            return ".".join(path)
        name = "/".join(path)
        if like.startswith("/"):  # as PyTorch exports them: /layer.0/Relu
            return "/" + re.sub(r"/(?=[0-9]+/)", ".", name)
        return name

    def named(self, operation: Operation, name: str, copied: bool) -> tuple[str, tuple[str, ...]]:
        label, is_node_name = operation.label, bool(operation.name and not operation.kind)
        outputs = []
        for index, old in enumerate(operation.outputs):
            if old == label and not (is_node_name and not copied and old in operation.results):
                outputs.append(name)
            elif old and copied:
                outputs.append(f"{name}_output_{index}")
            elif old.startswith((label + "_output_", label + ":")) and old not in operation.results:
                outputs.append(name + old[len(label) :])
            else:
                outputs.append(old)
        return name if is_node_name else "" if copied else operation.name, tuple(outputs)

    def relinked(self, operation: Operation, names: Mapping[str, str | None]) -> Operation:
        moved = {old: new for old in operation.captures if (new := names.get(old))}
        captures = tuple(dict.fromkeys(moved.get(name, name) for name in operation.captures))
        if hidden := set(moved.values()).intersection(operation.inner_names):
            raise UsageError(
                f"a subgraph of {operation.label} has its own {min(hidden)}; choose another name"
            )
        fields = subgraphs.renamed(operation.fields, moved)
        return replace(operation, captures=captures, fields=fields)

    def attributes(self, operation: Operation) -> dict[str, Any]:
        if operation.op in (schema.INITIALIZER_OP, schema.SPARSE_OP):
            return {}
        domain = schema.name_of(operation.fields, schema.DOMAIN)
        found = schema.attributes(operation.fields) | ({"domain": domain} if domain else {})
        return {key: f"<{v}>" if isinstance(v, Signal) else v for key, v in found.items()}

    def infer(self, operation: Operation, inputs: Sequence[Signal]) -> tuple[Signal, ...]:
        op, fields, count = operation.op, operation.fields, len(operation.outputs)
        if op == schema.SPARSE_OP:
            dtype = schema.tensor_signal(wire.last(fields, schema.SPARSE_VALUES)).dtype
            return (Signal(dtype, schema.tensor_signal(fields, 3).shape),)
        if (
            op == schema.INITIALIZER_OP
            or schema.name_of(fields, schema.DOMAIN) not in schema.OWN_DOMAINS
        ):
            return (UNKNOWN,) * count
        return inference.infer(op, inputs, schema.attributes(fields), count, self.opset)

    def declared(self, operation: Operation, index: int) -> Signal:
        signal = UNKNOWN
        for declaration in operation.declarations:
            if declaration.name == operation.outputs[index]:
                signal = refined(signal, schema.declared_signal(declaration.fields))
        return signal

    def without_hints(self, operation: Operation) -> Operation:
        kept = tuple(each for each in operation.declarations if each.role != HINT)
        return (
            operation if kept == operation.declarations else replace(operation, declarations=kept)
        )

    def declaration(self, role: str, order: int, name: str, signal: Signal) -> Declaration:
        return Declaration(role, order, name, schema.type_fields(signal))

    def holds(self, tensor: AnyTensor) -> bool:
        return constants.holds(tensor)

    def constant(self, name: str, dtype: str) -> Operation:
        return Operation("", schema.INITIALIZER_OP, kind=CONSTANT, outputs=(name,), dtype=dtype)

    def placeholder(self, name: str, signal: Signal) -> Operation:
        if signal.shape is None:
            raise UsageError(f"the shape of {name} is unknown, and ONNX needs one; give --shape")
        declared = (self.declaration(INPUT, LAST, name, signal),)
        return Operation("", schema.INPUT_OP, kind=INPUT, outputs=(name,), declarations=declared)

    def cast(self, name: str, source: str, old: str, new: str) -> Operation:
        first = max(_CASTS_SINCE.get(dtype.partition("_")[0], 6) for dtype in (old, new))
        if self.opset < first or "complex" in old + new:
            raise UsageError(f"this model's opset {self.opset} cannot cast {old} to {new}")
        fields = (schema.integer_attribute("to", schema.dtype_code(new)),)
        return Operation("", "Cast", (source,), fields, outputs=(name,))
