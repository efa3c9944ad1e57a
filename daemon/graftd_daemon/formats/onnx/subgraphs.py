"""The bodies of If, Loop and Scan, which read values of the enclosing graph by name."""

from collections.abc import Callable, Mapping

from graftd_daemon.core.limits import MAX_MESSAGE_DEPTH
from graftd_daemon.formats.onnx import schema
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.graph.model import INPUT, OUTPUT, Fields
from graftd_protocol.errors import FormatError


def bodies(node: Fields) -> list[Fields]:
    attributes = map(wire.parse, wire.every(node, schema.ATTRIBUTE))
    return [wire.parse(v) for fields in attributes for tag, v in fields if tag in schema.SUBGRAPHS]


def _defined(graph: Fields) -> set[str]:
    names = set[str]()
    for tag, value in graph:
        if tag == schema.NODE:
            names.update(map(wire.text, wire.every(wire.parse(value), schema.NODE_OUTPUT)))
        elif tag == schema.INITIALIZER:
            names.add(schema.name_of(value, schema.TENSOR_NAME))
        elif tag == schema.SPARSE_INITIALIZER:
            names.add(schema.sparse_name(value))
        elif schema.ROLES.get(tag) == INPUT:
            names.add(schema.name_of(value))
    return names


def names_within(node: Fields, depth: int = 0) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that a node's subgraphs read from outside, and those that they define."""
    if depth > MAX_MESSAGE_DEPTH // 3:
        raise FormatError("its subgraphs are nested too deeply")
    captured: list[str] = []
    inner: set[str] = set()
    for graph in bodies(node):
        own = _defined(graph) | {""}
        read = [schema.name_of(value) for tag, value in graph if schema.ROLES.get(tag) == OUTPUT]
        for member in map(wire.parse, wire.every(graph, schema.NODE)):
            deeper, deeper_own = names_within(member, depth + 1)
            read += *map(wire.text, wire.every(member, schema.NODE_INPUT)), *deeper
            inner.update(deeper_own)
        captured += [name for name in read if name not in own]
        inner |= own
    return tuple(dict.fromkeys(captured)), tuple(sorted(inner - {""}))


def _with_bodies(node: Fields, rewrite: Callable[[Fields], Fields]) -> Fields:
    def attribute(message: wire.Message) -> wire.Message:
        fields = wire.parse(message)
        if not any(tag in schema.SUBGRAPHS for tag, _ in fields):
            return message
        return tuple((t, rewrite(wire.parse(v)) if t in schema.SUBGRAPHS else v) for t, v in fields)

    return tuple((tag, attribute(v) if tag == schema.ATTRIBUTE else v) for tag, v in node)


def _renamed_at(fields: Fields, wanted: int, names: Mapping[str, str]) -> Fields:
    def rename(value: bytes) -> bytes:
        return names.get(old := wire.text(value), old).encode()

    return tuple((tag, rename(value) if tag == wanted else value) for tag, value in fields)


def renamed(node: Fields, names: Mapping[str, str]) -> Fields:
    """Rename the outer values that a node's subgraphs read."""

    def rewrite(graph: Fields) -> Fields:
        own = _defined(graph)
        outer = {old: new for old, new in names.items() if old not in own}
        fields = []
        for tag, value in graph:
            if tag == schema.NODE:
                value = renamed(_renamed_at(wire.parse(value), schema.NODE_INPUT, outer), outer)
            elif tag in schema.ROLES:
                value = _renamed_at(wire.parse(value), schema.NAME, outer)
            fields.append((tag, value))
        return tuple(fields)

    return _with_bodies(node, rewrite)
