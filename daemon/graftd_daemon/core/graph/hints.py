"""Shapes that a file records go stale when an edit changes what flows, and runtimes check them."""

from collections.abc import Iterable

from msgspec.structs import replace

from graftd_daemon.core.graph.model import OUTPUT
from graftd_daemon.core.graph.signals import Signal, differ
from graftd_daemon.core.graph.splicing import Splice
from graftd_daemon.core.graph.view import Graph, Vertex, graph_of


def refreshing(graph: Graph, splice: Splice, consumers: Iterable[Vertex], reshaped: bool) -> Splice:
    """The same splice, which also forgets the shapes from these consumers on.

    If a shape is known to have changed, the graph's outputs are declared anew.
    """
    dialect, downstream = graph.dialect, graph.reach(consumers, graph.consumers)
    gone = {*splice.removed, *(path for path, _ in splice.placed)}
    stale = [v for v in downstream if dialect.without_hints(v.operation) is not v.operation]
    splice = replace(splice, unhinted=tuple(v.path for v in stale if v.path not in gone))
    if not reshaped or dialect.numbers_outputs:
        return splice
    after = graph_of(splice.apply(graph.root))
    old = [d for v in after.vertices for d in v.operation.declarations if d.role == OUTPUT]
    bare = graph_of(Splice((), results=()).apply(after.root))
    affected, results = {vertex.path for vertex in downstream}, []
    for declaration in old:
        port = after.port(declaration.name)
        assert port is not None
        declared = dialect.declared(port.vertex.operation, port.number)
        inferred = bare.signal(bare.port(declaration.name))
        if port.vertex.path in affected and (inferred.shape is None or differ(inferred, declared)):
            open_shape = declared.shape and (None,) * len(declared.shape)
            shape = open_shape if inferred.shape is None else inferred.shape
            signal = Signal(inferred.dtype or declared.dtype, shape)
            declaration = dialect.declaration(OUTPUT, declaration.order, declaration.name, signal)
        results.append(declaration)
    return replace(splice, results=tuple(results))
