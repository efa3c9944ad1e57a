"""TensorBoard's event files: a graph, and histograms."""

import os
import struct
import time

import google_crc32c

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.strings import masked
from graftd_daemon.formats.api import PlannedFile
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.formats.tensorflow.graphdef import attributes, writer
from graftd_daemon.formats.tensorflow.graphdef.reader import NODE
from graftd_daemon.formats.write import execute
from graftd_daemon.graph.model import Fields
from graftd_daemon.graph.view import Graph, Vertex
from graftd_protocol.errors import from_os_error
from graftd_protocol.paths import printable

BINS = 64

_FILE_VERSION, _GRAPH, _SUMMARY = 3, 4, 5  # the fields of an Event


def _doubles(*numbers: float) -> bytes:
    return struct.pack(f"<{len(numbers)}d", *numbers)


def _event(kind: int, content: object, step: int) -> bytes:
    when = (wire.fixed(1, 8), _doubles(time.time())), (wire.number(2), step)
    return wire.joined(wire.encode((*when, (wire.block(kind), content))))


def _foreign_node(graph: Graph, vertex: Vertex) -> Fields:
    """TensorBoard draws only a GraphDef, but takes any names of operations in it."""

    def name(each: Vertex) -> str:
        return printable("/".join(each.path).replace(":", "_").lstrip("^"))

    operation = vertex.operation
    ports = graph.ports(operation.inputs + operation.captures)
    inputs = [name(port.vertex) + f":{port.number}" * bool(port.number) for port in ports]
    remarks = {"outputs": ", ".join(map(str, graph.signals(vertex)))}
    remarks |= {key: repr(value) for key, value in graph.dialect.attributes(operation).items()}
    fields = tuple(
        attributes.attribute(key, (wire.block(2), printable(text[:200])))
        for key, text in remarks.items()
    )
    op = "Const" if vertex.tensor else operation.op  # which TensorBoard tucks beside its reader
    return writer.node_fields(name(vertex), op, inputs, fields)


def of_graph(graph: Graph, step: int, context: ReadContext) -> bytes:
    """Without the values of long constants, which TensorBoard would not show."""
    if graph.dialect.format == "graphdef":
        pieces = writer.encode(graph, context, long_values=False)
    else:
        pieces = wire.encode((NODE, _foreign_node(graph, vertex)) for vertex in graph.vertices)
    return _event(_GRAPH, wire.joined(pieces), step)


def of_histogram(
    tag: str, edges: list[float], counts: list[int], mean: float, std: float, step: int
) -> bytes:
    count = sum(counts)
    totals = edges[0], edges[-1], count, count * mean, count * (std * std + mean * mean)
    histogram = (
        *((wire.fixed(field, 8), _doubles(total)) for field, total in enumerate(totals, 1)),
        (wire.block(6), _doubles(*edges[1:])),
        (wire.block(7), _doubles(*counts)),
    )
    value = (wire.block(1), printable(tag)), (wire.block(5), histogram)
    return _event(_SUMMARY, ((wire.block(1), value),), step)


def _with_checksum(content: bytes) -> bytes:
    return content + masked(google_crc32c.value(content)).to_bytes(4, "little")


def write(folder: str, events: list[bytes]) -> str:
    """Add a file to the folder. TensorBoard reads a run's files in the order of their names."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise from_os_error(error, folder) from None
    seconds, rest = divmod(time.time_ns(), 10**9)
    file = os.path.join(folder, f"events.out.tfevents.{seconds}.{rest:09}.graftd")
    content = b"".join(
        _with_checksum(len(event).to_bytes(8, "little")) + _with_checksum(event)
        for event in (_event(_FILE_VERSION, "brain.Event:2", 0), *events)
    )
    plan = PlannedFile(0, lambda output: output.write(content))
    execute(plan, file, lambda _: None, read_back=False, context=ReadContext())
    return file
