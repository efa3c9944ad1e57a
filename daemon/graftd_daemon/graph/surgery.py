"""Rewire, replace and prune: each works out one checked `Splice`."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.graph import hints, validity
from graftd_daemon.graph.model import INPUT, OUTPUT, carrying
from graftd_daemon.graph.signals import Signal, agree, refined, reshapes
from graftd_daemon.graph.splice import Splice
from graftd_daemon.graph.view import Graph, Port, Vertex
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


def orphans(graph: Graph, cut: Collection[Vertex], spared: Collection[Vertex]) -> list[Vertex]:
    """Find the vertices that only the cut ones use."""
    gone, found = set(cut), []
    users: dict[Vertex, set[Vertex]] = {}
    pending = list(cut)
    for vertex in pending:
        for source in graph.sources(vertex):
            if source in gone or source in spared or source.operation.results:
                continue
            if source not in users:
                users[source] = set(graph.consumers(source))
            users[source].discard(vertex)
            if not users[source]:
                gone.add(source)
                found.append(source)
                pending.append(source)
    return found


def removal(vertices: Iterable[Vertex]) -> tuple[Path, ...]:
    """The paths of vertices to remove, with a notice of any graph inputs among them."""
    ordered = sorted(vertices, key=lambda vertex: vertex.rank)
    if inputs := [vertex for vertex in ordered if vertex.operation.kind == INPUT]:
        progress.notice(f"the graph no longer takes {validity.spelled(inputs)}")
    return tuple(vertex.path for vertex in ordered)


def rewire(graph: Graph, vertex: Vertex, index: int, source: Port, force: bool) -> Splice:
    operation = vertex.operation
    names = operation.inputs + operation.controls
    if not 0 <= index < len(names):
        has = validity.spelled(f"{number} is {name}" for number, name in enumerate(names))
        raise UsageError(f"{vertex} has no input {index}; {has or 'it has none'}")
    validity.check_acyclic(graph, source, [vertex])
    lines = (f"feed input {index} of {vertex} from {source}",)
    if index >= len(operation.inputs):
        controls = list(operation.controls)
        controls[index - len(operation.inputs)] = source.vertex.operation.name
        return Splice(lines, controlled=((vertex.path, tuple(controls)),))
    if not graph.signals(source.vertex):
        raise UsageError(f"{source} gives no value, so it can only be a control input")
    old, new = graph.signal(graph.port(names[index])), graph.signal(source)
    validity.check_match(old, f"input {index} of {vertex}", new, source, force)
    splice = Splice(lines, rewired=((vertex.path, index, source.name),), forced=force)
    if agree(old, new) and old.values == new.values:
        return splice
    return hints.refreshing(graph, splice, [vertex], reshapes(old, new) or old.values != new.values)


def replace_node(graph: Graph, port: Port, new: AnyTensor | Signal, force: bool) -> Splice:
    """Make a constant or an input of the graph, under the name that its consumers know."""
    vertex, dialect = port.vertex, graph.dialect
    consumers = graph.consumers(vertex)
    used = graph.used(vertex, consumers)
    if others := [each for each in used if each != port]:
        raise UsageError(
            f"{vertex} has other outputs in use, {validity.spelled(others)}; `rewire` their "
            "consumers first, or name the one to replace"
        )
    name = vertex.operation.name if dialect.numbers_outputs else port.name
    old, signal = graph.signal(port), Signal(new.dtype, new.shape)
    if used and old[:2] != signal[:2]:
        validity.check_match(old, port, signal, "its replacement", force)
    if not isinstance(new, Signal):
        if not dialect.holds(new):
            raise UsageError(f"this format cannot hold a constant of {new.dtype}")
        # A constant inside a loop or a branch is kept there by its control inputs.
        operation = replace(dialect.constant(name, new.dtype), controls=vertex.operation.controls)
    else:
        operation = dialect.placeholder(name, new)
        progress.notice(f"the graph now takes {name}, {signal}")
    results = tuple(d for d in vertex.operation.declarations if d.role == OUTPUT)
    operation = replace(operation, declarations=operation.declarations + results)
    spared = {each.vertex for each in graph.ports(operation.controls)}
    what = "a placeholder" if isinstance(new, Signal) else "a constant"
    splice = Splice(
        (f"replace {vertex} by {what}, {signal}",),
        redirected=((port.name, name),) if port.name != name else (),
        removed=removal(orphans(graph, [vertex], spared)),
        placed=((vertex.path, operation if isinstance(new, Signal) else carrying(new, operation)),),
        forced=True,
    )
    if agree(old, signal) and old.values is None:
        return splice
    return hints.refreshing(graph, splice, [vertex], old[:2] != signal[:2] or bool(old.values))


def exposing(graph: Graph, ports: list[Port], assumed: Signal) -> Splice:
    """Make these the outputs of the graph, where a format declares them."""
    if graph.dialect.numbers_outputs:
        return Splice(())
    results = []
    for order, port in enumerate(dict.fromkeys(ports)):
        declarations = port.vertex.operation.declarations
        old = next((d for d in declarations if (d.role, d.name) == (OUTPUT, port.name)), None)
        signal = refined(graph.signal(port), assumed)
        new = old or graph.dialect.declaration(OUTPUT, order, port.name, signal)
        results.append(replace(new, order=order))
    return Splice((), results=tuple(results), changed=tuple(port.vertex.path for port in ports))


def prune(graph: Graph, ports: list[Port], assumed: Signal) -> Splice:
    needed = graph.reach((port.vertex for port in ports), graph.sources)
    splice = exposing(graph, ports, assumed)
    for port in () if splice.results is None else ports:
        signal = refined(graph.signal(port), assumed)
        if signal.dtype is None or signal.shape is None:
            progress.warn(
                f"{port} is {signal}, and ONNX's checker wants an output's dtype and rank; "
                "--dtype and --shape declare them"
            )
    return replace(
        splice,
        lines=(f"keep what {validity.spelled(ports)} needs",),
        removed=removal(vertex for vertex in graph.vertices if vertex not in needed),
    )
