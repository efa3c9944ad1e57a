"""Commands that change how a graph is connected."""

from typing import Annotated, Any

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, edit
from graftd_daemon.core import dtypes
from graftd_daemon.core.edits import literals
from graftd_daemon.graph import address, replacement, surgery
from graftd_daemon.graph import bypass as graph_bypass
from graftd_daemon.graph.signals import Signal
from graftd_daemon.graph.view import graph_of
from graftd_protocol import wire
from graftd_protocol.errors import UsageError

Anyway = Annotated[bool, Flag("-f --force", "connect even if the shapes are known to differ")]
Dtype = Annotated[str | None, Flag("--dtype", "in place of the one inferred", "DTYPE", "dtype")]
Shape = Annotated[
    str | None, Flag("--shape", "in place of the one inferred, such as ?,224,224,3", "SHAPE")
]


def _given(dtype: str | None, shape: str | None) -> Signal:
    parsed = dtype and (dtype if dtype == "string" else dtypes.parse(dtype))
    return Signal(parsed, None if shape is None else replacement.parse_shape(shape))


@edit("rewire", "Graphs", "rewire fc8/MatMul 0 fc6/Relu", "rewire add 1 split:1")
def rewire(
    call: Call,
    node: Annotated[str, Arg("NODE", "path", "the consumer")],
    index: Annotated[int, Arg("INDEX", "text", "which of its inputs, from 0")],
    source: Annotated[str, Arg("SOURCE", "path", "a node, NODE:1, or the name of a value")],
    force: Anyway = False,
) -> None:
    """Feed one input of a node from another source.

    A cycle, another dtype or a shape that is known to differ is refused.
    """
    graph = graph_of(call.root)
    consumer, port = address.node(graph, node), address.output(graph, source)
    call.edit.apply(surgery.rewire(graph, consumer, index, port, force))


@edit("bypass", "Graphs", "bypass dropout6", "bypass fc7 relu7", "bypass block/Add --from stem")
def bypass(
    call: Call,
    paths: Annotated[list[str], Arg("PATH", "path", "nodes, scopes or patterns")],
    from_: Annotated[
        tuple[str, ...], Flag("--from", "the data input, if several could be it", "NODE", "path")
    ] = (),
    force: Anyway = False,
) -> None:
    """Cut out nodes or scopes, and join their data input to their consumers.

    The data input is the one that can match the output's shape and dtype. Nodes that only the
    cut used go with it.
    """
    if not paths:
        raise UsageError("name at least one node or scope")
    graph = graph_of(call.root)
    scopes = [path for text in paths for path in address.locate(graph, text)]
    given = [port for text in from_ for port in address.outputs(graph, text)]
    call.edit.apply(graph_bypass.bypass(graph, address.below(graph, scopes), given, force))


@edit("replace", "Graphs", "replace is_training --const false", "replace pool5 --placeholder")
def replace(
    call: Call,
    node: Annotated[str, Arg("NODE", "path", "a node, or NODE:1 for another of its outputs")],
    const: Annotated[
        Any, Flag("--const", "a number, true, false, a string or nested lists", "VALUE")
    ] = None,
    placeholder: Annotated[bool, Flag("--placeholder", "make it an input of the graph")] = False,
    dtype: Dtype = None,
    shape: Shape = None,
    force: Anyway = False,
) -> None:
    """Turn a node into a constant or a placeholder.

    It keeps its name, dtype and shape, and one number fills the whole shape. Nodes that only it
    used are removed.
    """
    if (const is None) != placeholder:
        raise UsageError("give either --const VALUE or --placeholder")
    graph = graph_of(call.root)
    port = address.output(graph, node)
    old, given = graph.signal(port), _given(dtype, shape)
    if placeholder:
        splice = surgery.replace_node(graph, port, replacement.placeholder(port, old, given), force)
    else:
        value = wire.decode(const)
        is_text = (given.dtype or old.dtype) == "string" and not str(value).startswith("[")
        value = literals.parse(value) if isinstance(value, str) and not is_text else value
        splice = surgery.replace_node(
            graph, port, replacement.constant(port, value, old, given), force
        )
    call.edit.apply(splice)


@edit("prune", "Graphs", "prune prob", "prune fc6/Relu pool5")
def prune(
    call: Call,
    outputs: Annotated[list[str], Arg("OUTPUT", "path", "nodes, NODE:1, or names of values")],
    dtype: Dtype = None,
    shape: Shape = None,
) -> None:
    """Keep only what these outputs need.

    In an ONNX model they become its outputs; --dtype and --shape declare any that are unknown.
    """
    if not outputs:
        raise UsageError("name at least one output")
    graph = graph_of(call.root)
    ports = [port for text in outputs for port in address.outputs(graph, text)]
    call.edit.apply(surgery.prune(graph, ports, _given(dtype, shape)))
