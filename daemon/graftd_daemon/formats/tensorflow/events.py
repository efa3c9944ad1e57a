"""TensorBoard's event files: a graph, and histograms."""

import struct
import time

import google_crc32c

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.strings import masked
from graftd_daemon.formats.api import Histogram
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.formats.tensorflow.graphdef import attributes, writer
from graftd_daemon.formats.tensorflow.graphdef.reader import NODE
from graftd_daemon.graph.model import Fields
from graftd_daemon.graph.view import Graph, Vertex
from graftd_protocol.paths import printable

_FILE_VERSION, _GRAPH, _SUMMARY = 3, 4, 5  # the fields of an Event


def _doubles(*numbers: float) -> bytes:
    return struct.pack(f"<{len(numbers)}d", *numbers)


def _event(kind: int, content: object, step: int) -> bytes:
    when = (wire.fixed(1, 8), _doubles(time.time())), (wire.number(2), step)
    return wire.joined(wire.encode((*when, (wire.block(kind), content))))


def _foreign_node(graph: Graph, vertex: Vertex) -> Fields:
    """Describe another format's node as a GraphDef's, which is all that TensorBoard draws."""

    def name(each: Vertex) -> str:
        return printable("/".join(each.path).replace(":", "_").lstrip("^"))

    operation = vertex.operation
    ports = graph.ports(operation.inputs + operation.captures)
    inputs = [f"{name(p.vertex)}:{p.number}" if p.number else name(p.vertex) for p in ports]
    remarks = {"outputs": ", ".join(map(str, graph.signals(vertex)))}
    remarks |= {key: repr(value) for key, value in graph.dialect.attributes(operation).items()}
    fields = tuple(
        attributes.attribute(key, (wire.block(2), printable(text[:200])))
        for key, text in remarks.items()
    )
    op = "Const" if vertex.tensor else operation.op  # which TensorBoard tucks beside its reader
    return writer.node_fields(name(vertex), op, inputs, fields)


def _graph_event(graph: Graph, step: int, context: ReadContext) -> bytes:
    """Encode a graph without the values of long constants, which TensorBoard would not show."""
    if graph.dialect.format == "graphdef":
        pieces = writer.encode(graph, context, long_values=False)
    else:
        pieces = wire.encode((NODE, _foreign_node(graph, vertex)) for vertex in graph.vertices)
    return _event(_GRAPH, wire.joined(pieces), step)


def _histogram_event(values: Histogram, step: int) -> bytes:
    tag, edges, counts, mean, std = values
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


def event_file(
    graph: Graph | None, histograms: list[Histogram], step: int, context: ReadContext
) -> tuple[str, bytes]:
    """A new file's name and bytes. TensorBoard reads a run's files in the order of their names."""
    events = [_event(_FILE_VERSION, "brain.Event:2", 0)]
    if graph:
        events.append(_graph_event(graph, step, context))
    events += [_histogram_event(histogram, step) for histogram in histograms]
    seconds, rest = divmod(time.time_ns(), 10**9)
    return f"events.out.tfevents.{seconds}.{rest:09}.graftd", b"".join(
        _with_checksum(len(event).to_bytes(8, "little")) + _with_checksum(event) for event in events
    )
