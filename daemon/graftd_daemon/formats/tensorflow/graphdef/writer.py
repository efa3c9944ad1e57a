"""A graph as a GraphDef."""

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats.api import Job, Plan
from graftd_daemon.formats.protobuf import graph_save, wire
from graftd_daemon.formats.tensorflow.graphdef import attributes, constants
from graftd_daemon.formats.tensorflow.graphdef.dialect import GraphDefDialect, typed
from graftd_daemon.formats.tensorflow.graphdef.reader import NODE
from graftd_daemon.graph.model import Fields
from graftd_daemon.graph.view import Graph, Vertex
from graftd_protocol.errors import LossyError
from graftd_protocol.units import format_size


def node_fields(name: str, op: str, inputs: list[str], fields: Fields) -> Fields:
    return (
        (wire.block(1), name),
        (wire.block(2), op),
        *((wire.block(3), i) for i in inputs),
        *fields,
    )


def _node(vertex: Vertex, long_values: bool, context: ReadContext) -> Fields:
    operation, tensor = vertex.operation, vertex.tensor
    fields = operation.fields
    if tensor is not None:
        with_values = long_values or tensor.nbytes <= wire.LONG
        held = constants.encode(
            tensor, operation.tensor_fields, operation.name, context, with_values
        )
        own: dict[bytes | None, wire.Field] = {
            b"dtype": typed("dtype", tensor.dtype),
            b"value": attributes.attribute("value", (attributes.TENSOR, held)),
        }
        fields = tuple([own.get(attributes.key_of(field), field) for field in fields])
    inputs = [*operation.inputs, *(f"^{name}" for name in operation.controls)]
    return node_fields(operation.name, operation.op, inputs, fields)


def encode(graph: Graph, context: ReadContext, long_values: bool = True) -> wire.Pieces:
    assert isinstance(graph.dialect, GraphDefDialect)
    nodes = wire.encode((NODE, _node(vertex, long_values, context)) for vertex in graph.vertices)
    pieces = nodes + wire.encode(graph.dialect.fields)
    if (size := wire.size_of(pieces)) > wire.MOST_BYTES:
        raise LossyError(
            f"the graph would take {format_size(size)}, and a GraphDef cannot be over 2 GiB; "
            "`prune` it, `cast` its weights to float16, or `export` them as .safetensors"
        )
    return pieces


def plan(job: Job) -> Plan:
    return wire.planned(encode(graph_save.graph_to_write(job, "graphdef"), job.context))
