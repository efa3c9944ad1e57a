"""A graph as an ONNX model, with a data file beside it if it had one or needs one."""

import os
from collections.abc import Iterator
from itertools import count
from operator import attrgetter

from msgspec.structs import replace

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats.api import FolderPlan, Job, Plan
from graftd_daemon.formats.onnx import constants, external, schema
from graftd_daemon.formats.onnx.dialect import LAST, OnnxDialect
from graftd_daemon.formats.protobuf import graph_save, wire
from graftd_daemon.graph.model import INPUT, Declaration, Fields
from graftd_daemon.graph.signals import Signal, differ
from graftd_daemon.graph.view import Graph, Vertex
from graftd_daemon.storage import places
from graftd_daemon.storage.sources import Extent
from graftd_protocol.errors import LossyError
from graftd_protocol.units import format_size, listed

_TAGS = {role: tag for tag, role in schema.ROLES.items()}


def _tensor(vertex: Vertex, spills: bool, context: ReadContext) -> Fields:
    operation, tensor = vertex.operation, vertex.tensor
    if tensor is None:
        return operation.tensor_fields
    was_external = wire.last(operation.tensor_fields, schema.DATA_LOCATION, 0) == 1
    is_external = tensor.nbytes > 0 and (was_external or (spills and tensor.nbytes > wire.LONG))
    return constants.encode(tensor, operation.tensor_fields, operation.label, is_external, context)


def _named(tensor: Fields, name: str) -> Fields:
    return wire.in_order(*wire.without(tensor, (8,)), (schema.TENSOR_NAME, name))


def _entry(vertex: Vertex, spills: bool, context: ReadContext) -> wire.Field:
    operation, fields = vertex.operation, vertex.operation.fields
    if operation.op == schema.INITIALIZER_OP:
        return schema.INITIALIZER, _named(_tensor(vertex, spills, context), operation.outputs[0])
    if operation.op == schema.SPARSE_OP:
        values = _named(wire.parse(wire.last(fields, schema.SPARSE_VALUES)), operation.outputs[0])
        others = wire.without(fields, (1,))
        return schema.SPARSE_INITIALIZER, ((schema.SPARSE_VALUES, values), *others)
    if vertex.tensor is not None:
        held = schema.HELD_TENSOR, _tensor(vertex, spills, context)
        fields = tuple(
            (tag, wire.in_order(*value, held) if tag == schema.ATTRIBUTE else value)
            for tag, value in fields
        )
    return schema.NODE, (
        *((schema.NODE_INPUT, name) for name in operation.inputs),
        *((schema.NODE_OUTPUT, name) for name in operation.outputs if operation.outputs != ("",)),
        *([(schema.NODE_NAME, operation.name)] if operation.name else []),
        (schema.OP, operation.op),
        *fields,
    )


def _declarations(vertex: Vertex, dialect: OnnxDialect) -> Iterator[Declaration]:
    """A vertex's declarations. A constant's are brought up to date with its tensor."""
    operation, tensor = vertex.operation, vertex.tensor
    if tensor is None:
        yield from operation.declarations
        return
    signal = Signal(tensor.dtype, tensor.shape)
    for each in operation.declarations:
        is_stale = differ(schema.declared_signal(each.fields), signal)
        yield replace(each, fields=schema.type_fields(signal)) if is_stale else each
    # Before version 4, an initializer was only the default of an input.
    is_input = any(each.role == INPUT for each in operation.declarations)
    is_old = wire.last(dialect.model, schema.IR_VERSION, 0) < 4
    if is_old and not is_input and operation.op == schema.INITIALIZER_OP:
        yield dialect.declaration(INPUT, LAST, operation.outputs[0], signal)


def _model(graph: Graph, spills: bool, context: ReadContext) -> Fields:
    dialect = graph.dialect
    assert isinstance(dialect, OnnxDialect)
    version = dialect.ir_version(graph.root)
    model = tuple((tag, version if tag == schema.IR_VERSION else v) for tag, v in dialect.model)
    if version and not wire.every(model, schema.IR_VERSION):
        model = ((schema.IR_VERSION, version), *model)
    dialect = replace(dialect, model=model)
    ordered = graph.ordered(graph.vertices)[0]
    entries = [
        _entry(vertex, spills, context) for vertex in ordered if vertex.operation.kind != INPUT
    ]
    declared = [each for vertex in graph.vertices for each in _declarations(vertex, dialect)]
    entries += [
        (_TAGS[each.role], ((schema.NAME, each.name), *each.fields))
        for each in sorted(declared, key=attrgetter("order"))
    ]
    return wire.in_order(*dialect.model, (schema.GRAPH, wire.in_order(*entries, *dialect.graph)))


def _data_name(job: Job) -> str:
    """Name the data file. An old one is reused only if named after the model, so unshared."""
    folder, model = os.path.split(job.destination)
    if job.destination != job.source.path:
        return f"{model}.data"
    own = [s.name for s in job.source.sources[1:] if s.path.startswith(job.destination)]
    names = (f"{model}.data{number or ''}" for number in count())
    free = next(name for name in names if not places.existing([os.path.join(folder, name)]))
    return next((name for name in own if places.is_file(os.path.join(folder, name))), free)


def _is_untouched(job: Job, spill: external.Spill) -> bool:
    """Whether the model's data files hold exactly what it needs."""
    files = [source for source in job.source.sources[1:] if source.is_current]
    return (
        job.destination == job.source.path
        and all(isinstance(data, Extent) and data.file in files for data in spill.taken)
        and sum(data.nbytes for data in set(spill.taken)) == job.source.details
    )


def plan(job: Job) -> Plan:
    graph, (folder, name) = graph_save.graph_to_write(job, "onnx"), os.path.split(job.destination)
    data_name = _data_name(job)
    for spills in (False, True):
        model, spill = _model(graph, spills, job.context), external.Spill(folder, data_name)
        pieces = wire.encode(spill.detach(model))
        if (size := wire.size_of(pieces)) <= wire.MOST_BYTES:
            break
    else:
        raise LossyError(
            f"the model would take {format_size(size)} even without its weights, and an ONNX "
            "file cannot be over 2 GiB; `prune` it"
        )
    if spills:
        progress.notice(f"an ONNX file cannot be over 2 GiB, so the weights are in {data_name}")
    if spill.taken and _is_untouched(job, spill):
        return wire.planned(wire.encode(external.Spill(folder, None).detach(model)))
    unused = [s.name for s in job.source.sources[1:] if s.name != data_name or not spill.taken]
    if unused and job.destination == job.source.path:
        progress.notice(f"{name} no longer needs {listed(unused)}, which other models may use")
    if not spill.taken:
        return wire.planned(pieces)
    files = {data_name: wire.planned(spill.pieces), name: wire.planned(pieces)}
    return FolderPlan(folder, files, [], whole_folder=False)
