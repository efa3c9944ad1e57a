"""What a tree must be before any graph format writes it, and what other formats take of a graph."""

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.tensor import PLAIN, AnyTensor
from graftd_daemon.core.tree.build import build, leaf
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import new_dict
from graftd_daemon.formats.api import Job
from graftd_daemon.graph import validity
from graftd_daemon.graph.model import Operation, operation_of
from graftd_daemon.graph.view import Graph, dialect_of, graph_of
from graftd_protocol.errors import ExistsError, UsageError
from graftd_protocol.units import counted


def graph_to_write(job: Job, format: str) -> Graph:
    dialect = dialect_of(job.root)
    if job.origin and dialect_of(job.source.root):
        raise UsageError(
            f"{job.spell(())} is only part of the graph; export it as .safetensors or .pt for its "
            "weights, or `prune` the graph and `save` that"
        )
    if dialect is None:
        raise UsageError("this checkpoint holds no graph; save it as .safetensors or .pt")
    if dialect.format != format:
        raise UsageError(
            f"graftd does not translate operations from {dialect.format} to {format}; "
            "keep the format, or `export` the weights as .safetensors"
        )
    graph = graph_of(job.root)
    if not graph.vertices:
        raise UsageError("the graph has no nodes left; `undo` brings them back")
    for path, value in graph.wiring.strays:
        job.lose(path, value.type_label())
    if any(v.tensor and v.tensor.dtype != v.operation.dtype for v in graph.vertices):
        raise UsageError(
            "the graph's operations need their constants' dtypes; `cast` stores constants in "
            "another dtype and converts them back"
        )
    for problem in validity.problems(graph):
        progress.warn(problem)
    return graph


def constants_of(job: Job) -> Node:
    """Make a graph a plain table of its constants, for a format that has no operations."""
    dialect = dialect_of(job.root)
    if dialect is None:
        return job.root
    table: dict[str, AnyTensor] = {}
    for path, tensor in tree.tensors(job.root):
        operation = operation_of(tensor)
        key = operation.label if operation and not job.origin else dialect.separator.join(path)
        if key in table:
            raise ExistsError(f"two constants would both be stored as {key!r}; rename one of them")
        table[key] = replace(tensor, traits=PLAIN)
    dropped = [(at, n.value) for at, n in tree.walk(job.root) if isinstance(n.value, Operation)]
    if dropped and job.exporting and table:
        progress.notice(
            f"only constants are exported, without {counted(len(dropped), 'operation')}"
        )
    else:
        for path, operation in dropped:
            job.lose(path, f"{operation.op} operation")
    return build(new_dict(dialect.separator), (leaf(*item) for item in table.items()))
