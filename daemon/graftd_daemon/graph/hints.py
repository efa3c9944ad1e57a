"""Shapes that a file records go stale when an edit changes what flows, and runtimes check them."""

from collections.abc import Iterable

from msgspec.structs import replace

from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.values import Value
from graftd_daemon.graph.model import OUTPUT, Declaration, carrying, operation_of
from graftd_daemon.graph.signals import Signal, differ
from graftd_daemon.graph.splice import Splice
from graftd_daemon.graph.view import Graph, Vertex, graph_of


def refreshing(graph: Graph, splice: Splice, consumers: Iterable[Vertex], reshaped: bool) -> Splice:
    """Extend a splice to forget the recorded shapes from these consumers on.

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
        alone = replace(port.vertex.operation, declarations=(declaration,))
        declared = dialect.declared(alone, port.number)
        inferred = bare.signal(bare.port(declaration.name))
        signal = _restated(inferred, declared)
        if port.vertex.path in affected and signal[:2] != declared[:2]:
            declaration = dialect.declaration(OUTPUT, declaration.order, declaration.name, signal)
        results.append(declaration)
    placed = tuple((path, _declaring(value, results)) for path, value in splice.placed)
    return replace(splice, results=tuple(results), placed=placed)


def _restated(inferred: Signal, declared: Signal) -> Signal:
    """An output's new signal. Of the old, only its rank and the names of open sizes hold."""
    shape = inferred.shape
    if shape is None:
        shape = declared.shape and (None,) * len(declared.shape)
    elif declared.shape is not None and not differ(inferred, declared):
        shape = tuple(
            old if new is None and isinstance(old, str) else new
            for new, old in zip(shape, declared.shape, strict=True)
        )
    return Signal(inferred.dtype or declared.dtype, shape)


def _declaring(value: Value, results: list[Declaration]) -> Value:
    """Give a node that a splice places the new declarations of its outputs."""
    operation = operation_of(value)
    if operation is None or not operation.results:
        return value
    own = [each for each in operation.declarations if each.role != OUTPUT]
    own += [each for each in results if each.name in operation.outputs]
    operation = replace(operation, declarations=tuple(own))
    return carrying(value, operation) if isinstance(value, Tensor | Encoded) else operation
