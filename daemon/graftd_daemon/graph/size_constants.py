"""The constants from which a graph works out sizes, such as the scales of a Resize."""

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tree.node import Node
from graftd_daemon.graph.view import Vertex, dialect_of, graph_of
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

# The inputs after the first are sizes or positions. All of a Range's are.
_SIZED = (
    "Resize",
    "Upsample",
    "Reshape",
    "Expand",
    "Tile",
    "Slice",
    "StridedSlice",
    "TopK",
    "Range",
)
_MEASURES = ("Shape", "Size")  # their results do not depend on their inputs' values
_MOST_ELEMENTS = 16


def spared_from_cast(root: Node, found: list[Path]) -> set[Path]:
    """Those of `found` that a cast must leave: 40 times 0.8 in float16 rounds down to 31."""
    if dialect_of(root) is None:
        return set()
    graph = graph_of(root)

    def sources(vertex: Vertex) -> list[Vertex]:
        return [] if vertex.operation.op in _MEASURES else graph.sources(vertex)

    sizes = [
        port.vertex
        for operation in (vertex.operation for vertex in graph.vertices)
        if operation.op.startswith(_SIZED)
        for port in graph.ports(operation.inputs[operation.op != "Range" :])
    ]
    constants = {
        vertex.path
        for vertex in graph.reach(sizes, sources)
        if (own := vertex.tensor) and own.dtype in dtypes.FLOATS and own.count <= _MOST_ELEMENTS
    }
    if spared := [path for path in found if path in constants]:
        names = listed(list(map(paths.spell, spared)))
        progress.notice(f"the graph works out sizes from {names}, so the cast leaves that alone")
    return set(spared)
