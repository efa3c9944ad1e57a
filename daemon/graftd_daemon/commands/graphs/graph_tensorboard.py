"""Commands that show a graph as a whole."""

from typing import Annotated

from msgspec import Meta

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Record, Result, query
from graftd_daemon.core import progress
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.formats import write
from graftd_daemon.formats.api import Histogram
from graftd_daemon.graph import address
from graftd_daemon.graph.view import Graph, Port, Vertex, dialect_of, graph_of
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import printable

_BINS = 64
Count = Annotated[int, Meta(ge=0)]

_USUAL_DEPTH = 2
_USUAL_LIMIT = 300


class Drawn(Record, kw_only=True):
    """`index` is the node's place in the file, and `inputs` and `controls` are such places.

    A `static` node is computed from constants alone. One that is not `inside` lies beyond the
    scope that was asked for, and touches it.
    """

    index: int
    path: str
    name: str
    op: str
    type: str
    inputs: list[int]
    controls: list[int]
    static: bool
    inside: bool


class Drawing(Result, kw_only=True):
    """`nodes` has producers before their consumers. `omitted` counts those past the limit."""

    nodes: list[Drawn]
    omitted: int
    focus: str | None


def _static(graph: Graph, order: list[Vertex]) -> set[Vertex]:
    found: set[Vertex] = set()
    for vertex in order:
        operation = vertex.operation
        ports = graph.ports(operation.inputs + operation.captures)
        if vertex.tensor is not None or (ports and all(port.vertex in found for port in ports)):
            found.add(vertex)
    return found


def _neighbourhood(graph: Graph, centre: Vertex, depth: int) -> set[Vertex]:
    found = {centre}
    for step in (graph.sources, graph.consumers):
        rim = {centre}
        for _ in range(min(depth, len(graph.vertices))):
            rim = {other for vertex in rim for other in step(vertex)} - found
            found |= rim
    return found


@query("graph", "Graphs", "graph fc6", "graph fc6/Relu --depth 3", "graph --dot")
def draw_graph(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a scope, or a node to look around")] = "/",
    depth: Annotated[Count | None, Flag("--depth", "how far to look from a node", "N")] = None,
    all: Annotated[bool, Flag("-a --all", "with constants as rows, and without a limit")] = False,
    connections: Annotated[bool, Flag("--connections", "list each node's inputs")] = False,
    dot: Annotated[bool, Flag("--dot", "print Graphviz's language")] = False,
) -> Drawing:
    """Draw a scope, or a node's neighbourhood.

    Data flows downward. Constants are named beside the node that reads them.
    """
    if connections and dot:
        raise UsageError("give either --connections or --dot")
    graph = graph_of(call.root)
    found = address.locate(graph, path)
    members = address.below(graph, found)
    centre = members[0] if len(members) == 1 and members[0].path in found else None
    inside = set(members)
    if centre:
        inside = _neighbourhood(graph, centre, _USUAL_DEPTH if depth is None else depth)
    order = graph.ordered(graph.vertices)[0]
    static, omitted = _static(graph, order), 0
    if not (all or connections or dot):
        rows = [vertex for vertex in order if vertex in inside and vertex not in static]
        if omitted := max(len(rows) - _USUAL_LIMIT, 0):
            inside = set(rows[:_USUAL_LIMIT])
    shown = inside | {source for vertex in inside for source in graph.sources(vertex)}
    if not (centre or connections or omitted):
        shown |= {consumer for vertex in inside for consumer in graph.consumers(vertex)}
    places = {vertex: index for index, vertex in enumerate(graph.vertices)}

    def numbers(names: tuple[str, ...]) -> list[int]:
        return [places[port.vertex] for port in graph.ports(names) if port.vertex in shown]

    nodes = [
        Drawn(
            index=places[vertex],
            path=str(vertex),
            name=printable(vertex.operation.label),
            op=printable(vertex.operation.op),
            type=str(signal) if (signal := graph.signal(Port(vertex))).dtype else "",
            inputs=numbers(vertex.operation.inputs + vertex.operation.captures),
            controls=numbers(vertex.operation.controls),
            static=vertex in static,
            inside=vertex in inside,
        )
        for vertex in order
        if vertex in shown
    ]
    return Drawing(nodes=nodes, omitted=omitted, focus=str(centre) if centre else None)


class EventFile(Result, kw_only=True):
    file: str
    nodes: int
    histograms: int


@query("tensorboard", "Graphs", "tensorboard logs/pruned", "tensorboard logs/run --step 2000")
def tensorboard(
    call: Call,
    logdir: Annotated[str, Arg("LOGDIR", "file", "a folder, made if missing")],
    path: Annotated[str, Arg("PATH", "path", "the tensors to log; all by default")] = "/",
    histograms: Annotated[bool, Flag("--histograms", "of a graph's constants too")] = False,
    step: Annotated[
        Annotated[int, Meta(ge=0, lt=2**63 - 1)], Flag("--step", "the training step", "N")
    ] = 0,
) -> EventFile:
    """Write an event file of the graph, or of any checkpoint's weight histograms."""
    from graftd_daemon.compute.scans import statistics
    from graftd_daemon.compute.scans.numbers import numeric

    write.require_absolute(logdir)
    graph = graph_of(call.root) if dialect_of(call.root) else None
    records = []
    tensors: dict[str, Tensor] = {}
    if histograms or not graph:
        for at, tensor in select.select_tensors(call.root, path):
            if (values := numeric(tensor)) is not None:
                tensors["/".join(at) or "tensor"] = values
    measured = statistics.moments_of(list(tensors.values()), call.context)
    for (tag, values), moments in zip(tensors.items(), measured, strict=True):
        if moments.nan or moments.inf:
            progress.notice(
                f"{tag} has {moments.nan:,} NaN and {moments.inf:,} Inf, which are left out"
            )
        if moments.finite:
            edges = statistics.even_edges(float(moments.low), float(moments.high), _BINS)
            counts = statistics.histogram([values], edges, call.context)[1:-1]
            records.append(Histogram(tag, edges, counts, moments.mean, moments.std))
    if not (graph or records):
        raise UsageError(f"{path} holds no finite numbers, so there is nothing to log")
    return EventFile(
        file=write.write_events(logdir, graph, records, step, call.context),
        nodes=len(graph.vertices) if graph else 0,
        histograms=len(records),
    )
