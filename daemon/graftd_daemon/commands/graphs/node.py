"""One node of a graph with its edges, and the two ends of the whole graph."""

from typing import Annotated, Any, Literal

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Record, Result, query
from graftd_daemon.core import tree
from graftd_daemon.core.tree.node import Node
from graftd_daemon.graph import address
from graftd_daemon.graph.model import INPUT, Operation
from graftd_daemon.graph.signals import UNKNOWN, Signal
from graftd_daemon.graph.view import Graph, Port, Vertex, dialect_of, graph_of
from graftd_protocol import wire
from graftd_protocol.paths import Path, printable

EdgeKind = Literal["data", "control", "subgraph"]
Sizes = list[int | str | None] | None

_LONGEST_ATTRIBUTE = 200


class Flow(Record, kw_only=True):
    """A null `dtype`, `shape` or size is unknown, and a size may be a name. `type` spells both."""

    name: str
    dtype: str | None
    shape: Sizes
    type: str


class GraphEdge(Flow, kw_only=True):
    """`path` is the node at the other end, or null if there is none.

    The edge goes from the producer's `output` to the consumer's input `index`, which is what
    `rewire` takes. A value that is read inside a subgraph has no index.
    """

    path: str | None
    op: str | None
    kind: EdgeKind
    index: int | None
    output: int


class GraphAttribute(Record, kw_only=True):
    """`value` is a wire value."""

    name: str
    value: Any
    text: str


class GraphNode(Result, kw_only=True):
    """`name` is as the file has it. `dtype` and `shape` are those of the first output."""

    path: str
    name: str
    op: str
    dtype: str | None
    shape: Sizes
    inputs: list[GraphEdge]
    outputs: list[Flow]
    consumers: list[GraphEdge]
    attributes: list[GraphAttribute]
    is_graph_output: bool
    text: str


class GraphEnd(Flow, kw_only=True):
    """An input or an output of the graph. `path` is the node that gives it."""

    path: str


class Opset(Record, kw_only=True):
    domain: str
    version: int


class GraphSummary(Record, kw_only=True):
    """A GraphDef declares no outputs, so there they are the computed values that nothing uses."""

    nodes: int
    inputs: list[GraphEnd]
    outputs: list[GraphEnd]
    ir_version: int | None
    opsets: list[Opset]


def _flow(name: str, signal: Signal) -> dict[str, Any]:
    sizes = [printable(n) if isinstance(n, str) else n for n in signal.shape or ()]
    shape = None if signal.shape is None else sizes
    return {"name": printable(name), "dtype": signal.dtype, "shape": shape, "type": str(signal)}


def _needs(operation: Operation) -> list[tuple[str, EdgeKind, int | None]]:
    count = len(operation.inputs)
    return [
        *((name, "data", index) for index, name in enumerate(operation.inputs)),
        *((name, "control", index) for index, name in enumerate(operation.controls, count)),
        *((name, "subgraph", None) for name in operation.captures),
    ]


def _edges(graph: Graph, consumer: Vertex, producer: Vertex | None = None) -> list[GraphEdge]:
    """A consumer's inputs; or those from one producer, as that one sees them."""
    edges = []
    for name, kind, index in _needs(consumer.operation):
        port = graph.port(name)
        source = port.vertex if port else None
        if producer in (None, source):
            other = consumer if producer else source
            signal = UNKNOWN if kind == "control" else graph.signal(port)
            edge = GraphEdge(
                **_flow(name, signal),
                path=str(other) if other else None,
                op=printable(other.operation.op) if other else None,
                kind=kind,
                index=index,
                output=port.number if port else 0,
            )
            edges.append(edge)
    return edges


def attribute_text(value: object) -> str:
    text = printable(value if isinstance(value, str) and value else repr(value))
    return text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + "..."


def _text(node: GraphNode) -> str:
    inputs, consumers = [], []
    for edge in node.inputs:
        source = f"{edge.path}:{edge.output}" if edge.output else edge.path
        source = source or (f"{edge.name} (missing)" if edge.name else "(left out)")
        remark = {"control": "(control)", "data": edge.type if edge.path else ""}.get(edge.kind)
        index = "subgraph" if edge.index is None else edge.index
        inputs.append(f"{index}  {source}  {edge.type if remark is None else remark}".rstrip())
    for edge in node.consumers:
        how = f"input {edge.index}" if edge.kind == "data" else edge.kind
        if len(node.outputs) > 1 and edge.kind != "control":
            how += f", from output {edge.output}"
        consumers.append(f"{edge.path}  ({how})")
    if node.is_graph_output:
        consumers.append("(an output of the graph)")
    sections = {
        "operation": [node.op],
        "name": [node.name] if node.name != node.path[1:] else [],
        "inputs": inputs,
        "outputs": [f"{flow.name}  {flow.type}" for flow in node.outputs],
        "consumers": consumers or ["none"],
        "attributes": [f"{each.name} = {each.text}" for each in node.attributes],
    }
    return "\n".join(
        f"{'' if row else title:11} {line}"
        for title, lines in sections.items()
        for row, line in enumerate(lines)
    )


def _described(graph: Graph, vertex: Vertex) -> GraphNode:
    operation, signals = vertex.operation, enumerate(graph.signals(vertex))
    outputs = [Flow(**_flow(Port(vertex, number).name, signal)) for number, signal in signals]
    node = GraphNode(
        path=str(vertex),
        name=printable(operation.label),
        op=printable(operation.op),
        dtype=outputs[0].dtype if outputs else None,
        shape=outputs[0].shape if outputs else None,
        inputs=_edges(graph, vertex),
        outputs=outputs,
        consumers=[e for each in graph.consumers(vertex) for e in _edges(graph, each, vertex)],
        attributes=[
            GraphAttribute(name=printable(name), value=wire.encode(v), text=attribute_text(v))
            for name, v in sorted(graph.dialect.attributes(operation).items())
        ],
        is_graph_output=bool(operation.results),
        text="",
    )
    node.text = _text(node)
    return node


def graph_summary(root: Node) -> GraphSummary | None:
    if not dialect_of(root):
        return None
    graph = graph_of(root)

    def ends(ports: list[Port]) -> list[GraphEnd]:
        return [GraphEnd(**_flow(p.name, graph.signal(p)), path=str(p.vertex)) for p in ports]

    return GraphSummary(
        nodes=len(graph.vertices),
        inputs=ends([Port(v) for v in graph.vertices if v.operation.kind == INPUT]),
        outputs=ends(graph.results()),
        ir_version=graph.dialect.ir_version(root),
        opsets=[Opset(domain=printable(d), version=v) for d, v in graph.dialect.opsets()],
    )


def text(root: Node, path: Path) -> str | None:
    """What `cat` shows of an operation. None for anything else."""
    if not dialect_of(root) or not isinstance(tree.get(root, path).value, Operation):
        return None
    graph = graph_of(root)
    return _described(graph, graph.wiring.at[path]).text


@query("node", "Graphs", "node fc6/MatMul")
def describe_node(
    call: Call, path: Annotated[str, Arg("NODE", "path", "an operation or a constant")]
) -> GraphNode:
    """Show a node's operation, inputs, consumers, attributes, dtype and shape."""
    graph = graph_of(call.root)
    return _described(graph, address.node(graph, path))
