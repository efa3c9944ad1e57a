"""From what a user writes to the nodes and outputs that it means."""

from graftd_daemon.core import tree
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.graph.splice import RenameValue
from graftd_daemon.graph.validity import spelled
from graftd_daemon.graph.view import Graph, Port, Vertex, dialect_of, graph_of, split_number
from graftd_protocol import paths
from graftd_protocol.errors import ExistsError, NotFoundError, UsageError
from graftd_protocol.paths import Path


def below(graph: Graph, scopes: list[Path]) -> list[Vertex]:
    wanted, depths = set(scopes), {len(scope) for scope in scopes}
    found = {v for depth in depths for v in graph.vertices if v.path[:depth] in wanted}
    return sorted(found, key=lambda vertex: vertex.rank)


def _by_name(graph: Graph, text: str) -> Port | None:
    """Find a value by its name in the file, which the client has made an absolute path."""
    name = paths.unescape(text)
    return graph.port(name[1:]) or graph.port(name) or graph.port(name.removeprefix("//"))


def locate(graph: Graph, text: str) -> list[Path]:
    """Find nodes and scopes by path or pattern, or a node by the name of one of its outputs."""
    try:
        return [path for path, _ in select.select(graph.root, text)]
    except NotFoundError:
        if port := _by_name(graph, text):
            return [port.vertex.path]
        raise


def value_renaming(root: Node, text: str, destination: str) -> RenameValue | None:
    """The change that renames a value, if `text` names one and not its node."""
    dialect = dialect_of(root)
    if dialect is None or dialect.numbers_outputs:
        return None
    port = _by_name(graph_of(root), text)
    if port is None or port.name == port.vertex.operation.label:
        return None
    names = paths.parse(destination)
    if tree.find(root, names) is not None:
        raise ExistsError(f"{paths.spell(names)} is a node or a scope; choose another name")
    return RenameValue(port.vertex.path, port.name, dialect.name_at(("/".join(names),)))


def _scope_output(graph: Graph, path: Path) -> Port:
    members = below(graph, [path])
    inside = set(members)
    exits = [
        port
        for vertex in members
        for port in graph.used(vertex, (c for c in graph.consumers(vertex) if c not in inside))
    ] or [Port(vertex) for vertex in members if not graph.consumers(vertex)]
    exits = [port for port in exits if not graph.is_static(port.vertex)] or exits
    if len(exits) != 1:
        raise UsageError(f"{paths.spell(path)} is a scope; name one of its nodes: {spelled(exits)}")
    return exits[0]


def outputs(graph: Graph, text: str) -> list[Port]:
    """Find outputs by `NODE`, `NODE:1`, the name of a value, or a scope that has one output."""
    at = graph.wiring.at
    try:
        found = [path for path, _ in select.select(graph.root, text)]
    except NotFoundError:
        port, (node, number) = _by_name(graph, text), split_number(text)
        if port is None and node == text:
            raise
        port = port or Port(output(graph, node).vertex, number)
        signals, operation = graph.signals(port.vertex), port.vertex.operation
        is_counted = operation.outputs or any(signal.dtype for signal in signals)
        if is_counted and (port.number >= len(signals) or not port.name):
            raise NotFoundError(f"{port.vertex} has no output {port.number}") from None
        return [port]
    return [Port(at[path]) if path in at else _scope_output(graph, path) for path in found]


def output(graph: Graph, text: str) -> Port:
    return select.only(outputs(graph, text), text)


def node(graph: Graph, text: str) -> Vertex:
    path = select.only(locate(graph, text), text)
    if path not in graph.wiring.at:
        names = spelled(below(graph, [path]))
        raise UsageError(f"{paths.spell(path)} is a scope; name one of its nodes: {names}")
    return graph.wiring.at[path]
