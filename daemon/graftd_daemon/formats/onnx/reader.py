"""An ONNX model as a tree of operations and constants."""

from collections.abc import Iterator

from msgspec.structs import replace

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.values import Value
from graftd_daemon.formats.api import Candidate, Checkpoint
from graftd_daemon.formats.onnx import constants, external, ir_version, schema, subgraphs
from graftd_daemon.formats.onnx.dialect import OnnxDialect
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.graph import layout, validity
from graftd_daemon.graph.model import (
    CONSTANT,
    INPUT,
    OUTPUT,
    Declaration,
    Fields,
    Operation,
    carrying,
)
from graftd_protocol.errors import FormatError, TruncatedError

Entry = tuple[Operation, AnyTensor | None]


def _initializer(message: wire.Message) -> Entry:
    fields = wire.parse(message)
    name, fields = schema.name_of(fields, schema.TENSOR_NAME), wire.without(fields, (8,))
    tensor, others = constants.decode(fields, name) or (None, fields)
    operation = Operation(
        "",
        schema.INITIALIZER_OP,
        kind=CONSTANT,
        outputs=(name,),
        tensor_fields=others,
        dtype=tensor.dtype if tensor else None,
    )
    return operation, tensor


def _constant(operation: Operation) -> Entry:
    """Take the tensor out of a Constant node, which keeps the rest of its attribute."""
    operation, fields = replace(operation, kind=CONSTANT), operation.fields
    places = [index for index, (tag, _) in enumerate(fields) if tag == schema.ATTRIBUTE]
    attribute = wire.parse(fields[places[0]][1]) if len(places) == 1 else ()
    held = wire.last(attribute, schema.HELD_TENSOR, None)
    found = None if held is None else constants.decode(wire.parse(held), operation.label)
    if found is None:
        return operation, None
    gap = schema.ATTRIBUTE, wire.without(attribute, (5,))
    fields = (*fields[: places[0]], gap, *fields[places[0] + 1 :])
    return replace(operation, fields=fields, tensor_fields=found[1], dtype=found[0].dtype), found[0]


def _nodes(messages: list[wire.Message]) -> Iterator[Entry]:
    known: dict[wire.Message, tuple[Fields, tuple[str, ...], tuple[str, ...]]] = {}
    task = progress.current()
    for message in messages:
        (inputs, outputs, names, ops), rest = wire.leading_strings(message, 4)
        shared = known.get(rest)
        if shared is None:
            task.advance()
            fields = wire.parse(rest)
            if min(fields, key=wire.tag_of, default=(99, 0))[0] < schema.ATTRIBUTE:
                (inputs, outputs, names, ops), rest = wire.leading_strings(wire.parse(message), 4)
                fields = wire.parse(rest)
            shared = known[rest] = fields, *subgraphs.names_within(fields)
        if not ops or ops[-1] in (schema.INPUT_OP, schema.INITIALIZER_OP, schema.SPARSE_OP):
            raise FormatError("the file is damaged: a node lacks its operation")
        operation = Operation(
            names[-1] if names else "",
            ops[-1],
            tuple(inputs),
            shared[0],
            outputs=tuple(outputs) or ("",),
            captures=shared[1],
            inner_names=shared[2],
        )
        is_constant = operation.op == "Constant" and len(outputs) == 1
        if is_constant and schema.name_of(shared[0], schema.DOMAIN) in schema.OWN_DOMAINS:
            yield _constant(operation)
        else:
            yield operation, None


def _declarations(graph: Fields) -> dict[str, list[Declaration]]:
    found: dict[str, list[Declaration]] = {}
    for order, (tag, value) in enumerate(graph):
        if tag in schema.ROLES:
            fields = wire.parse(value)
            name, rest = schema.name_of(fields), wire.without(fields, (1,))
            found.setdefault(name, []).append(Declaration(schema.ROLES[tag], order, name, rest))
    return found


def _entries(graph: Fields, declared: dict[str, list[Declaration]]) -> Iterator[tuple[str, Value]]:
    """Yield a graph's labelled values, taking their declarations out of `declared`."""
    stored = list(map(_initializer, wire.every(graph, schema.INITIALIZER)))
    for fields in map(wire.parse, wire.every(graph, schema.SPARSE_INITIALIZER)):
        outputs = (schema.sparse_name(fields),)
        sparse = Operation("", schema.SPARSE_OP, (), fields, kind=CONSTANT, outputs=outputs)
        stored.append((sparse, None))
    defaults = {operation.outputs[0] for operation, _ in stored}
    inputs: list[Entry] = [
        (Operation("", schema.INPUT_OP, kind=INPUT, outputs=(name,)), None)
        for name, group in declared.items()
        if name not in defaults and any(each.role == INPUT for each in group)
    ]
    for entries in (inputs, stored, _nodes(wire.every(graph, schema.NODE))):
        for operation, tensor in entries:
            if own := [each for name in operation.outputs for each in declared.pop(name, ())]:
                operation = replace(operation, declarations=tuple(own))
            yield operation.label, operation if tensor is None else carrying(tensor, operation)


def _opset(model: Fields) -> int:
    imports = list(map(wire.parse, wire.every(model, schema.OPSET)))
    if not imports and wire.last(model, schema.IR_VERSION, 0) >= 3:
        raise TruncatedError("the file is truncated: it ends before its list of operator sets")
    own = (each for each in imports if schema.name_of(each) in schema.OWN_DOMAINS)
    return max((wire.last(each, wire.number(2), 1) for each in own), default=1)


def read(candidate: Candidate) -> Checkpoint:
    files = external.DataFiles(candidate)
    model = wire.parse(candidate.file.extent(), is_file=True)
    if not wire.every(model, schema.GRAPH):
        raise TruncatedError("the file is truncated, or is not an ONNX model: it has no graph")
    model = files.attach(tuple((t, wire.parse(v) if t == schema.GRAPH else v) for t, v in model))
    graph = tuple([field for part in wire.every(model, schema.GRAPH) for field in part])
    declared = _declarations(graph)
    entries = list(_entries(graph, declared))
    if lost := [d.name for group in declared.values() for d in group if d.role == OUTPUT]:
        raise FormatError(f"the file is damaged: no node gives its output {lost[0]}")
    dialect = OnnxDialect(
        model=wire.without(model, (7,)),
        graph=wire.without(graph, (1, 5, 11, 12, 13, 15)),
        opset=_opset(model),
    )
    root = ir_version.attach(layout.plant(dialect, entries), wire.last(model, schema.IR_VERSION, 0))
    sources = (candidate.file, *files.files.values())
    return Checkpoint(
        root, "onnx", candidate.path, sources, files.nbytes, validity.problems_of(root)
    )
