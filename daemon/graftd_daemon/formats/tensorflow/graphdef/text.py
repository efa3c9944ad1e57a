"""A GraphDef in protobuf's text format, which the protobuf library turns into the binary one."""

from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.core.limits import MAX_HEADER_BYTES
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, Plan
from graftd_daemon.formats.protobuf import graph_save, wire
from graftd_daemon.formats.tensorflow.graphdef import reader, writer
from graftd_protocol.errors import FormatError, LossyError, TruncatedError


def _empty_graph() -> Any:
    from tensorboard.compat.proto import graph_pb2

    return graph_pb2.GraphDef()


def _too_long() -> str:
    return f"graftd takes a text GraphDef of at most {MAX_HEADER_BYTES >> 30} GiB; use a binary .pb"


def read(candidate: Candidate) -> Checkpoint:
    from google.protobuf import text_format

    if candidate.file.size > MAX_HEADER_BYTES:
        raise FormatError(_too_long())
    graph, task = _empty_graph(), progress.current()
    task.begin("reading text", candidate.file.size)
    lines = candidate.file.extent().read().removeprefix(b"\xef\xbb\xbf").rstrip().split(b"\n")

    def decoded(line: bytes) -> str:
        task.advance(len(line) + 1)
        return line.decode()

    try:
        text_format.ParseLines(map(decoded, lines), graph)  # type: ignore[attr-defined]
    except (text_format.ParseError, ValueError, RecursionError) as error:
        where = error.GetLine() if isinstance(error, text_format.ParseError) else None
        if where and where >= len(lines) > 1 and lines[-1] != b"}":
            raise TruncatedError(f"the file is truncated: it ends within line {where:,}") from None
        raise FormatError(f"it is not a valid text GraphDef: {str(error)[:300]}") from None
    if not graph.node:
        raise FormatError("this GraphDef has no nodes")
    binary = inline(graph.SerializeToString(deterministic=True))
    return reader.from_data(binary, candidate, "graphdef-text")


def plan(job: Job) -> Plan:
    from google.protobuf import message, text_format

    pieces, graph = (
        writer.encode(graph_save.graph_to_write(job, "graphdef"), job.context),
        _empty_graph(),
    )
    if wire.size_of(pieces) > MAX_HEADER_BYTES // 4:  # a byte can take four characters
        raise LossyError(_too_long())
    try:
        graph.ParseFromString(wire.joined(pieces))
    except message.DecodeError:
        raise wire.damaged() from None
    size = graph.ByteSize()
    graph.DiscardUnknownFields()
    if graph.ByteSize() != size:
        job.lose((), "fields that have no name in the text format")
    return wire.planned([text_format.MessageToBytes(graph)])


CODEC = Codec(read, plan)
